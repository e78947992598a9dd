//! The forward pass for a few queries against many keys, which is bound by memory.
//!
//! In the usual kernel, so few queries would leave most lanes idle and would not repay the packing
//! of the values. So here the lanes of the two products hold the columns of a head. Keys and values
//! are read in place, once for all the heads of a tile. Between the products the scores form an
//! ordinary tile, so both kernels share the masks, the softmax and the score options.
//!
//! The keys are split among the threads at fixed places, and the running states of the parts merge
//! in order, so the thread count changes no bit of the result.

use std::ops::RangeInclusive;

use super::{
    arithmetic::Arithmetic,
    decode_part::{Part, PartTask},
    epilogue::Epilogue,
    isa::Isa,
    merge,
    params::{CpuParams, HeadBlock},
    softmax::STATISTICS,
    tile::QueryTiles,
    workers::{Aligned, WithScratch, Workers},
};
use crate::{
    device::{Goal, Monitor, Outputs},
    error::Result,
    spec::{Finalized, Interval, PAGE_ROWS, Packed, Runs, Softmax, Union},
};

/// The keys of a task: as many as leave a call [`PARTS`] tasks, within these bounds.
const KEYS_PER_PART: RangeInclusive<usize> = 256..=1024;
const PARTS: usize = 16;

/// Whether so few `queries` share a K/V head that this kernel beats the general one.
pub(super) fn is_faster(general: Arithmetic, queries: usize) -> bool {
    let most = match general {
        Arithmetic::Widened(_) => 3 * general.width() / 2,
        Arithmetic::Rounded(_) => general.width() / 2,
    };
    (1..=most).contains(&queries)
}

fn columns(params: &CpuParams) -> usize {
    STATISTICS + params.dims.value_dim
}

/// The running states of a K/V head's queries take so many values. Each is a row.
pub(super) fn state_len(params: &CpuParams) -> usize {
    params.tiling.count(0..params.tiling.tiles()) * columns(params)
}

/// Makes `states` those of queries that have seen no key.
pub(super) fn reset(params: &CpuParams, states: &mut [f32]) {
    states.fill(0.0);
    states.iter_mut().step_by(columns(params)).for_each(|max| *max = f32::MIN);
}

/// Folds each of the `heads` of a K/V block into its queries' running states.
pub(super) fn update(
    isa: Isa,
    workers: &mut Workers,
    part_states: &mut Aligned,
    heads: &mut [(HeadBlock, &mut [f32])],
    monitor: Monitor,
) -> Result<()> {
    let mut parts = Vec::with_capacity(heads.len());
    for (number, &(head, _)) in heads.iter().enumerate() {
        for span in spans(head) {
            let part = |tile| (number, Part { head, tile, span });
            parts.extend((0..head.params.tiling.tiles()).map(part));
        }
    }

    // Heads whose rows alternate in memory take turns, so that they share the translations of its pages.
    if parts.first().is_some_and(|(_, part)| part.head.is_strided()) {
        parts.sort_by_key(|(_, Part { head, span, .. })| {
            (head.kv_head / head.params.dims.kv_heads, span.start())
        });
    }

    let len = |Part { head, tile, .. }: &Part| {
        head.params.tiling.count(*tile..tile + 1) * columns(head.params)
    };
    let part_states = part_states.get(parts.iter().map(|(_, part)| len(part)).sum())?;
    let mut rest = &mut *part_states;
    let tasks = parts.iter().zip(parts.iter().cycle().skip(1)).map(|((_, part), (_, next))| {
        PartTask { part, next, states: rest.split_off_mut(..len(part)).unwrap_or_default() }
    });
    workers.run(tasks.collect(), |task: PartTask, scratch| {
        let Part { head, tile, span } = *task.part;
        isa.run(WithScratch { task, scratch })?;
        monitor(head.params.tiling.pairs(tile..tile + 1, head.head_rows.ranges, span))
    })?;

    let mut rest = &*part_states;
    for (number, part) in &parts {
        let (params, others) = (part.head.params, rest.split_off(..len(part)).unwrap_or_default());
        let columns = columns(params);
        let states = &mut heads[*number].1[part.tile * params.tiling.width * columns..];
        for (own, other) in states.chunks_exact_mut(columns).zip(others.chunks_exact(columns)) {
            if own[1] == 0.0 { own.copy_from_slice(other) } else { merge::merge(own, other) }
        }
    }
    Ok(())
}

/// Within each cell of a grid that has visible keys, from the first of them to the last. The grid
/// starts with the page of the first, and its size follows from the mask alone.
fn spans(head: HeadBlock) -> Runs<Packed> {
    let CpuParams { dims, tiling: tiling @ QueryTiles { first, rows, .. }, .. } = head.params;
    if head.head_rows.rows.is_empty() {
        return Runs::new();
    }
    let mut union = Union::default();
    (*first..first + rows).for_each(|row| union.add(head.head_rows.ranges.get(row)));
    let runs = union.into_runs(0);
    let keys: usize = runs.iter().map(|run| run.len()).sum();
    let even = keys.saturating_mul(dims.all_kv_heads() * tiling.tiles()) / PARTS;
    let cell = even.clamp(*KEYS_PER_PART.start(), *KEYS_PER_PART.end()).next_power_of_two();
    let origin = runs.first().map_or(0, |run| run.start() / PAGE_ROWS * PAGE_ROWS);
    let mut spans = Runs::new();
    for run in runs {
        for first in (run.start() - (run.start() - origin) % cell..run.end()).step_by(cell) {
            let span = Interval::new(first, first + cell).intersect(run);
            match spans.last_mut().filter(|last| last.start() >= first) {
                Some(last) => *last = last.hull(span),
                None => spans.push(span),
            }
        }
    }
    spans
}

/// Writes the results of a K/V head's queries, from `states` that cover all their keys.
pub(super) fn finalize(
    HeadBlock { params, kv_head, .. }: HeadBlock,
    states: &mut [f32],
    goal: Goal,
    mut epilogues: Outputs<Epilogue>,
) {
    let (tiling, sinks) = (&params.tiling, params.options.sinks.as_ref());
    let queries = (0..tiling.tiles()).flat_map(|tile| tiling.queries(kv_head, tile));
    for (state, [_, head, _]) in states.chunks_exact_mut(columns(params)).zip(queries) {
        if goal == Goal::State {
            epilogues.out.write_row(state);
            continue;
        }
        let Finalized { softmax: Softmax { max, factor, sink }, share, lse } =
            Softmax::finalize(state[0], state[1], sinks.map(|sinks| sinks[head]));
        let means = &mut state[STATISTICS..];
        // Without a sink, the keys have all of the weight.
        if sinks.is_some() {
            means.iter_mut().for_each(|mean| *mean *= share);
        }
        epilogues.out.write_row(means);
        epilogues.lse.write_row(&[lse]);
        epilogues.softmax.iter_mut().for_each(|rows| rows.write_row(&[max, factor, sink]));
    }
}
