//! The instruction sets, chosen at run time.

use fearless_simd::{Fallback, Level};

use super::{
    simd::{self, Simd},
    subnormals::flushed,
};

/// Vectors of queries in a tile.
pub(super) const VECTORS: usize = 2;
/// Vectors in two rows of a tile.
pub(super) const PAIR: usize = 2 * VECTORS;
/// Lanes in the widest tile.
pub(super) const MAX_WIDTH: usize = VECTORS * simd::MAX_LEN;

/// An instruction set, with the proof that this machine has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Scalar,
}

/// Work that is generic over the instruction set. `ROWS` is chosen so that `ROWS × VECTORS`
/// accumulators fit in that set's registers.
///
/// `run` and all that it calls must be `#[inline(always)]`, or they would not be compiled with that
/// instruction set enabled.
pub(super) trait Vectorised {
    type Output;
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Self::Output;
}

impl Isa {
    /// The instruction sets that this machine has, the fastest first.
    pub(crate) fn available() -> Vec<Self> {
        let _level = Level::new();
        let all = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            _level.as_avx2().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            _level.as_neon().map(Self::Neon),
            Some(Self::Scalar),
        ];
        all.into_iter().flatten().collect()
    }

    pub(crate) fn best() -> Self {
        Self::available()[0]
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Scalar => "scalar",
        }
    }

    /// Runs `work` with this instruction set, and with subnormal numbers flushed to zero.
    pub(super) fn run<W: Vectorised>(self, work: W) -> W::Output {
        fn on<S: Simd, const ROWS: usize, W: Vectorised>(simd: S, work: W) -> W::Output {
            simd.vectorize(
                #[inline(always)]
                || work.run::<S, ROWS>(simd),
            )
        }
        flushed(|| match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => on::<_, 8, _>(simd, work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => on::<_, 6, _>(simd, work),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) => on::<_, 8, _>(simd, work),
            Self::Scalar => on::<_, 4, _>(Fallback::new(), work),
        })
    }

    /// Lanes in a tile.
    pub(super) fn width(self) -> usize {
        struct Width;
        impl Vectorised for Width {
            type Output = usize;
            fn run<S: Simd, const ROWS: usize>(self, _: S) -> usize {
                width::<S>()
            }
        }
        self.run(Width)
    }
}

/// Lanes in a tile.
#[inline(always)]
pub(super) const fn width<S: Simd>() -> usize {
    VECTORS * S::LEN
}
