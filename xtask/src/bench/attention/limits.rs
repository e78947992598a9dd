//! What one core can do at most.

use std::{hint::black_box, time::Instant};

use simd::{Simd, Vector};

/// The kernel's own vectors, so that the limits are those of the same instructions.
/// The folder is a link, because `cargo package` takes no file from outside a crate.
#[allow(dead_code)]
#[path = "simd/mod.rs"]
mod simd;

/// Evaluates `$work` with the widest vectors that the machine has.
macro_rules! widest {
    ($simd:ident => $work:expr) => {
        'widest: {
            #[cfg(target_arch = "x86_64")]
            if let Some($simd) = simd::Avx512::detect() {
                break 'widest $simd.vectorize(#[inline(always)] || $work);
            }
            fearless_simd::dispatch!(fearless_simd::Level::new(), $simd => $work)
        }
    };
}

/// Seconds per measurement.
const SECONDS: f64 = 0.2;

/// The mean rate of `work`, which says how much it did.
fn rate(seconds: f64, mut work: impl FnMut() -> usize) -> f64 {
    let (start, mut done) = (Instant::now(), 0);
    while start.elapsed().as_secs_f64() < seconds {
        done += work();
    }
    done as f64 / start.elapsed().as_secs_f64()
}

/// Floating-point operations per second, with nothing but fused multiply-adds on registers.
pub(super) fn fma_peak() -> f64 {
    #[inline(always)]
    fn chains<S: Simd, const N: usize>(simd: S) -> usize {
        const STEPS: usize = 100_000;
        let vector = |value: f32| S::Vector::splat(simd, black_box(value));
        let (mut sums, factor, term) = ([vector(0.0); N], vector(0.999), vector(0.3));
        for sum in &mut sums {
            *sum = vector(0.5);
        }
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = sum.mul_add(factor, term);
            }
        }
        black_box(sums);
        2 * STEPS * N * S::LEN
    }
    // Enough chains to hide the latency, in the 16 registers of AVX2 or the 32 of the others.
    rate(SECONDS, || {
        widest!(simd => match cfg!(target_arch = "x86_64") {
            true => chains::<_, 12>(simd),
            false => chains::<_, 24>(simd),
        })
    })
}

/// The same for the inner loop of a matrix product, which also loads its factors, from the nearest
/// cache. It falls below the peak when another hardware thread shares the core.
pub(super) fn product_peak() -> f64 {
    const STEPS: usize = 96;
    #[inline(always)]
    fn product<S: Simd>(simd: S, factors: &[[f32; 6]; STEPS], lanes: &[f32; 32 * STEPS]) -> usize {
        const TURNS: usize = 1000;
        let (len, mut sums) = (S::LEN, [[S::Vector::splat(simd, 0.0); 2]; 6]);
        for _ in 0..TURNS {
            let steps = black_box(factors).as_chunks::<4>().0.iter();
            for (factors, lanes) in steps.zip(black_box(lanes).chunks_exact(8 * len)) {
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
        2 * TURNS * STEPS * 12 * len
    }
    /// A load across two cache lines would count double.
    #[repr(align(64))]
    struct Lanes([f32; 32 * STEPS]);
    let (factors, lanes) = ([[0.3; 6]; STEPS], Lanes([0.7; 32 * STEPS]));
    rate(SECONDS, || widest!(simd => product(simd, &factors, &lanes.0)))
}

/// Bytes per second that are read from `memory`, in the best of several numbers of streams.
pub(super) fn read_bandwidth(memory: &[f32]) -> f64 {
    #[inline(always)]
    fn sum<S: Simd, const STREAMS: usize>(simd: S, memory: &[f32]) -> usize {
        let lines = memory.as_chunks::<16>().0;
        // Not a power of two apart, where they would share the sets of the caches.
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
        STREAMS * each * 64
    }
    let rates = [
        rate(SECONDS / 2.0, || widest!(simd => sum::<_, 1>(simd, memory))),
        rate(SECONDS / 2.0, || widest!(simd => sum::<_, 2>(simd, memory))),
        rate(SECONDS / 2.0, || widest!(simd => sum::<_, 4>(simd, memory))),
    ];
    rates.into_iter().fold(0.0, f64::max)
}
