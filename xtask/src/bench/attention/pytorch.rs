//! The Python package: what a call costs beyond the engine's time, and its speed beside PyTorch's attention.

use std::cell::RefCell;

use anyhow::Result;

use super::{job::Job, peer::Peer, turns::alternate};
use crate::bench::Flags;

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let peer = RefCell::new(Peer::start(flags)?);
    let ours = |job| peer.borrow_mut().run("ring-attention", job)?.number("seconds");
    let theirs = |job| peer.borrow_mut().pytorch(job);

    println!("One query on 64 keys, f32, in µs\n");
    println!("| Job | From Rust | From Python | More | `scaled_dot_product_attention` |");
    println!("| --- | --- | --- | --- | --- |");
    let tiny = Job { queries: 1, repeat: Some(5000), ..Job::new([1, 1], 64, 64) };
    for (name, job) in [("Forward", tiny), ("With backward", tiny.backward())] {
        let sides = alternate(
            flags.rounds,
            [&mut || job.seconds(""), &mut || ours(job), &mut || theirs(job)],
        )?;
        let [rust, python, pytorch] = sides.map(|times| 1e6 * times.median());
        println!("| {name} | {rust:.0} | {python:.0} | {:.0} | {pytorch:.0} |", python - rust);
    }

    let version = peer.borrow_mut().version(super::peer::PYTORCH)?;
    println!(
        "\nCausal, f32, with backward, beside `scaled_dot_product_attention` of PyTorch {version}\n"
    );
    println!(
        "| Heads, K/V heads | Tokens | Head size | Threads | Ours, ms | PyTorch, ms | Speed |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for ([heads, kv_heads], tokens, head_dim) in [([9, 3], 4096, 64), ([8, 2], 4096, 128)] {
        for threads in [1, 2] {
            let job = Job {
                threads,
                ..Job::new([heads, kv_heads], tokens, head_dim).causal().backward()
            };
            let [ours, theirs] = alternate(flags.rounds, [&mut || ours(job), &mut || theirs(job)])?;
            println!(
                "| {heads}, {kv_heads} | {tokens} | {head_dim} | {threads} | {:.0} | {:.0} | {} |",
                1e3 * ours.median(),
                1e3 * theirs.median(),
                theirs.over(&ours)
            );
        }
    }
    Ok(())
}
