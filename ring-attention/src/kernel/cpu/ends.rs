//! What the backward pass does for each tile before its first block, and after its last.

use std::{array, ops::Range};

use burn::tensor::Bytes;

use super::{
    Call,
    cell::{STATISTICS, state_len},
    floats::Floats,
    isa::{Vectorised, width},
    math,
    outlet::Outlet,
    simd::Simd,
    workers::carve,
};
use crate::{
    Result,
    kernel::{Precision, RowTerms, Softmax, Upstream},
};

/// The arrays of an [`Upstream`].
#[derive(Clone, Copy)]
pub(super) struct Given<'a> {
    softmax: Floats<'a>,
    out: Floats<'a>,
    pub(super) grad_out: Floats<'a>,
    grad_lse: Floats<'a>,
}

impl<'a> Given<'a> {
    pub(super) fn new(upstream: &'a Upstream<Bytes>, precision: Precision) -> Result<Self> {
        Ok(Self {
            softmax: Floats::new(&upstream.saved.softmax, Precision::F32)?,
            out: Floats::new(&upstream.saved.out, Precision::F32)?,
            grad_out: Floats::new(&upstream.grad_out, precision)?,
            grad_lse: Floats::new(&upstream.grad_lse, Precision::F32)?,
        })
    }

    #[inline(always)]
    fn softmax(&self, row: usize) -> Softmax {
        Softmax::from_row(array::from_fn(|at| self.softmax.get(row * Softmax::COLUMNS + at)))
    }

    /// For a row of so many `columns`.
    pub(super) fn terms(&self, row: usize, columns: usize) -> RowTerms {
        let term = |at| f64::from(self.out.get(at)) * f64::from(self.grad_out.get(at));
        let product = (row * columns..(row + 1) * columns).map(term).sum();
        RowTerms { softmax: self.softmax(row), product, grad_lse: self.grad_lse.get(row) }
    }
}

/// Makes a tile's state: its [`STATISTICS`], and a gradient of zero.
pub(super) struct Opening<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) given: &'a Given<'a>,
    pub(super) unit: usize,
    pub(super) tile: usize,
    pub(super) state: &'a mut [f32],
}

impl Opening<'_> {
    pub(super) fn scratch_lens(call: &Call) -> [usize; 3] {
        [call.tiling.width * call.dims.value_dim; 3]
    }
}

impl Vectorised for (Opening<'_>, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (Opening { call, given, unit, tile, state }, scratch) = self;
        let [rows, out, grad_out] = carve(scratch, Opening::scratch_lens(call));
        state.fill(0.0);
        let [maxima, deltas, factors] = carve(state, [width::<S>(); STATISTICS]);
        // Under a maximum of +inf, every weight of a row that has none is 0.
        maxima.fill(f32::INFINITY);
        for (lane, row) in call.tiling.array_rows(unit, tile).enumerate() {
            let Softmax { max, factor, .. } = given.softmax(row);
            if factor != 0.0 {
                (maxima[lane], factors[lane]) = (max, factor);
                deltas[lane] = -given.grad_lse.get(row) * factor;
            }
        }
        let factor = |lane: usize| Some(factors[lane]).filter(|&factor| factor != 0.0);
        let (tiling, place) = (&call.tiling, (unit, tile));
        tiling.load(simd, given.out, place, |lane| factor(lane).and(Some(1.0)), [rows, out]);
        tiling.load(simd, given.grad_out, place, factor, [rows, grad_out]);
        // It is rounded just as dP is. So where one key has all the weight, the two cancel exactly.
        math::Blend::add(simd).apply(simd, math::dot(simd, out, grad_out), deltas);
    }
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
