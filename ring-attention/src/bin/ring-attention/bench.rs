//! `ring-attention bench`.

mod baseline;
mod random;

use std::time::Instant;

pub(crate) use random::Random;
use ring_attention::{
    Dimensions, RingAttention,
    comm_core::{Collectives, Communicator, Reduction},
};
use serde_json::json;

use crate::{
    check::Checker,
    failure::Result,
    flags::BenchFlags,
    job::{Baseline, Job},
    memory::{self, Uses},
    problem::{Masks, Operand, Positions, Problem, placement},
    progress, ranks,
};

pub(crate) fn bench(flags: &BenchFlags) -> Result<()> {
    let problem = problem(flags)?;
    ranks::run(&flags.ranks, |ring| {
        let report = bench_rank(ring, flags, &problem)?;
        if ring.rank() == 0 { crate::print(&report) } else { Ok(()) }
    })
}

pub(crate) fn problem(flags: &BenchFlags) -> Result<Problem> {
    let ends = |lengths: &Vec<usize>| {
        let add = |end: &mut usize, &length| {
            *end = end.saturating_add(length);
            Some(*end)
        };
        [0].iter().chain(lengths).scan(0, add).collect::<Vec<_>>()
    };
    let listed = flags.document_lengths.as_ref().map(ends);
    let keys =
        flags.tokens.or(listed.as_ref().and_then(|ends| ends.last().copied())).unwrap_or(4096);
    let queries = flags.queries.unwrap_or(keys);
    let even = |tokens: usize| {
        let count = flags.documents? as u128;
        Some((0..=count).map(|number| (number * tokens as u128 / count) as usize).collect())
    };
    let masks = Masks {
        cu_seqlens: listed.or(even(queries)),
        cu_seqlens_k: even(keys),
        ..Masks::default()
    };

    let kv = [flags.batch, flags.kv_heads.unwrap_or(flags.heads), keys, flags.head_dim];
    let dims = Dimensions::new([flags.batch, flags.heads, queries, flags.head_dim], kv, kv)?;
    let mut problem = Problem::new(dims, flags.dtype, &flags.job, masks)?;
    let extras = [
        (Operand::GradOut, flags.backward),
        (Operand::AlibiSlopes, flags.alibi),
        (Operand::Sinks, flags.sinks),
    ];
    extras.into_iter().filter(|&(_, on)| on).for_each(|(operand, _)| problem.add(operand));
    Ok(problem)
}

fn bench_rank(ring: &RingAttention, flags: &BenchFlags, problem: &Problem) -> Result<String> {
    let (dims, source, sequence) = (&problem.dims, Random(problem), problem.sequence());
    if flags.baseline {
        baseline::admit(problem, ring.world_size())?;
    }
    let extra = if flags.baseline { baseline::bytes(problem) } else { 0.0 };
    let uses = Uses { device: flags.ranks.device, checks: true, gathers: false, extra };
    memory::admit_job(ring, problem, uses)?;
    let theirs = |inputs| baseline::attend(inputs, &problem.flags);
    let theirs = flags.baseline.then_some::<&Baseline>(&theirs);
    let device = flags.ranks.device.open(ring.group())?;
    let start = Instant::now();
    let attention = ring.prepare(sequence)?;
    let planning = start.elapsed().as_secs_f64();

    let mut times = Vec::new();
    let (mut bytes_sent, mut wait) = (0, 0.0f64);
    let work = || problem.pairs(ring).saturating_mul(flags.repeat as u64 + 1);
    let (verdict, rss, ran) = progress::show(ring, work, || -> Result<_> {
        let job = Job::load(problem, &source, (&attention, &device), theirs)?;
        let mut computed = job.compute(ring)?;
        for _ in 0..flags.repeat {
            drop(computed);
            ring.barrier()?;
            let (before, start) = (ring.stats(), Instant::now());
            computed = job.compute(ring)?;
            ring.barrier()?;
            times.push(start.elapsed().as_secs_f64());
            bytes_sent = ring.stats().bytes_sent - before.bytes_sent;
            wait = wait.max((ring.stats().wait - before.wait).as_secs_f64());
        }
        let (rss, ran) = (memory::peak_rss(), computed.ran);
        // Threads share a process, whose peak none of them may raise before all have read it.
        ring.barrier()?;
        drop(job);
        let (results, positions) = (&computed.into_results(problem)?, &Positions::new(&attention));
        Ok((Checker { ring, positions, problem, source: &source, results }.check()?, rss, ran))
    })?;

    let pairs = attention.pairs(dims.batch).saturating_mul(dims.heads as u64);
    let (mut sums, mut maxima) = ([pairs, bytes_sent], [wait, planning, rss.unwrap_or(0) as f64]);
    ring.all_reduce(&mut sums, Reduction::Sum)?;
    ring.all_reduce(&mut maxima, Reduction::Max)?;
    let ([pairs, bytes_sent], [wait, planning, most_rss]) = (sums, maxima);
    times.sort_by(f64::total_cmp);
    let seconds = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0;
    let per_column = if flags.backward { 7 } else { 2 };
    let flops = pairs.saturating_mul(per_column * (dims.head_dim + dims.value_dim) as u64);

    if flags.json {
        let report = json!({
            "seconds": seconds,
            "flops": flops,
            "max_error": verdict.error,
            "peak_rss_bytes": rss.map(|_| most_rss as u64),
            "bytes_sent": bytes_sent,
            "wait_seconds": wait,
            "plan_seconds": planning,
            "kernel": ran.kernel,
            "device": ranks::device::name(&device),
            "backend": ring.group().backend(),
            "layout": attention.layout().to_string(),
            "strategy": ran.strategy.to_string(),
            "ranks": ring.world_size(),
            "threads": ring.threads(),
        });
        return Ok(report.to_string());
    }
    let (mib, rate) = (f64::from(1 << 20), flops as f64 / seconds / 1e9);
    let mut report = vec![
        format!("job     {}", problem.describe()),
        match flags.baseline {
            true => "ran     Burn's own attention".into(),
            false => format!("ran     {}", placement(ring, (&attention, &device), ran)),
        },
        format!("took    {seconds:.4} s, the median of {}: {rate:.1} GFLOP/s", flags.repeat),
        format!("sent    {:.1} MiB; a rank waited {wait:.4} s at most", bytes_sent as f64 / mib),
        format!("check   {}{verdict}", if flags.baseline { "" } else { "passed: " }),
    ];
    report.extend(rss.map(|_| format!("memory  {:.0} MiB in the largest process", most_rss / mib)));
    Ok(report.join("\n"))
}
