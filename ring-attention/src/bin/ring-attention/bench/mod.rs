//! `ring-attention bench`.

mod flags;
mod masks;
mod random;
mod report;
mod timing;

use std::time::Instant;

pub(crate) use flags::BenchFlags;
pub(crate) use random::Random;
use report::Report;
use ring_attention_engine::{
    Rank,
    comm_core::{Collectives, Communicator, Reduction},
};
use timing::Timings;

use crate::{
    check::Checker,
    console,
    failure::Result,
    job::{self, Baseline},
    memory::{self, Uses},
    problem::{Positions, Problem},
    progress, ranks,
};

pub(crate) fn bench(flags: &BenchFlags) -> Result<()> {
    let problem = flags.problem()?;
    ranks::run(&flags.ranks, &[], |engine| bench_rank(engine, flags, &problem))
}

fn bench_rank(engine: &Rank, flags: &BenchFlags, problem: &Problem) -> Result<()> {
    let (dims, source, sequence) = (&problem.dims, &Random(problem), problem.sequence());
    if flags.baseline {
        Baseline::admit(problem, engine.world_size())?;
    }
    let baseline = flags.baseline.then(|| Baseline::bytes(problem));
    let uses = Uses { device: flags.ranks.device, checks: true, gathers: false, baseline };
    memory::admit_job(engine, problem, uses)?;
    let processor = &flags.ranks.device.open(engine)?;
    let start = Instant::now();
    let attention = &engine.prepare(sequence)?;
    let planning = start.elapsed().as_secs_f64();

    let work = || problem.pairs(engine).saturating_mul(flags.repeat as u64 + 1);
    let report = progress::show(engine, work, || -> Result<_> {
        let job = match flags.baseline {
            false => job::load(problem, source, attention, processor)?,
            true => Box::new(Baseline::load(problem, source, attention, processor)?),
        };
        let (timings, computed) = Timings::measure(engine, &*job, flags.repeat)?;
        let (rss, ran) = (memory::peak_rss(), computed.ran);
        // Threads share a process, whose peak none of them may raise before all have read it.
        engine.barrier()?;
        drop(job);
        let (results, positions) = (&computed.into_results()?, &Positions::new(attention));
        let verdict =
            Checker { engine, positions, problem, sequence: &problem.sequence(), source, results }
                .check()?;

        let pairs = attention.pairs(dims.batch).saturating_mul(dims.heads as u64);
        let mut sums = [pairs, timings.bytes_sent];
        let mut maxima = [timings.longest_wait(), planning, rss.unwrap_or(0) as f64];
        engine.all_reduce(&mut sums, Reduction::Sum)?;
        engine.all_reduce(&mut maxima, Reduction::Max)?;
        let ([pairs, bytes_sent], [wait_seconds, plan_seconds, most_rss]) = (sums, maxima);
        let mut median = timings.median(engine)?;
        if flags.baseline {
            // The engine has counted nothing, and Burn does nothing but compute.
            median.ranks.iter_mut().for_each(|rank| rank.compute = rank.seconds);
        }
        let per_column = if flags.backward { 7 } else { 2 };
        let flops = pairs.saturating_mul(per_column * (dims.head_dim + dims.value_dim) as u64);
        let peak_rss_bytes = rss.map(|_| most_rss as u64);
        Ok(Report {
            attention,
            processor,
            ran,
            verdict,
            median,
            flops,
            bytes_sent,
            wait_seconds,
            plan_seconds,
            peak_rss_bytes,
        })
    })?;
    match engine.rank() {
        0 if flags.json => console::print(&report.json()),
        0 => console::print(&report.text(flags, problem)),
        _ => Ok(()),
    }
}
