//! A few queries on a cache: beside PyTorch, beside the speed of memory, and on a second thread.

use anyhow::Result;

use super::{job::Job, limits::read_bandwidth, peer::Peer, turns::alternate};
use crate::bench::{Dtype, Flags};

const HEADS: [usize; 2] = [32, 8];

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let mut peer = Peer::start(flags)?;
    println!("32 heads and 8 K/V heads of 128, 32768 keys, one thread\n");
    println!("| Dtype | Queries | Ours, ms | Speed beside PyTorch | Share of the read bandwidth |");
    println!("| --- | --- | --- | --- | --- |");
    for &dtype in &flags.dtypes {
        for queries in [1, 2, 4, 8, 16, 64, 512] {
            let job = Job { queries, dtype, ..Job::new(HEADS, 32768, 128) };
            // PyTorch is much faster if the heads that share their keys are passed as rows of one.
            let folded = Job { heads: job.kv_heads, queries: queries * HEADS[0] / HEADS[1], ..job };
            let size = if dtype == Dtype::F32 { 4 } else { 2 };
            let cache = 2 * job.kv_heads * job.tokens * job.head_dim * size;
            let reading = &mut || Ok(cache as f64 / read_bandwidth(cache)?);
            let [least, ours, theirs] = alternate(
                flags.rounds,
                [reading, &mut || job.seconds(""), &mut || peer.pytorch(folded)],
            )?;
            let (millis, speed) = (1e3 * ours.median(), theirs.over(&ours));
            println!("| {dtype} | {queries} | {millis:.1} | {speed} | {:#} |", least.over(&ours));
        }
    }

    println!("\nOne query on a short cache\n");
    println!("| Dtype | Heads, K/V heads | Keys | One thread, µs | Speed on two |");
    println!("| --- | --- | --- | --- | --- |");
    for &dtype in &flags.dtypes {
        for (heads, keys) in [(HEADS, 128), (HEADS, 512), (HEADS, 2048), ([8, 1], 1024)] {
            let one = Job { queries: 1, dtype, repeat: Some(2000), ..Job::new(heads, keys, 128) };
            let two = Job { threads: 2, ..one };
            let [one, two] =
                alternate(flags.rounds, [&mut || one.seconds(""), &mut || two.seconds("")])?;
            let ([heads, kv_heads], micros) = (heads, 1e6 * one.median());
            println!(
                "| {dtype} | {heads}, {kv_heads} | {keys} | {micros:.0} | {} |",
                one.over(&two)
            );
        }
    }
    Ok(())
}
