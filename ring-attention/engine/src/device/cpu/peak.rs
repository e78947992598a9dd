//! The most that one core can do, measured with the instructions that the kernel uses.

use std::{
    hint::black_box,
    iter,
    time::{Duration, Instant},
};

use super::{
    isa::{Isa, MAX_WIDTH, VECTORS, Vectorised},
    simd::{MAX_LEN, Simd, Vector},
};
use crate::error::{Result, collected, require};

/// How long one measurement lasts.
const DURATION: Duration = Duration::from_millis(200);

/// Floating-point operations per second, with nothing but fused multiply-adds on registers.
pub fn fma_peak() -> f64 {
    // Enough chains to hide the latency, in the 16 registers of AVX2 or the 32 of NEON.
    const CHAINS: usize = if cfg!(target_arch = "x86_64") { 12 } else { 24 };
    rate(DURATION, FmaChains::<CHAINS>)
}

/// The same for the inner loop of a matrix product, which also loads its factors from the nearest
/// cache. It falls below [`fma_peak`] when another hardware thread shares the core.
pub fn product_peak() -> f64 {
    let lanes = Lanes([0.7; MAX_WIDTH * PRODUCT_STEPS]);
    rate(DURATION, Product { factors: &[[0.3; PRODUCT_ROWS]; PRODUCT_STEPS], lanes: &lanes })
}

/// Bytes per second that are read from a buffer of so many `bytes`, in the best of 1, 2 and 4 streams.
pub fn read_bandwidth(bytes: usize) -> Result<f64> {
    require!(bytes >= 4096, "{bytes} bytes are too few to time: give 4096 or more");
    // Untouched pages would all be one page of zeros, which stays in the cache.
    let count = bytes / size_of::<Line>();
    let lines = collected(count, iter::repeat_n([1.0; MAX_LEN], count))?;
    let each = DURATION / 2;
    let rates = [
        rate(each, Read::<1>(&lines)),
        rate(each, Read::<2>(&lines)),
        rate(each, Read::<4>(&lines)),
    ];
    Ok(rates.into_iter().fold(0.0, f64::max))
}

/// Repeats `work`, which returns how much it did, and gives the mean amount per second.
fn rate(duration: Duration, work: impl Vectorised<Output = usize> + Copy) -> f64 {
    let (isa, start, mut done) = (Isa::best(), Instant::now(), 0.0);
    while done == 0.0 || start.elapsed() < duration {
        done += isa.run(work) as f64;
    }
    done / start.elapsed().as_secs_f64()
}

/// `N` chains of multiply-adds, none of which waits for another.
#[derive(Clone, Copy)]
struct FmaChains<const N: usize>;

impl<const N: usize> Vectorised for FmaChains<N> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> usize {
        const STEPS: usize = 100_000;
        let factor = S::Vector::splat(simd, black_box(0.999));
        let term = S::Vector::splat(simd, black_box(0.3));
        // Each start is hidden from the compiler, which would otherwise merge the chains into one.
        let mut sums = [term; N];
        for sum in &mut sums {
            *sum = S::Vector::splat(simd, black_box(0.5));
        }
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = sum.mul_add(factor, term);
            }
        }
        black_box(sums);
        2 * STEPS * N * S::LEN
    }
}

const PRODUCT_STEPS: usize = 96;
const PRODUCT_ROWS: usize = 6;

/// It is aligned, because a load across two cache lines would count double.
#[repr(align(64))]
struct Lanes([f32; MAX_WIDTH * PRODUCT_STEPS]);

/// At each step, every row's factor is broadcast and multiplied by two vectors of lanes.
#[derive(Clone, Copy)]
struct Product<'a> {
    factors: &'a [[f32; PRODUCT_ROWS]; PRODUCT_STEPS],
    lanes: &'a Lanes,
}

impl Vectorised for Product<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> usize {
        const TURNS: usize = 1000;
        const UNROLLED: usize = 4;
        let len = S::LEN;
        let mut sums = [[S::Vector::splat(simd, 0.0); VECTORS]; PRODUCT_ROWS];
        for _ in 0..TURNS {
            let factors = black_box(self.factors).as_chunks::<UNROLLED>().0.iter();
            let lanes = black_box(&self.lanes.0).chunks_exact(UNROLLED * VECTORS * len);
            for (factors, lanes) in factors.zip(lanes) {
                for (step, factors) in factors.iter().enumerate() {
                    let left = S::Vector::from_slice(simd, &lanes[2 * step * len..][..len]);
                    let right = S::Vector::from_slice(simd, &lanes[(2 * step + 1) * len..][..len]);
                    for (sums, &factor) in sums.iter_mut().zip(factors) {
                        let factor = S::Vector::splat(simd, factor);
                        *sums = [left.mul_add(factor, sums[0]), right.mul_add(factor, sums[1])];
                    }
                }
            }
        }
        black_box(sums);
        2 * TURNS * PRODUCT_STEPS * PRODUCT_ROWS * VECTORS * len
    }
}

/// As large as a cache line, and as the widest vector.
type Line = [f32; MAX_LEN];

/// Sums memory, from `STREAMS` places at a time.
#[derive(Clone, Copy)]
struct Read<'a, const STREAMS: usize>(&'a [Line]);

impl<const STREAMS: usize> Vectorised for Read<'_, STREAMS> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> usize {
        let lines = black_box(self.0);
        // Streams that are a power of two apart would share the sets of the caches.
        let each = (lines.len() / STREAMS - 1) | 1;
        let streams: [_; STREAMS] = std::array::from_fn(|stream| &lines[stream * each..][..each]);
        let mut sums = [S::Vector::splat(simd, 0.0); STREAMS];
        for line in 0..each {
            for (sum, stream) in sums.iter_mut().zip(streams) {
                for part in stream[line].chunks_exact(S::LEN) {
                    *sum = *sum + S::Vector::from_slice(simd, part);
                }
            }
        }
        black_box(sums);
        STREAMS * each * size_of::<Line>()
    }
}
