//! Tensors that lie as `[batch, tokens, heads, size]` and are read in place, beside contiguous ones.

use anyhow::Result;

use super::{job::Job, turns::alternate};
use crate::bench::{Dtype, Flags};

pub(crate) fn run(flags: &Flags) -> Result<()> {
    println!("One thread for each rank: `--dims bshd` beside `--dims bhsd`\n");
    println!("| Job | Head size | Dtype | bhsd, ms | bshd, ms | Speed of bshd | Its peak memory |");
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for dtype in [Dtype::F32, Dtype::Bf16] {
        for head_dim in [64, 128] {
            let causal = Job::new([8, 8], 2048, head_dim).causal();
            for job in [causal, causal.backward()] {
                row(flags, &format!("8 heads, 2048 tokens, {}", job.passes()), job, dtype, "")?;
            }
        }
        let (two_ranks, job) = ("--ranks 2 --backend tcp", Job::new([8, 8], 4096, 64).causal());
        row(flags, "Two ranks over tcp, 8 heads, 4096 tokens, causal", job, dtype, two_ranks)?;
        let decoding = Job { queries: 1, ..Job::new([32, 8], 32768, 128) };
        row(flags, "Decoding, 32 and 8 heads, 32768 keys", decoding, dtype, "")?;
    }
    Ok(())
}

/// Times `job` in both orders, with `more` flags.
fn row(flags: &Flags, name: &str, job: Job, dtype: Dtype, more: &str) -> Result<()> {
    let turn = |dims: &str, peak: &mut Option<f64>| {
        let report = job.dtype(dtype).run(&format!("--dims {dims} {more}"))?;
        // Only Linux reports a peak.
        *peak = report.number("peak_rss_bytes").ok().map(|new| peak.unwrap_or(0.0).max(new));
        report.number("seconds")
    };
    let (mut bhsd_peak, mut bshd_peak) = (None, None);
    let [bhsd, bshd] = alternate(
        flags.rounds,
        [&mut || turn("bhsd", &mut bhsd_peak), &mut || turn("bshd", &mut bshd_peak)],
    )?;
    let memory = bshd_peak.zip(bhsd_peak).map(|(bshd, bhsd)| format!("{:.2}×", bshd / bhsd));
    let (speed, memory) = (bhsd.over(&bshd), memory.unwrap_or_default());
    let [bhsd, bshd] = [bhsd, bshd].map(|times| 1e3 * times.median());
    println!(
        "| {name} | {} | {dtype} | {bhsd:.1} | {bshd:.1} | {speed} | {memory} |",
        job.head_dim
    );
    Ok(())
}
