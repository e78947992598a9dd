//! Beside Burn's own attention, ONNX Runtime's and llama.cpp's.

use anyhow::Result;

use super::{
    job::{Job, Report},
    peer::{PYTORCH, Peer},
    turns::alternate,
};
use crate::bench::Flags;

const BURN: &str = "Burn";

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let mut peer = Peer::start(flags)?;
    let plain = Job::new([4, 4], 4096, 64);
    println!("One thread, f32, 4 heads of 64, 4,096 tokens\n");
    println!("| Engine | Job | Theirs, ms | Ours, ms | Ratio | Peak memory, theirs and ours |");
    println!("| --- | --- | --- | --- | --- | --- |");
    let llama = flags.ggml.as_ref().map(|_| "llama.cpp");
    for engine in [BURN, PYTORCH, "ONNX Runtime"].into_iter().chain(llama) {
        let name = match engine {
            BURN => engine.to_owned(),
            _ => format!("{engine} ({})", peer.version(engine)?),
        };
        let trains = [BURN, PYTORCH].contains(&engine);
        for job in plain.variants().into_iter().filter(|job| trains || !job.backward) {
            let mut peaks = [None; 2];
            let [of_ours, of_theirs] = &mut peaks;
            let note = |report: Report, peak: &mut Option<f64>| {
                *peak = report.number("peak_rss_bytes").ok();
                report.number("seconds")
            };
            let theirs = &mut || match engine {
                BURN => note(job.run("--baseline")?, of_theirs),
                _ => peer.run(engine, job)?.number("seconds"),
            };
            let [ours, theirs] =
                alternate(flags.rounds, [&mut || note(job.run("")?, of_ours), theirs])?;
            let memory = match peaks.map(|peak| peak.map(|bytes| bytes / f64::from(1 << 20))) {
                [Some(ours), Some(theirs)] => format!("{theirs:.0} and {ours:.0} MiB"),
                _ => String::new(),
            };
            let (passes, ratio) = (job.passes(), theirs.over(&ours));
            let [theirs, ours] = [theirs, ours].map(|times| 1e3 * times.median());
            println!("| {name} | {passes} | {theirs:.0} | {ours:.0} | {ratio} | {memory} |");
        }
    }
    if llama.is_none() {
        eprintln!("llama.cpp is left out: give --ggml");
    }
    Ok(())
}
