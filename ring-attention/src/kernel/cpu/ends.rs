//! What the backward pass does for each tile before its first block, and after its last.

use std::ops::Range;

use super::{
    Call,
    cell::{STATISTICS, state_len},
    floats::Floats,
    isa::{Vectorised, width},
    outlet::Outlet,
    simd::Simd,
    workers::carve,
};

/// Makes a tile's state: its log-sum-exp, δ, and a gradient of zero.
pub(super) struct Opening<'a> {
    pub(super) call: &'a Call<'a>,
    /// out, lse, and their gradients.
    pub(super) upstream: [Floats<'a>; 4],
    pub(super) unit: usize,
    pub(super) tile: usize,
    pub(super) state: &'a mut [f32],
}

impl Vectorised for (Opening<'_>, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (Opening { call, upstream, unit, tile, state }, scratch) = self;
        let ([out, lse, grad_out, grad_lse], columns) = (upstream, call.dims.value_dim);
        let [wide_out, wide_grad] = carve(scratch, [columns; 2]);
        state.fill(0.0);
        // With a log-sum-exp of +inf, every weight of a row that sees nothing is 0.
        state[..width::<S>()].fill(f32::INFINITY);
        for (lane, row) in call.tiling.array_rows(unit, tile).enumerate() {
            if lse.get(row) == f32::NEG_INFINITY {
                continue;
            }
            let span = row * columns..(row + 1) * columns;
            let out = out.widen(simd, span.clone(), wide_out);
            let product = dot(out, grad_out.widen(simd, span, wide_grad));
            state[lane] = lse.get(row);
            state[width::<S>() + lane] = (product - f64::from(grad_lse.get(row))) as f32;
        }
    }
}

/// In several sums at once, which vectorise.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let term = |(&a, &b): (&f32, &f32)| f64::from(a) * f64::from(b);
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, pair)| *sum += term(pair));
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(term)).sum()
}

/// Writes the gradient of the queries of some tiles.
pub(super) struct Closing<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) outlet: Outlet<'a>,
    pub(super) tiles: Range<usize>,
    pub(super) state: &'a mut [f32],
}

impl Vectorised for (Closing<'_>, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (Closing { call, mut outlet, tiles, state }, scratch) = self;
        for (tile, state) in tiles.zip(state.chunks_exact_mut(state_len(call))) {
            let sums = &mut state[STATISTICS * width::<S>()..];
            sums.iter_mut().for_each(|sum| *sum *= call.options.scale);
            outlet.write(simd, (&call.tiling, tile), sums, scratch);
        }
    }
}
