//! What the backward pass does for each tile before the first K/V block, and after the last.

use std::array;

use super::{
    arithmetic::Multiplying,
    epilogue::Epilogue,
    floats::FloatView,
    isa::width,
    math,
    params::CpuParams,
    products::Products,
    qk_block::{STATISTICS, state_len},
    simd::Simd,
    tile::TileBuffers,
    workers::{WithScratch, carve},
};
use crate::{
    device::{RowTerms, Upstream, View},
    error::Result,
    spec::Softmax,
};

pub(super) type UpstreamFloats<'a> = Upstream<FloatView<'a>>;

impl<'a> UpstreamFloats<'a> {
    pub(super) fn new(views: Upstream<View<'a>>) -> Result<Self> {
        Ok(Self {
            softmax: FloatView::new(views.softmax)?,
            out: FloatView::new(views.out)?,
            grad_out: FloatView::new(views.grad_out)?,
            grad_lse: FloatView::new(views.grad_lse)?,
        })
    }

    #[inline(always)]
    fn softmax(&self, query: [usize; 3]) -> Softmax {
        Softmax::from_row(array::from_fn(|column| self.softmax.get(query, column)))
    }

    /// What the gradients of the sinks and of a flat bias need to know of the query at
    /// `[entry, head, row]`.
    pub(super) fn terms(&self, query: [usize; 3]) -> RowTerms {
        let term =
            |at| f64::from(self.out.get(query, at)) * f64::from(self.grad_out.get(query, at));
        let product = (0..self.out.geometry.shape[3]).map(term).sum();
        RowTerms { softmax: self.softmax(query), product, grad_lse: self.grad_lse.get(query, 0) }
    }
}

/// Prepares a tile's state for the backward pass: its [`STATISTICS`], and a dQ of zero.
pub(super) struct RowPrologue<'a> {
    pub(super) params: &'a CpuParams<'a>,
    pub(super) upstream: &'a UpstreamFloats<'a>,
    pub(super) kv_head: usize,
    pub(super) tile: usize,
    pub(super) state: &'a mut [f32],
}

impl Multiplying for WithScratch<'_, RowPrologue<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, P: Products<S>>(self, simd: S, products: P) -> Result<()> {
        let WithScratch { task: RowPrologue { params, upstream, kv_head, tile, state }, scratch } =
            self;
        let [rows, out, grad_out] = scratch.parts([P::tile_len(params.dims.value_dim); 3])?;
        state.fill(0.0);
        let [maxima, deltas, factors] = carve(state, [width::<S>(); STATISTICS]);
        // A query that gives no key any weight keeps this maximum, which makes every weight that is
        // recomputed for it 0.
        maxima.fill(f32::INFINITY);
        for (lane, row) in params.tiling.queries(kv_head, tile).enumerate() {
            let Softmax { max, factor, .. } = upstream.softmax(row);
            if factor != 0.0 {
                (maxima[lane], factors[lane]) = (max, factor);
                deltas[lane] = -upstream.grad_lse.get(row, 0) * factor;
            }
        }
        let factor = |lane: usize| Some(factors[lane]).filter(|&factor| factor != 0.0);
        let source = params.tiling.rows_of(upstream.grad_out, kv_head, tile, factor);
        products.load(simd, &source, TileBuffers { rows, lanes: grad_out });
        let source =
            params.tiling.rows_of(upstream.out, kv_head, tile, |lane| factor(lane).and(Some(1.0)));
        let _entered = products.enter();
        // The product dO·O in δ is rounded just as dP is. So where one key has all the weight, dP -
        // δ cancels exactly.
        math::add(
            simd,
            products.dots(simd, &source, grad_out, TileBuffers { rows, lanes: out }),
            deltas,
        );
        Ok(())
    }
}

/// Scales the finished dQ of some tiles, and writes it to the caller's array.
pub(super) struct RowEpilogue<'a> {
    pub(super) params: &'a CpuParams<'a>,
    pub(super) epilogue: Epilogue<'a>,
    pub(super) state: &'a mut [f32],
}

impl Multiplying for WithScratch<'_, RowEpilogue<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, P: Products<S>>(self, simd: S, _: P) -> Result<()> {
        let WithScratch { task: RowEpilogue { params, mut epilogue, state }, scratch } = self;
        let scratch = scratch.get(state_len(params))?;
        for state in state.chunks_exact_mut(state_len(params)) {
            let sums = &mut state[STATISTICS * width::<S>()..];
            sums.iter_mut().for_each(|sum| *sum *= params.options.scale);
            epilogue.write(simd, sums, scratch);
        }
        Ok(())
    }
}
