//! `ring-attention run`.

use std::time::Instant;

use ring_attention::{
    RingAttention,
    comm_core::{Collectives, Communicator},
};

use crate::{
    array::{Array, Float},
    check::{Results, check},
    failure::{Failure, Result},
    file::{Input, Output},
    flags::RunFlags,
    problem::placement,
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
    let (problem, dims) = (&input.problem, &input.problem.dims);
    let output =
        (ring.rank() == 0).then(|| Output::create(&flags.output, &flags.input)).transpose()?;
    if output.is_some() {
        input.remarks.iter().for_each(|remark| crate::note(remark));
    }
    let attention = ring.prepare(problem.sequence())?;
    let pairs = attention.pairs(dims.batch).saturating_mul(dims.heads as u64);

    progress::show(ring, pairs, || {
        let [q, k, v] = problem.load(input, &attention)?;
        ring.barrier()?;
        let start = Instant::now();
        let computed = attention.forward_with(q, k, v, &problem.scores())?;
        ring.barrier()?;
        let seconds = start.elapsed().as_secs_f64();

        let results = Results::new(computed, problem, &attention);
        let verdict = flags.check.then(|| check(ring, problem, input, &results)).transpose()?;
        let positions = results.positions.iter().map(|&position| position as u64).collect();
        let positions = ring.gather(positions, 0)?.unwrap_or_default();
        let out = assemble(ring, results.out, &positions, problem.dtype)?;
        let lse = assemble(ring, results.lse, &positions, Float::F32)?;
        let (Some(output), Some(out), Some(lse)) = (output, out, lse) else { return Ok(None) };
        output.write(flags.dims, vec![("out", out)], lse)?;

        let mut report = vec![
            format!("read   {} as {}: {}", flags.input.display(), flags.dims, problem.describe()),
            format!("ran    {}", placement(ring, &attention)),
            format!("took   {seconds:.4} s"),
        ];
        report.extend(verdict.map(|verdict| {
            format!(
                "check  passed: largest error {:.2e} in {} rows against f64",
                verdict.error, verdict.rows
            )
        }));
        report.push(format!("wrote  {}", flags.output.display()));
        Ok(Some(report.join("\n")))
    })
}

/// Gives rank 0 the whole array in `dtype`, from each rank's rows and their positions.
fn assemble(
    ring: &RingAttention,
    part: Array,
    positions: &[Vec<u64>],
    dtype: Float,
) -> Result<Option<Array>> {
    let ([batch, heads, _, columns], row_bytes) = (part.shape, part.row_bytes());
    let Some(parts) = ring.gather(part.bytes, 0)? else { return Ok(None) };
    let tokens = positions.iter().map(Vec::len).sum();
    let mut whole = Array::zeros(dtype, [batch, heads, tokens, columns])?;
    for (rank, (bytes, positions)) in parts.into_iter().zip(positions).enumerate() {
        let fits = positions.iter().all(|&position| position < tokens as u64);
        if !fits || bytes.len() != batch * heads * positions.len() * row_bytes {
            return Err(Failure::other(format!("rank {rank} sent results of the wrong shape")));
        }
        for (number, row) in bytes.chunks_exact(row_bytes).enumerate() {
            let (head, token) = (number / positions.len(), positions[number % positions.len()]);
            let target = whole.row_mut([head / heads, head % heads, token as usize]);
            if dtype == part.dtype {
                target.copy_from_slice(row);
            } else {
                dtype.encode(part.dtype.decode(row), target);
            }
        }
    }
    Ok(Some(whole))
}
