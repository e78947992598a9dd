//! What srun says about a step.

use std::{fs, process};

use super::{
    Rendezvous,
    variables::{LOOPBACK, Outcome, Place, Variables},
};
use crate::address;

pub(super) fn place(variables: &Variables, _: usize) -> Outcome<Place> {
    let list = variables.get("SLURM_STEP_NODELIST").unwrap_or_default();
    let first = first_host(&list);
    let chosen = variables.get("MASTER_ADDR");
    let one_host = chosen.is_none()
        && variables.equals("SLURM_STEP_NUM_NODES", 1).unwrap_or(first.as_ref() == Some(&list));
    let host = (chosen.or(one_host.then(|| LOOPBACK.into())).or(first.clone()))
        .ok_or_else(|| format!("SLURM_STEP_NODELIST is {list:?}, not a list of hosts"))?;
    let [job, step] = ["SLURM_JOB_ID", "SLURM_STEP_ID"]
        .map(|name| u64::from(variables.number::<u32>(name).unwrap_or(0)));
    let port = match variables.get("MASTER_PORT") {
        Some(_) => variables.number("MASTER_PORT")?,
        // These ports are below those that Linux hands out by itself, and differ between steps that
        // share a node.
        None => 20_000 + ((job * 31 + step) % 9973) as u16,
    };
    let address = address::join(&host, port);

    // No variable says where rank 0 is, and it need not be on the first host. But every host of the
    // list has a task 0 of its own, so the job can meet at that of the first.
    let own = variables.get("SLURMD_NODENAME").zip(variables.equals("SLURM_LOCALID", 0));
    let rendezvous = match own.filter(|_| !one_host && first.as_ref() == Some(&host)) {
        Some((node, leads_it)) => {
            Rendezvous::FirstTask { address, is_here: leads_it && node == host }
        }
        None => Rendezvous::At(address),
    };
    Ok(Place { rendezvous, one_host })
}

/// Whether this is a command in the shell of `srun --pty`, whose other tasks have no input, and so
/// have ended without running it.
pub(super) fn is_in_a_shell(variables: &Variables) -> bool {
    if variables.get("SLURM_PTY_PORT").is_none()
        || variables.equals("SLURM_PROCID", 0) != Some(true)
    {
        return false;
    }
    // If this process is the task itself and not a command in its shell, srun has started the other
    // ranks too. A step that is started from such a shell inherits `SLURM_PTY_PORT`, and is told
    // apart by its task having no terminal.
    let Ok(task) = variables.number::<u32>("SLURM_TASK_PID") else { return true };
    let input = fs::read_link(format!("/proc/{task}/fd/0")).ok();
    task != process::id() && input.is_none_or(|input| input.starts_with("/dev/pts"))
}

/// The first host of a list such as `n[01-04,07],gpu3` or `rack[1-2]-n[5,9]`.
fn first_host(list: &str) -> Option<String> {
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
