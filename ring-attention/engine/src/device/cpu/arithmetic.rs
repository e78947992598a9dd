//! Which instructions multiply in a call.

use super::{
    isa::{Isa, Vectorised},
    products::{Products, Rounded, Widened},
    simd::{self, Simd},
    subnormals::flushed,
    unit,
};

/// A matrix unit, with the proof that this machine has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(simd::Avx512<true>, unit::Amx),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(simd::Avx512<true>),
    /// The same two kernels, on instructions that are written out in plain Rust.
    #[cfg(test)]
    AmxTwin,
    #[cfg(test)]
    Avx512Bf16Twin,
}

impl Unit {
    /// The one that is faster than widening to f32, if this machine has one.
    pub(crate) fn best() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = simd::Avx512::detect() {
            #[cfg(target_os = "linux")]
            if let Some(amx) = unit::Amx::detect(simd) {
                return Some(Self::Amx(simd, amx));
            }
            // Intel's cores take longer over a pair of bf16 terms than over two of f32.
            return simd.is_amd().then_some(Self::Avx512Bf16(simd));
        }
        None
    }

    /// All that can run here, however slowly.
    #[cfg(test)]
    pub(crate) fn available() -> Vec<Self> {
        let all = [
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::best().filter(|unit| matches!(unit, Self::Amx(..))),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Self::Avx512Bf16),
            Some(Self::AmxTwin),
            Some(Self::Avx512Bf16Twin),
        ];
        all.into_iter().flatten().collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Arithmetic {
    /// Every operand is widened to f32.
    Widened(Isa),
    /// The inputs are bf16, and weights are rounded to that.
    Rounded(Unit),
}

/// Work that is generic over the [`Arithmetic`]. Like [`Vectorised`], it must be inlined throughout.
pub(super) trait Multiplying {
    type Output;
    fn run<S: Simd, P: Products<S>>(self, simd: S, products: P) -> Self::Output;
}

impl Arithmetic {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Widened(isa) => isa.name(),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Rounded(Unit::Amx(..)) => "amx",
            #[cfg(target_arch = "x86_64")]
            Self::Rounded(Unit::Avx512Bf16(_)) => "avx512-bf16",
            #[cfg(test)]
            Self::Rounded(Unit::AmxTwin | Unit::Avx512Bf16Twin) => "twin",
        }
    }

    /// What the cost model assumes of its speed, beside that in f32.
    pub(super) fn speedup(self) -> f64 {
        match self {
            Self::Widened(_) => 1.0,
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Rounded(Unit::Amx(..)) => 5.0,
            Self::Rounded(_) => 1.75,
        }
    }

    /// Lanes in a tile.
    pub(super) fn width(self) -> usize {
        match self {
            Self::Widened(isa) => isa.width(),
            Self::Rounded(_) => unit::WIDTH,
        }
    }

    /// Runs `work` with these instructions, and with subnormal numbers flushed to zero.
    pub(super) fn run<W: Multiplying>(self, work: W) -> W::Output {
        struct Widening<W>(W);
        impl<W: Multiplying> Vectorised for Widening<W> {
            type Output = W::Output;

            #[inline(always)]
            fn run<S: Simd, const ROWS: usize>(self, simd: S) -> W::Output {
                self.0.run(simd, Widened::<ROWS>)
            }
        }

        fn on<S: Simd, W: Multiplying>(simd: S, products: impl Products<S>, work: W) -> W::Output {
            flushed(|| {
                simd.vectorize(
                    #[inline(always)]
                    || work.run(simd, products),
                )
            })
        }

        match self {
            Self::Widened(isa) => isa.run(Widening(work)),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Rounded(Unit::Amx(simd, amx)) => on(simd, Rounded(unit::Tiles(amx)), work),
            #[cfg(target_arch = "x86_64")]
            Self::Rounded(Unit::Avx512Bf16(simd)) => on(simd, Rounded(unit::Dot), work),
            #[cfg(test)]
            Self::Rounded(Unit::AmxTwin) => on(simd::Plain, Rounded(unit::Tiles(unit::Twin)), work),
            #[cfg(test)]
            Self::Rounded(Unit::Avx512Bf16Twin) => on(simd::Plain, Rounded(unit::Dot), work),
        }
    }
}
