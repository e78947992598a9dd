//! Slurm's lists of hosts.

/// The first host of a list such as `n[01-04,07],gpu3` or `rack[1-2]-n[5,9]`.
pub(super) fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, more) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some(more) = more.strip_prefix('[') else { break };
        let (ranges, after) = more.split_once(']')?;
        host += ranges.split(['-', ',']).next().filter(|first| !first.is_empty())?;
        rest = after;
    }
    Some(host).filter(|host| !host.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros_and_every_part() {
        for (list, first) in [
            ("node-a", "node-a"),
            ("a,b[1-2]", "a"),
            ("n[01-04,07]", "n01"),
            ("n[7,9-10],m1", "n7"),
            ("rack[1-2]-n[05,9].ib", "rack1-n05.ib"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(first));
        }
        assert_eq!(["", ",a", "n[1-2", "n[]"].map(first_host), [const { None }; 4]);
    }
}
