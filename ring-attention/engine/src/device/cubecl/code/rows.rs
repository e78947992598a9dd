//! Kernels on [running states](STATE_HEADER) and on each query's [`Softmax`], with a thread for each of
//! `count` elements, or rows.

use cubecl::prelude::*;

use super::{scores::is_hidden, strides::Strides};
use crate::spec::{STATE_HEADER, Softmax};

/// What the backward kernel reads of a query: its maximum, its factor and δ. The last is the output
/// times its gradient, for the host.
pub const STATISTICS: usize = 4;
const SOFTMAX: usize = Softmax::COLUMNS;

/// Running states over no keys.
#[cube(launch)]
pub fn blank(state: &mut [f32], count: usize, columns: usize) {
    if ABSOLUTE_POS < count {
        state[ABSOLUTE_POS] = select(ABSOLUTE_POS % columns < 1, f32::MIN, 0.0f32);
    }
}

/// The total of the running state at `row`, rescaled to another maximum.
#[cube]
fn total_under(partials: &[f32], row: usize, top: f32) -> f32 {
    partials[row + 1] * f32::exp(partials[row] - top)
}

/// Merges running states: `own`, and those of the arrays in `parts` from number `first` to `end`.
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
        let column = ABSOLUTE_POS % columns;
        let row = ABSOLUTE_POS - column;
        let mut top = own[row];
        for part in first..end {
            top = max(top, parts[part * count + row]);
        }
        let mut total = total_under(own, row, top);
        for part in first..end {
            total += total_under(parts, part * count + row, top);
        }
        let divisor = select(total == 0.0, 1.0f32, total);
        let mut mean = own[ABSOLUTE_POS] * (total_under(own, row, top) / divisor);
        for part in first..end {
            let share = total_under(parts, part * count + row, top) / divisor;
            mean += parts[part * count + ABSOLUTE_POS] * share;
        }
        merged[ABSOLUTE_POS] = select(column == 0, top, select(column == 1, total, mean));
    }
}

/// Running states over all the keys, for the rank's rows from `first`.
#[derive(CubeType, CubeLaunch)]
pub struct Complete {
    pub state: Box<[f32]>,
    /// The sink of each of the `heads`, or a single -inf if there are none.
    pub sinks: Box<[f32]>,
    pub heads: usize,
    /// The queries of one head.
    pub queries: usize,
    pub first: usize,
    /// The head size of the values.
    pub columns: usize,
    /// Minus infinity is passed in, because WGSL has no literal for it.
    pub minus_infinity: f32,
}

/// The device's version of [`Softmax::finalize`].
#[derive(CubeType)]
struct Finalized {
    max: f32,
    factor: f32,
    sink: f32,
    share: f32,
    lse: f32,
}

#[cube]
fn below(logit: f32, top: f32) -> f32 {
    select(u32::reinterpret(logit) == u32::reinterpret(top), 1.0f32, f32::exp(logit - top))
}

#[cube]
fn finalize(rows: &Complete, row: usize) -> Finalized {
    let at = row * (STATE_HEADER + rows.columns);
    let largest = rows.state[at];
    let total = rows.state[at + 1];
    let sink = rows.sinks[(rows.first + row) / rows.queries % rows.heads];
    let top = select(sink > largest, sink, largest);
    let of_keys = below(largest, top);
    let of_sink = select(is_hidden(sink), 0.0f32, below(sink, top));
    let sum = total * of_keys + of_sink;
    let divisor = select(sum == 0.0, 1.0f32, sum);
    Finalized {
        max: largest,
        factor: select(total == 0.0, 0.0f32, of_keys / divisor),
        sink: of_sink / divisor,
        share: select(is_hidden(sink), 1.0f32, total * of_keys / divisor),
        lse: select(sum == 0.0, rows.minus_infinity, top + f32::ln(divisor)),
    }
}

#[cube(launch)]
pub fn output<E: Float>(
    rows: &Complete,
    out: &mut [E],
    strides: &Strides,
    count: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let row = ABSOLUTE_POS / rows.columns;
        let mean = rows.state[(row + 1) * STATE_HEADER + ABSOLUTE_POS];
        let share = finalize(rows, row).share;
        out[strides.start(rows.first + row) + ABSOLUTE_POS % rows.columns] =
            E::cast_from(mean * share);
    }
}

/// Writes each row's log-sum-exp, or else its `softmax`.
#[cube(launch)]
pub fn summary(
    rows: &Complete,
    target: &mut [f32],
    strides: &Strides,
    count: usize,
    #[comptime] softmax: bool,
) {
    if ABSOLUTE_POS < count {
        let row = finalize(rows, ABSOLUTE_POS);
        let at = strides.start(rows.first + ABSOLUTE_POS);
        if comptime!(softmax) {
            target[at] = row.max;
            target[at + 1] = row.factor;
            target[at + 2] = row.sink;
        } else {
            target[at] = row.lse;
        }
    }
}

/// Each row's [`STATISTICS`]. The values are so many `vectors` wide.
#[cube(launch)]
pub fn statistics<E: Float, N: Size>(
    softmax: &[f32],
    out: &[Vector<f32, N>],
    grad_out: &[Vector<E, N>],
    grad_lse: &[f32],
    statistics: &mut [f32],
    of_out: &Strides,
    of_grad_out: &Strides,
    of_grad_lse: &Strides,
    count: usize,
    vectors: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        // This sum has the order that the backward kernel uses for a value times the gradient. So
        // where one key has all the weight, the two cancel exactly.
        let mut product = 0.0f32;
        let row = of_out.start(ABSOLUTE_POS);
        let grad_row = of_grad_out.start(ABSOLUTE_POS);
        for at in 0..vectors {
            product +=
                (out[row + at] * Vector::<f32, N>::cast_from(grad_out[grad_row + at])).vector_sum();
        }
        let at = STATISTICS * ABSOLUTE_POS;
        statistics[at] = softmax[SOFTMAX * ABSOLUTE_POS];
        statistics[at + 1] = softmax[SOFTMAX * ABSOLUTE_POS + 1];
        statistics[at + 2] = product - grad_lse[of_grad_lse.start(ABSOLUTE_POS)];
        statistics[at + 3] = product;
    }
}
