//! Testing the link between every two ranks.

use std::time::Instant;

use ring_attention_engine::comm_core::{Collectives, Communicator, Group, Slices};

use crate::failure::{Failure, Result};

/// An exchange of so many words each way, which is timed so often.
#[derive(Clone, Copy)]
struct Trial {
    words: usize,
    repeats: usize,
}

const SMALL: Trial = Trial { words: 1, repeats: 20 };
const LARGE: Trial = Trial { words: 1 << 17, repeats: 3 };

/// The best time of each trial between two ranks, in seconds.
struct Link {
    ranks: [usize; 2],
    small: f64,
    large: f64,
}

/// The most links that are shown, the slowest first.
const SHOWN: usize = 12;

/// Exchanges checked data over every link. Returns the report, which is empty except on rank 0.
pub(super) fn test(comm: &Group) -> Result<String> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    // For each link to a higher rank: that rank, and the best time of each trial.
    let mut own = Vec::new();
    for round in 0..ranks {
        // Every two ranks meet once: in the round that is their sum.
        let peer = (round + ranks - rank) % ranks;
        if peer != rank {
            let [small, large] = [SMALL, LARGE].map(|trial| best_time(comm, peer, trial));
            let times = [peer as f64, small?, large?];
            own.extend(times.into_iter().filter(|_| peer > rank));
        }
    }
    let Some(all) = comm.gather(own, 0)? else { return Ok(String::new()) };
    let of_rank = |(rank, times): (usize, &Vec<f64>)| {
        let links = times.as_chunks().0.iter();
        links
            .map(|&[peer, small, large]| Link { ranks: [rank, peer as usize], small, large })
            .collect::<Vec<_>>()
    };
    let mut links: Vec<_> = all.iter().enumerate().flat_map(of_rank).collect();
    links.sort_by(|a, b| b.large.total_cmp(&a.large));

    let (count, backend, hosts) = (links.len(), comm.backend(), comm.hosts());
    let leaders = (0..ranks).filter(|&rank| hosts[rank] == rank).count();
    let mut lines = vec![
        format!("job        {ranks} ranks over {backend}; hosts: {leaders}"),
        format!("links      {count} tested, and all work. The slowest come first:"),
    ];
    lines.extend(links.iter().take(SHOWN).map(|&Link { ranks: [a, b], small, large }| {
        let place = if hosts[a] == hosts[b] { "within a host" } else { "between hosts" };
        let (micros, rate) = (small * 1e6, (8 * LARGE.words) as f64 / large / 1e9);
        format!("  {a:4} - {b:<4} {micros:9.1} µs {rate:7.2} GB/s  {place}")
    }));
    Ok(lines.join("\n"))
}

fn best_time(comm: &Group, peer: usize, Trial { words, repeats }: Trial) -> Result<f64> {
    let _span = tracing::debug_span!("link", rank = comm.rank(), peer, bytes = 8 * words).entered();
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
