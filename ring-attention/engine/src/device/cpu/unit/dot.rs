//! The product on AVX512-BF16, whose multiply-add takes a pair of terms in each lane.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::traits::{MatrixUnit, PairRows, WIDTH};
use crate::device::cpu::{
    isa::VECTORS,
    math::{Lanes, Product, load, splat},
    simd::{PairSimd, Vector},
};

/// The rows whose sums are in the registers together.
const ROWS: usize = 8;
/// The pairs that one iteration adds to each sum.
const UNROLL: usize = 4;

#[derive(Clone, Copy)]
pub(in crate::device::cpu) struct Dot;

impl<S: PairSimd> MatrixUnit<S> for Dot {
    const DEPTH: usize = UNROLL;

    fn enter(self) -> impl Sized {}

    #[inline(always)]
    fn multiply(
        self,
        simd: S,
        left: PairRows,
        rows: usize,
        right: &[f32],
        take: impl FnMut(usize, Lanes<S>),
    ) {
        ByRow { left, right: right.as_chunks().0, take }.make::<ROWS>(simd, rows);
    }
}

struct ByRow<'a, F> {
    left: PairRows<'a>,
    right: &'a [[f32; UNROLL * WIDTH]],
    take: F,
}

impl<S: PairSimd, F: FnMut(usize, Lanes<S>)> Product<S> for ByRow<'_, F> {
    #[inline(always)]
    fn rows<const N: usize>(&mut self, simd: S, rows: Range<usize>) {
        let (left, right) = (self.left, self.right);
        for first in rows.step_by(N) {
            let mut rows: [&[[f32; UNROLL]]; N] = [&[]; N];
            for r in 0..N {
                rows[r] = &left.skip(first + r, 0).pairs.as_chunks().0[..right.len()];
            }
            let mut sums = [splat(simd, 0.0); N];
            for (iteration, lanes) in right.iter().enumerate() {
                for u in 0..UNROLL {
                    let lanes = load(simd, &lanes[u * WIDTH..]);
                    for r in 0..N {
                        let pair = S::Vector::splat(simd, rows[r][iteration][u]);
                        for i in 0..VECTORS {
                            sums[r][i] = simd.add_products(sums[r][i], lanes[i], pair);
                        }
                    }
                }
            }
            for r in 0..N {
                (self.take)(first + r, sums[r]);
            }
        }
    }
}
