//! Kernels with a thread for each of `count` elements, or rows.

use cubecl::prelude::*;

use crate::kernel::PARTIAL;

#[cube(launch)]
pub fn clear<W: Numeric>(target: &mut [W], count: usize, #[define(W)] _word: ElemType) {
    if ABSOLUTE_POS < count {
        target[ABSOLUTE_POS] = W::from_int(0);
    }
}

/// Each of the `runs` is three words of the `table`: where it starts in the target and in the source,
/// and the elements up to its end.
#[cube(launch)]
pub fn transfer<W: Numeric>(
    source: &[W],
    target: &mut [W],
    table: &[u32],
    runs: usize,
    count: usize,
    #[comptime] add: bool,
    #[define(W)] _word: ElemType,
) {
    if ABSOLUTE_POS < count {
        let mut run = 0usize;
        let mut last = runs - 1;
        let mut before = 0usize;
        while run < last {
            let middle = (run + last) / 2;
            let end = table[3 * middle + 2] as usize;
            if end <= ABSOLUTE_POS {
                run = middle + 1;
                before = end;
            } else {
                last = middle;
            }
        }
        let to = table[3 * run] as usize + (ABSOLUTE_POS - before);
        let value = source[table[3 * run + 1] as usize + (ABSOLUTE_POS - before)];
        if comptime!(add) {
            target[to] += value;
        } else {
            target[to] = value;
        }
    }
}

#[cube(launch)]
pub fn narrow<E: Float>(
    source: &[f32],
    target: &mut [E],
    first: usize,
    count: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        target[first + ABSOLUTE_POS] = E::cast_from(source[ABSOLUTE_POS]);
    }
}

/// Partial results over no keys, for the rows from `first`. There is a sink for each of the `heads`.
#[cube(launch)]
pub fn blank(
    sinks: &[f32],
    state: &mut [f32],
    first: usize,
    count: usize,
    columns: usize,
    queries: usize,
    heads: usize,
) {
    if ABSOLUTE_POS < count {
        let column = ABSOLUTE_POS % columns;
        let sink = sinks[(first + ABSOLUTE_POS / columns) / queries % heads];
        let none = sink < f32::MIN;
        let total = select(column == 1 && !none, 1.0f32, 0.0f32);
        state[ABSOLUTE_POS] = select(column == 0, select(none, f32::MIN, sink), total);
    }
}

/// Merges partial results: `own`, and those of the arrays in `parts` from number `first` to `end`.
#[cube(launch)]
pub fn merge(
    own: &[f32],
    parts: &[f32],
    merged: &mut [f32],
    count: usize,
    columns: usize,
    first: usize,
    end: usize,
) {
    if ABSOLUTE_POS < count {
        let row = ABSOLUTE_POS - ABSOLUTE_POS % columns;
        let mut top = own[row];
        for part in first..end {
            top = max(top, parts[part * count + row]);
        }
        let mut sum = own[ABSOLUTE_POS] * f32::exp(own[row] - top);
        for part in first..end {
            sum += parts[part * count + ABSOLUTE_POS] * f32::exp(parts[part * count + row] - top);
        }
        merged[ABSOLUTE_POS] = select(row == ABSOLUTE_POS, top, sum);
    }
}

/// The output and the log-sum-exp of the rows from `first`.
#[cube(launch)]
pub fn conclude<E: Float>(
    state: &[f32],
    out: &mut [E],
    lse: &mut [f32],
    first: usize,
    count: usize,
    columns: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let row = ABSOLUTE_POS / columns;
        let column = ABSOLUTE_POS % columns;
        let at = row * (columns + PARTIAL);
        let blind = state[at + 1] == 0.0;
        let total = select(blind, 1.0f32, state[at + 1]);
        out[first * columns + ABSOLUTE_POS] = E::cast_from(state[at + PARTIAL + column] / total);
        if column == 0 {
            lse[first + row] = select(blind, f32::NEG_INFINITY, state[at] + f32::ln(total));
        }
    }
}

/// Each row's log-sum-exp and δ. A row that sees nothing gets +inf and 0, so that it has no weight.
#[cube(launch)]
pub fn statistics<E: Float>(
    out: &[E],
    lse: &[f32],
    grad_out: &[E],
    grad_lse: &[f32],
    statistics: &mut [f32],
    count: usize,
    columns: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let mut product = 0.0f32;
        for at in ABSOLUTE_POS * columns..(ABSOLUTE_POS + 1) * columns {
            product += f32::cast_from(out[at]) * f32::cast_from(grad_out[at]);
        }
        let blind = lse[ABSOLUTE_POS] < f32::MIN;
        statistics[2 * ABSOLUTE_POS] = select(blind, f32::INFINITY, lse[ABSOLUTE_POS]);
        statistics[2 * ABSOLUTE_POS + 1] = select(blind, 0.0f32, product - grad_lse[ABSOLUTE_POS]);
    }
}
