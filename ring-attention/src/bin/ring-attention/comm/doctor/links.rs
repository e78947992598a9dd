//! Testing the link between every two ranks.

use std::time::Instant;

use ring_attention::comm_core::{Collectives, Communicator, Group, Slices};

use crate::failure::{Failure, Result};

/// Words in the small and in the large exchange, and how often each is timed.
const TRIALS: [(usize, usize); 2] = [(1, 20), (1 << 17, 3)];
/// The most links that are shown, the slowest first.
const SHOWN: usize = 12;

/// Exchanges checked data over every link. Returns the report, which only rank 0's is.
pub(super) fn test(comm: &Group) -> Result<String> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    // For each link to a higher rank: that rank, and the best time of each trial.
    let mut own = Vec::new();
    for round in 0..ranks {
        // Every two ranks meet once: in the round that is their sum.
        let peer = (round + ranks - rank) % ranks;
        if peer != rank {
            let [small, large] = TRIALS.map(|trial| best_time(comm, peer, trial));
            let times = [peer as f64, small?, large?];
            own.extend(times.into_iter().filter(|_| peer > rank));
        }
    }
    let Some(all) = comm.gather(own, 0)? else { return Ok(String::new()) };
    let of_rank = |(rank, times): (usize, &Vec<f64>)| {
        let links = times.as_chunks().0.iter();
        links.map(|&[peer, small, large]| (rank, peer as usize, small, large)).collect::<Vec<_>>()
    };
    let mut links: Vec<_> = all.iter().enumerate().flat_map(of_rank).collect();
    links.sort_by(|a, b| b.3.total_cmp(&a.3));

    let (count, backend, hosts) = (links.len(), comm.backend(), comm.hosts());
    let leaders = (0..ranks).filter(|&rank| hosts[rank] == rank).count();
    let mut lines = vec![
        format!("job        {ranks} ranks over {backend}; hosts: {leaders}"),
        format!("links      {count} tested, and all work. The slowest come first:"),
    ];
    lines.extend(links.iter().take(SHOWN).map(|&(a, b, small, large)| {
        let place = if hosts[a] == hosts[b] { "within a host" } else { "between hosts" };
        let (micros, rate) = (small * 1e6, (8 * TRIALS[1].0) as f64 / large / 1e9);
        format!("  {a:4} - {b:<4} {micros:9.1} µs {rate:7.2} GB/s  {place}")
    }));
    Ok(lines.join("\n"))
}

fn best_time(comm: &Group, peer: usize, (words, repeats): (usize, usize)) -> Result<f64> {
    let words_of =
        |rank: usize| (0..words as u64).map(|at| at << 20 | rank as u64).collect::<Vec<_>>();
    let (own, expected, mut best) = (words_of(comm.rank()), words_of(peer), f64::INFINITY);
    for _ in 0..repeats {
        let (mut received, start) = (vec![u64::MAX; words], Instant::now());
        comm.send_recv_slices(peer, &own, peer, &mut received)?;
        best = best.min(start.elapsed().as_secs_f64());
        if received != expected {
            return Err(Failure::other(format!(
                "data from rank {peer} reached rank {} damaged",
                comm.rank()
            )));
        }
    }
    Ok(best)
}
