//! `ring-attention run`.

use std::time::Instant;

use ring_attention::{
    Attention, RingAttention,
    comm_core::{Collectives, Communicator, Reduction},
};

use crate::{
    array::{Array, Scalar},
    check::{Checker, Verdict, input_not_finite},
    failure::{Failure, Result},
    file::{Entry, Input, Output},
    flags::RunFlags,
    job::{Job, Results},
    memory::{self, Uses},
    problem::{Operand, Positions, Spec, placement},
    progress, ranks,
};

pub(crate) fn run(flags: &RunFlags) -> Result<()> {
    let input = Input::open(&flags.input, flags.dims, &flags.job)?;
    ranks::run(&flags.ranks, |ring| {
        let report = run_rank(ring, flags, &input)?;
        // So that no rank reports success for a file that rank 0 could not write.
        ring.barrier()?;
        report.map_or(Ok(()), |report| crate::print(&report))
    })
}

/// Rank 0 returns what to print.
fn run_rank(ring: &RingAttention, flags: &RunFlags, input: &Input) -> Result<Option<String>> {
    let problem = &input.problem;
    let uses = Uses { device: flags.ranks.device, checks: flags.check, gathers: true, extra: 0.0 };
    memory::admit_job(ring, problem, uses)?;
    let bytes = problem.outputs().map(Spec::bytes).sum::<f64>() as u64;
    let create = || Output::create(&flags.output, &flags.input, bytes);
    let output = (ring.rank() == 0).then(create).transpose()?;
    if output.is_some() {
        input.remarks.iter().for_each(|remark| crate::note(remark));
    }
    input.compare_copies(ring)?;
    let attention = ring.prepare(problem.sequence())?;
    let device = flags.ranks.device.open(ring.group())?;

    progress::show(
        ring,
        || problem.pairs(ring),
        || {
            let job = Job::load(problem, input, (&attention, &device), None)?;
            ring.barrier()?;
            let start = Instant::now();
            let computed = job.compute(ring)?;
            ring.barrier()?;
            let seconds = start.elapsed().as_secs_f64();
            drop(job);

            let ran = computed.ran;
            let results = computed.into_results(problem)?;
            let verdict = flags.check.then(|| check(ring, &attention, input, &results));
            let verdict = verdict.transpose()?;
            let entries = collect(ring, &attention, input, results)?;
            let Some(output) = output else { return Ok(None) };
            output.write(entries)?;

            let mut report = vec![
                format!(
                    "read   {} as {}: {}",
                    flags.input.display(),
                    flags.dims,
                    problem.describe()
                ),
                format!("ran    {}", placement(ring, (&attention, &device), ran)),
                format!("took   {seconds:.4} s"),
            ];
            report.extend(verdict.map(|verdict| format!("check  passed: {verdict}")));
            report.push(format!("wrote  {}", flags.output.display()));
            Ok(Some(report.join("\n")))
        },
    )
}

fn check(
    ring: &RingAttention,
    attention: &Attention,
    input: &Input,
    results: &Results,
) -> Result<Verdict> {
    let (problem, positions) = (&input.problem, &Positions::new(attention));
    let places = input_not_finite(ring, positions, problem, input)?;
    if ring.rank() == 0 && !places.is_empty() {
        crate::note(&format!("warning: the input is not finite: {}", places.join("; ")));
    }
    Checker { ring, positions, problem, source: input, results }.check()
}

/// Gives rank 0 the tensors to write, and the others none.
fn collect(
    ring: &RingAttention,
    attention: &Attention,
    input: &Input,
    results: Results,
) -> Result<Vec<Entry>> {
    let problem = &input.problem;
    let gather =
        |positions: Vec<usize>| ring.gather(positions.into_iter().map(|p| p as u64).collect(), 0);
    let queries = gather(attention.positions())?.unwrap_or_default();
    let keys = gather(attention.key_positions())?.unwrap_or_default();

    // Each result is laid out like an operand.
    let out = ("out".to_owned(), Operand::GradOut, problem.dtype, results.out);
    let lse = results.lse.map(|lse| ("lse".to_owned(), Operand::GradLse, Scalar::F32, lse));
    let gradients = results.gradients.into_iter().map(|(operand, part)| {
        (format!("grad_{}", operand.name()), operand, problem.operands[&operand].dtype, part)
    });
    let mut entries = Vec::new();
    for (name, like, dtype, part) in [out].into_iter().chain(lse).chain(gradients) {
        let whole = match like {
            Operand::K | Operand::V => assemble(ring, part, &keys)?,
            _ if problem.is_whole(like) => sum(ring, part)?,
            _ => assemble(ring, part, &queries)?,
        };
        if let Some(whole) = whole {
            entries.push(input.entry(name, like, whole.convert(dtype)?));
        }
    }
    Ok(entries)
}

/// Gives rank 0 the sum of each rank's share, which is f32.
fn sum(ring: &RingAttention, mut share: Array) -> Result<Option<Array>> {
    let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(&share.bytes);
    ring.all_reduce(&mut values, Reduction::Sum)?;
    share.bytes = bytemuck::pod_collect_to_vec(&values);
    Ok((ring.rank() == 0).then_some(share))
}

/// Gives rank 0 the whole array, from each rank's rows and their positions.
fn assemble(ring: &RingAttention, part: Array, positions: &[Vec<u64>]) -> Result<Option<Array>> {
    let ([batch, heads, _, columns], row_bytes) = (part.shape, part.row_bytes());
    let Some(parts) = ring.gather(part.bytes, 0)? else { return Ok(None) };
    let tokens = positions.iter().map(Vec::len).sum();
    let mut whole = Array::zeros(part.dtype, [batch, heads, tokens, columns])?;
    for (rank, (bytes, positions)) in parts.into_iter().zip(positions).enumerate() {
        let fits = positions.iter().all(|&position| position < tokens as u64);
        if !fits || bytes.len() != batch * heads * positions.len() * row_bytes {
            return Err(Failure::other(format!("rank {rank} sent results of the wrong shape")));
        }
        for (number, row) in bytes.chunks_exact(row_bytes.max(1)).enumerate() {
            let (head, token) = (number / positions.len(), positions[number % positions.len()]);
            whole.row_mut([head / heads, head % heads, token as usize]).copy_from_slice(row);
        }
    }
    Ok(Some(whole))
}
