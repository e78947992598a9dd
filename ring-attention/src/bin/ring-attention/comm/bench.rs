//! `ring-attention bench-comm`.

use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget};
use ring_attention_engine::comm_core::{Collectives, Communicator, Group, Limits, Reduction};
use serde_json::json;

use super::operations::{Operation, Place, Work};
use crate::{
    console,
    failure::Result,
    flags::{self, seconds},
    memory::Room,
    ranks::{self, BackendName, RankFlags},
};

/// The time for a size is cut into about so many batches.
const BATCHES: u32 = 20;

#[derive(Args)]
pub(crate) struct Flags {
    /// The calls to time; reductions sum f32
    #[arg(long, value_delimiter = ',', default_value = "send-recv")]
    op: Vec<Operation>,
    /// Sizes of a rank's buffer, each a multiple of 4, with KiB, MiB or GiB if you like
    #[arg(long, value_name = "A,B,…", value_delimiter = ',', value_parser = size, default_value = "8,64KiB,16MiB")]
    bytes: Vec<usize>,
    /// How long to time each size
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub(super) ranks: RankFlags,
}

fn size(text: &str) -> std::result::Result<usize, String> {
    let (bytes, limit) = (flags::bytes(text), Limits::default().message);
    bytes.filter(|&bytes| bytes as u64 <= limit && bytes % size_of::<f32>() == 0).ok_or_else(|| {
        format!(
            "expected a multiple of 4 bytes up to {}, such as 8, 64KiB or 16MiB",
            HumanBytes(limit)
        )
    })
}

/// One row of the report.
#[derive(Clone, Copy)]
struct Case {
    op: Operation,
    bytes: usize,
}

impl Case {
    fn name(self) -> String {
        self.op.to_possible_value().map(|name| name.get_name().to_owned()).unwrap_or_default()
    }
}

pub(super) fn bench(flags: &Flags) -> Result<()> {
    let sizes = |&op: &Operation| {
        let sizes = if op == Operation::Barrier { &[0] } else { &flags.bytes[..] };
        sizes.iter().map(move |&bytes| Case { op, bytes })
    };
    let cases: Vec<_> = flags.op.iter().flat_map(sizes).collect();
    ranks::run(&flags.ranks, &[], |engine| {
        let comm = engine.group();
        let most =
            cases.iter().map(|case| case.op.copies() * case.bytes as f64).fold(0.0, f64::max);
        Room::survey(engine)?.admit(most)?;
        let mut place = place(comm, flags.ranks.backend)?;
        let bar = ProgressBar::new(cases.len() as u64 * u64::from(BATCHES));
        if comm.rank() > 0 || flags.seconds.mul_f64(cases.len() as f64) <= Duration::from_secs(1) {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        let (ranks, backend) = (comm.world_size(), comm.backend());
        let (mut rows, mut lines) = (Vec::new(), vec![format!("{ranks} ranks over {backend}")]);
        for &case in &cases {
            let (Case { op, bytes }, name) = (case, case.name());
            comm.agree(&format!("bench-comm of {name} on {bytes} bytes"))?;
            let mut work = Work::new(comm, &mut *place, op, bytes)?;
            let seconds = time(comm, &mut work, case, flags.seconds, &bar)?;
            work.check()?;
            let algorithm = place.algorithm(op);
            rows.push(json!({
                "op": name, "bytes": bytes, "seconds": seconds, "algorithm": algorithm, "backend": backend, "ranks": ranks,
            }));
            let (size, rate) = (HumanBytes(bytes as u64).to_string(), bytes as f64 / seconds / 1e9);
            lines.push(format!(
                "{name:14} {size:>10} {:12.2} µs {rate:8.2} GB/s  {algorithm}",
                seconds * 1e6
            ));
        }
        bar.finish_and_clear();
        // Rank 0 reports only if every rank's data was right.
        comm.barrier()?;
        match (comm.rank(), flags.json) {
            (0, true) => console::print(&json!(rows).to_string()),
            (0, false) => console::print(&lines.join("\n")),
            _ => Ok(()),
        }
    })
}

/// Buffers are in GPU memory only if NCCL is asked for by name.
fn place(comm: &Group, backend: BackendName) -> Result<Box<dyn Place>> {
    match backend {
        #[cfg(feature = "nccl")]
        BackendName::Nccl => Ok(Box::new(super::device::Gpu::new(comm)?)),
        _ => Ok(Box::new(comm.clone())),
    }
}

/// The time per call in the median batch. A batch lasts until its slowest rank is done.
fn time(
    comm: &Group,
    work: &mut Work,
    case: Case,
    total: Duration,
    bar: &ProgressBar,
) -> Result<f64> {
    let (op, bytes) = (case.name(), case.bytes);
    let mut batch = |calls: u64| -> Result<f64> {
        comm.barrier()?;
        // One span for each call would take longer than a small call does.
        let span = tracing::debug_span!("batch", rank = comm.rank(), op, bytes, calls).entered();
        let start = Instant::now();
        (0..calls).try_for_each(|_| work.call())?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        drop(span);
        comm.all_reduce(&mut seconds, Reduction::Max)?;
        Ok(seconds[0].max(1e-9))
    };
    // All ranks go by rank 0's flag and by the same times, so they make the same calls.
    let total = comm.broadcast(vec![total.as_secs_f64()], 0)?[0];
    let (mut calls, share) = (1, total / f64::from(BATCHES));
    batch(1)?;
    while batch(calls)? < share / 2.0 {
        calls *= 2;
    }
    let (mut times, mut spent, before) = (Vec::new(), 0.0, bar.position());
    while spent < total || times.len() < 3 {
        let seconds = batch(calls)?;
        times.push(seconds / calls as f64);
        spent += seconds;
        bar.set_position(before + (spent.min(total) / share) as u64);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0)
}
