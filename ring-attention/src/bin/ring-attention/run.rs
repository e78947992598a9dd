//! `ring-attention run`.

use std::{path::PathBuf, time::Instant};

use clap::Args;
use ring_attention_engine::{
    Attention, Rank, Side,
    comm_core::{Collectives, Communicator, Reduction},
};

use crate::{
    array::{Array, Scalar},
    check::{Checker, Verdict, input_not_finite},
    console,
    failure::{Failure, Result},
    file::{Entry, InUse, Input, Output},
    flags::JobFlags,
    job::{self, Results},
    memory::{self, Uses},
    order::Order,
    problem::{Operand, Positions, Spec},
    progress,
    ranks::{self, RankFlags},
};

#[derive(Args)]
pub(crate) struct RunFlags {
    /// A safetensors file with q, k and v, any masks and score options, and grad_out for gradients
    pub(crate) input: PathBuf,
    /// The safetensors file to write, with out, lse and any gradients
    #[arg(long, short, value_name = "OUT")]
    pub(crate) output: PathBuf,
    /// The order of the axes of q, k, v and out
    #[arg(long, default_value = "bhsd")]
    pub(crate) dims: Order,
    /// Also write max_logits, the largest visible score of each head
    #[arg(long)]
    max_logits: bool,
    /// Recompute samples of every result in f64, and fail if an error is too large
    #[arg(long)]
    pub(crate) check: bool,
    #[command(flatten)]
    pub(crate) job: JobFlags,
    #[command(flatten)]
    pub(crate) ranks: RankFlags,
}

pub(crate) fn run(flags: &RunFlags) -> Result<()> {
    let mut input = Input::open(&flags.input, flags.dims, &flags.job)?;
    input.problem.max_logits = flags.max_logits;
    let in_use = [
        InUse { role: "input", path: &flags.input },
        InUse { role: "--output", path: &flags.output },
    ];
    ranks::run(&flags.ranks, &in_use, |engine| {
        let report = run_rank(engine, flags, &input)?;
        // So that no rank reports success for a file that rank 0 could not write.
        engine.barrier()?;
        report.map_or(Ok(()), |report| console::print(&report))
    })
}

/// Rank 0 returns what to print.
fn run_rank(engine: &Rank, flags: &RunFlags, input: &Input) -> Result<Option<String>> {
    let problem = &input.problem;
    let uses =
        Uses { device: flags.ranks.device, checks: flags.check, gathers: true, baseline: None };
    memory::admit_job(engine, problem, uses)?;
    let bytes = problem.outputs().map(Spec::bytes).sum::<f64>() as u64;
    let create = || Output::create(&flags.output, &flags.input, bytes);
    let output = (engine.rank() == 0).then(create).transpose()?;
    if output.is_some() {
        input.remarks.iter().for_each(|remark| console::note(remark));
    }
    input.compare_copies(engine)?;
    let attention = engine.prepare(problem.sequence())?;
    let processor = flags.ranks.device.open(engine)?;

    progress::show(
        engine,
        || problem.pairs(engine),
        || {
            let job = job::load(problem, input, &attention, &processor)?;
            engine.barrier()?;
            let start = Instant::now();
            let computed = job.compute()?;
            engine.barrier()?;
            let seconds = start.elapsed().as_secs_f64();
            drop(job);

            let ran = computed.ran;
            let results = computed.into_results()?;
            let verdict = flags.check.then(|| check(engine, &attention, input, &results));
            let verdict = verdict.transpose()?;
            let entries = collect(engine, &attention, input, results)?;
            let Some(output) = output else { return Ok(None) };
            output.write(entries)?;

            let mut report = vec![
                format!(
                    "read   {} as {}: {}",
                    flags.input.display(),
                    flags.dims,
                    problem.describe()
                ),
                format!("ran    {}", ran.describe(&attention, &processor)),
                format!("took   {seconds:.4} s"),
            ];
            report.extend(verdict.map(|verdict| format!("check  passed: {verdict}")));
            report.push(format!("wrote  {}", flags.output.display()));
            Ok(Some(report.join("\n")))
        },
    )
}

fn check(
    engine: &Rank,
    attention: &Attention,
    input: &Input,
    results: &Results,
) -> Result<Verdict> {
    let (problem, positions) = (&input.problem, &Positions::new(attention));
    let places = input_not_finite(engine, positions, problem, input)?;
    if engine.rank() == 0 && !places.is_empty() {
        console::note(&format!("warning: the input is not finite: {}", places.join("; ")));
    }
    Checker { engine, positions, problem, sequence: &problem.sequence(), source: input, results }
        .check()
}

/// Gives rank 0 the tensors to write, and the others none.
fn collect(
    engine: &Rank,
    attention: &Attention,
    input: &Input,
    results: Results,
) -> Result<Vec<Entry>> {
    let problem = &input.problem;
    let gather =
        |positions: Vec<usize>| engine.gather(positions.into_iter().map(|p| p as u64).collect(), 0);
    let queries = gather(attention.positions(Side::Queries))?.unwrap_or_default();
    let keys = gather(attention.positions(Side::Keys))?.unwrap_or_default();

    let mut entries = Vec::new();
    // Each result is laid out `like` an operand.
    let mut add = |name: &str, like: Operand, dtype: Scalar, part: Array| -> Result<()> {
        let whole = match like {
            Operand::K | Operand::V => assemble(engine, part, &keys)?,
            _ if problem.is_whole(like) => sum(engine, part)?,
            _ => assemble(engine, part, &queries)?,
        };
        if let Some(whole) = whole {
            entries.push(input.entry(name.into(), like, whole.convert(dtype)?));
        }
        Ok(())
    };
    add("out", Operand::GradOut, problem.dtype, results.out)?;
    results.lse.map_or(Ok(()), |lse| add("lse", Operand::GradLse, Scalar::F32, lse))?;
    for (operand, part) in results.gradients {
        add(&format!("grad_{}", operand.name()), operand, problem.operands[&operand].dtype, part)?;
    }
    if let Some(logits) = results.max_logits.filter(|_| engine.rank() == 0) {
        entries.push(Entry::list("max_logits", &logits)?);
    }
    Ok(entries)
}

/// Gives rank 0 the sum of each rank's share, which is f32.
fn sum(engine: &Rank, mut share: Array) -> Result<Option<Array>> {
    engine.all_reduce::<f32>(bytemuck::cast_slice_mut(&mut share.bytes), Reduction::Sum)?;
    Ok((engine.rank() == 0).then_some(share))
}

/// Gives rank 0 the whole array, from each rank's rows and their positions.
fn assemble(engine: &Rank, part: Array, positions: &[Vec<u64>]) -> Result<Option<Array>> {
    let ([batch, heads, _, columns], row_bytes) = (part.shape, part.row_bytes());
    let Some(parts) = engine.gather(part.bytes.into_words(), 0)? else { return Ok(None) };
    let tokens = positions.iter().map(Vec::len).sum();
    let mut whole = Array::zeros(part.dtype, [batch, heads, tokens, columns], Order::Bhsd)?;
    for (rank, (words, positions)) in parts.into_iter().zip(positions).enumerate() {
        let fits = positions.iter().all(|&position| position < tokens as u64);
        let size = batch * heads * positions.len() * row_bytes;
        if !fits || words.len() != size.div_ceil(size_of::<u32>()) {
            return Err(Failure::other(format!("rank {rank} sent results of the wrong shape")));
        }
        let bytes: &[u8] = &bytemuck::cast_slice(&words)[..size];
        for (number, row) in bytes.chunks_exact(row_bytes.max(1)).enumerate() {
            let (head, token) = (number / positions.len(), positions[number % positions.len()]);
            whole.row_mut([head / heads, head % heads, token as usize]).copy_from_slice(row);
        }
    }
    Ok(Some(whole))
}
