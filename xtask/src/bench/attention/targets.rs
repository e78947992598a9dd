//! Ranks, documents, options, links, windows, planning and memory, each beside its
//! target.

use std::thread;

use anyhow::{Context, Result};

use super::{
    job::{Job, Report},
    link::Link,
    peer::Peer,
    turns::{Ratio, Side, alternate},
};
use crate::bench::{Dtype, Flags};

#[derive(Clone, Copy)]
enum Target {
    /// At least so many times as fast.
    Speed(f64),
    /// At least this share of what is possible.
    Share(f64),
    /// At most so many times as long.
    Time(f64),
}

struct Table {
    rounds: u32,
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let (table, peer) = (Table { rounds: flags.rounds }, &mut Peer::start(flags)?);
    println!("| Job | Against | Measured | Target | Met |");
    println!("| --- | --- | --- | --- | --- |");
    for &dtype in &flags.dtypes {
        table.ranks(peer, dtype)?;
        table.documents(peer, dtype)?;
        table.options(dtype)?;
    }
    table.slow_link()?;
    table.window()?;
    planning()?;
    memory()
}

fn print(job: &str, against: &str, [measured, target]: [String; 2], met: bool) {
    println!(
        "| {job} | {against} | {measured} | {target} | {} |",
        if met { "yes" } else { "**no**" }
    );
}

fn row(job: &str, against: &str, ratio: Ratio, target: Target) {
    let (words, met) = match target {
        Target::Speed(least) => {
            ([format!("{ratio}"), format!("≥ {least}×")], ratio.median() >= least)
        }
        Target::Share(least) => {
            ([format!("{ratio:#}"), format!("≥ {:.0}%", 100.0 * least)], ratio.median() >= least)
        }
        Target::Time(most) => {
            ([format!("{ratio}"), format!("≤ {most}× the time")], ratio.median() <= most)
        }
    };
    print(job, against, words, met);
}

impl Table {
    fn compare(&self, [job, against]: [&str; 2], sides: [Side; 2], target: Target) -> Result<()> {
        let [ours, other] = alternate(self.rounds, sides)?;
        let slower = matches!(target, Target::Time(_));
        row(job, against, if slower { ours.over(&other) } else { other.over(&ours) }, target);
        Ok(())
    }

    fn ranks(&self, peer: &mut Peer, dtype: Dtype) -> Result<()> {
        for (heads, tokens) in [(4, 8192), (2, 16384)] {
            let job = Job::new([heads; 2], tokens, 64).dtype(dtype).causal();
            let ours = &mut || job.seconds("--ranks 2 --backend tcp");
            let theirs = &mut || peer.pytorch(Job { threads: 2, ..job });
            let name =
                format!("Two ranks over tcp, {dtype}, causal, {heads} heads, {tokens} tokens");
            self.compare([&name, "PyTorch on two threads"], [ours, theirs], Target::Speed(1.15))?;
        }
        let forward = Job::new([1; 2], 16384, 64).dtype(dtype).causal();
        for job in [forward, forward.backward()] {
            let on = |backend| move || job.seconds(&format!("--ranks 2 --backend {backend}"));
            // The machine itself loses some speed when both of its cores are busy.
            let apart = &mut || {
                thread::scope(|scope| {
                    let other = scope.spawn(|| job.seconds(""));
                    let own = job.seconds("")?;
                    Ok(own.max(other.join().ok().context("a thread panicked")??) / 2.0)
                })
            };
            let [shm, apart, tcp] =
                alternate(self.rounds, [&mut on("shm"), apart, &mut on("tcp")])?;
            for (backend, times) in [("shm", shm), ("tcp", tcp)] {
                let name =
                    format!("Two ranks over {backend}, {dtype}, 16384 tokens, {}", job.passes());
                row(
                    &name,
                    "two unconnected copies at once",
                    apart.over(&times),
                    Target::Share(0.92),
                );
            }
        }
        Ok(())
    }

    fn documents(&self, peer: &mut Peer, dtype: Dtype) -> Result<()> {
        for (count, tokens) in [(8, 2048), (32, 512), (128, 128)] {
            let variants = Job::new([4; 2], tokens, 64).dtype(dtype).variants().into_iter();
            for one in variants.filter(|job| job.causal || tokens == 512) {
                let (batch, all) = (Job { batch: count, ..one }, count * tokens);
                let packed = Job { tokens: all, queries: all, repeat: Some(batch.repeat()), ..one };
                let more = format!("--documents {count}");
                let ours = &mut || packed.seconds(&more);
                let name =
                    format!("{count} packed documents of {tokens}, {dtype}, {}", one.passes());
                let sides: [Side; 2] = [ours, &mut || peer.pytorch(batch)];
                self.compare([&name, "PyTorch on a batch"], sides, Target::Speed(1.2))?;
            }
        }
        Ok(())
    }

    fn options(&self, dtype: Dtype) -> Result<()> {
        let forward = Job::new([2; 2], 4096, 64).dtype(dtype).causal();
        for job in [forward, forward.backward()] {
            for flag in ["--softcap 30", "--alibi", "--sinks"] {
                let name = format!("`{flag}`, {dtype}, 4096 tokens, {}", job.passes());
                let sides: [Side; 2] = [&mut || job.seconds(flag), &mut || job.seconds("")];
                self.compare([&name, "no option"], sides, Target::Speed(0.8))?;
            }
        }
        Ok(())
    }

    fn slow_link(&self) -> Result<()> {
        if !Link::can_be_made() {
            eprintln!("The slow link is left out: it needs Linux, unshare, ip and tc");
            return Ok(());
        }
        let (forward, ranks) = (Job::new([4; 2], 8192, 64).causal(), "--ranks 2 --backend tcp");
        for job in [forward, forward.backward()] {
            let bytes = job.run(ranks)?.number("bytes_sent")?;
            let [compute] = alternate(self.rounds, [&mut || job.seconds(ranks)])?;
            // Headers and acknowledgements take some of the rate, so it is set by trial.
            let (wanted, guess) = (compute.median() / 2.0, 2.0 * bytes / compute.median());
            let link = Link(guess * Link(guess).seconds(bytes)? / wanted);
            let slowed =
                &mut || Report::of(&mut link.command(&job.words(ranks)))?.number("seconds");
            let [slowed, free] = alternate(self.rounds, [slowed, &mut || job.seconds(ranks)])?;
            let share = 100.0 * link.seconds(bytes)? / free.median();
            let name = format!("Transfer takes {share:.0}% of the compute time, {}", job.passes());
            row(&name, "a fast link", slowed.over(&free), Target::Time(1.1));
        }
        Ok(())
    }

    fn window(&self) -> Result<()> {
        let [short, long] = [16384, 163_840].map(|tokens| Job::new([2; 2], tokens, 64).causal());
        let time = |job, repeat| move || Job { repeat, ..job }.seconds("--window-left 1023");
        let names = ["A window of 1024 over 163840 tokens", "16384 tokens"];
        self.compare(
            names,
            [&mut time(long, Some(1)), &mut time(short, Some(9))],
            Target::Time(11.5),
        )
    }
}

fn planning() -> Result<()> {
    let lengths = ["2548", "2548", "1048"].repeat(21).join(",") + ",2048";
    let job = Job::new([8; 2], 128 << 10, 64).causal();
    let report = job.run(&format!("--ranks 2 --document-lengths {lengths}"))?;
    let share = 100.0 * report.number("plan_seconds")? / report.number("seconds")?;
    let name = "Planning 131072 tokens in 64 documents, on two ranks";
    let words = [format!("{share:.2}%"), "≤ 1%".into()];
    print(name, "a forward pass of 8 heads", words, share <= 1.0);
    Ok(())
}

fn memory() -> Result<()> {
    for heads in [1, 2] {
        let job = Job::new([heads; 2], 1 << 20, 64).causal();
        let report = job.run("--ranks 8 --backend tcp --layout striped --documents 1024")?;
        let own = (4 * heads * job.tokens / 8 * job.head_dim * 4 / (1 << 20)) as f64;
        let (peak, most) =
            (report.number("peak_rss_bytes")? / f64::from(1 << 20), 2.5 * own + 64.0);
        print(
            &format!("Peak memory: 1M tokens in documents, striped over 8 ranks, heads: {heads}"),
            &format!("a rank's own {own} MiB"),
            [format!("{peak:.0} MiB"), format!("≤ {most} MiB")],
            peak <= most,
        );
    }
    Ok(())
}
