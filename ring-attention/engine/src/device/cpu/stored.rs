//! Loading vectors of f32 straight from any dtype that keys and values are stored in.

use super::simd::{Simd, Vector};
use crate::spec::{Quantization, from_e4m3};
use half::{bf16, f16};

/// An element of a key or a value, which widens to f32 on its way into a register.
pub(super) trait Stored: bytemuck::Pod + Sync {
    /// Whether [`load_two`](Self::load_two) gives the even elements and then the odd ones, and not
    /// the first half and then the second.
    const ALTERNATES: bool = false;
    /// Whether a row has a [`scale`](Self::scale). Its elements are then all finite.
    const IS_SCALED: bool = false;

    fn wide(self) -> f32;

    /// What the widened elements of a `row` of so many `columns` must be multiplied by.
    #[inline(always)]
    fn scale(_row: &[Self], _columns: usize) -> f32 {
        1.0
    }

    /// Loads and widens as many elements as two vectors have lanes.
    #[inline(always)]
    fn load_two<S: Simd>(simd: S, elements: &[Self]) -> [S::Vector; 2] {
        [Self::load(simd, &elements[..S::LEN]), Self::load(simd, &elements[S::LEN..][..S::LEN])]
    }

    /// Loads and widens as many elements as a vector has lanes.
    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::Vector {
        widen_each(simd, elements)
    }
}

#[inline(always)]
fn widen_each<S: Simd, T: Stored>(simd: S, elements: &[T]) -> S::Vector {
    S::Vector::from_fn(
        simd,
        #[inline(always)]
        |lane| elements[lane].wide(),
    )
}

impl Stored for f32 {
    #[inline(always)]
    fn wide(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::Vector {
        S::Vector::from_slice(simd, elements)
    }
}

impl Stored for bf16 {
    const ALTERNATES: bool = cfg!(target_endian = "little");

    #[inline(always)]
    fn wide(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Neighbours are the halves of a lane, so each widens with one instruction and no shuffle.
    #[cfg(target_endian = "little")]
    #[inline(always)]
    fn load_two<S: Simd>(simd: S, elements: &[Self]) -> [S::Vector; 2] {
        let mut pairs = [0u32; super::simd::MAX_LEN];
        bytemuck::cast_slice_mut(&mut pairs[..S::LEN]).copy_from_slice(&elements[..2 * S::LEN]);
        let even = S::Vector::from_fn(
            simd,
            #[inline(always)]
            |lane| f32::from_bits(pairs[lane] << 16),
        );
        let odd = S::Vector::from_fn(
            simd,
            #[inline(always)]
            |lane| f32::from_bits(pairs[lane] & 0xffff_0000),
        );
        [even, odd]
    }
}

impl Stored for f16 {
    /// The conversion uses no branch and no subnormal intermediate, so that it vectorises.
    #[inline(always)]
    fn wide(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let (sign, size) = ((bits & 0x8000) << 16, bits & 0x7fff);
        let rebias = if size >= 0x7c00 { 255 - 31 } else { 127 - 15 };
        let tiny = (size as i32 as f32 / (1 << 24) as f32).to_bits();
        f32::from_bits(sign | if size < 0x400 { tiny } else { (size << 13) + (rebias << 23) })
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::Vector {
        S::Vector::from_f16(simd, &elements[..S::LEN]).unwrap_or_else(
            #[inline(always)]
            || widen_each(simd, elements),
        )
    }
}

impl Stored for i8 {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn wide(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn scale(row: &[Self], columns: usize) -> f32 {
        Quantization::scale(bytemuck::cast_slice(row), columns)
    }
}

/// An element in FP8. It widens to its value over [`E4M3_AS_F16`], which its row's scale makes up for.
pub(super) type E4m3 = u8;

/// The bits of an E4M3 number, moved to those of an f16, make one that is this much smaller.
const E4M3_AS_F16: f32 = 256.0;

impl Stored for E4m3 {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn wide(self) -> f32 {
        from_e4m3(self) / E4M3_AS_F16
    }

    #[inline(always)]
    fn scale(row: &[Self], columns: usize) -> f32 {
        Quantization::scale(row, columns) * E4M3_AS_F16
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn load_two<S: Simd>(simd: S, elements: &[Self]) -> [S::Vector; 2] {
        f16::load_two(simd, &as_f16(&elements[..2 * S::LEN]))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::Vector {
        f16::load(simd, &as_f16(&elements[..S::LEN]))
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn as_f16(codes: &[E4m3]) -> [f16; 2 * super::simd::MAX_LEN] {
    let mut all = [f16::ZERO; 2 * super::simd::MAX_LEN];
    for (wide, &code) in all.iter_mut().zip(codes) {
        *wide = f16::from_bits((i16::from(code as i8) << 7) as u16 & 0xbf80);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::{
        super::isa::{Isa, Vectorised},
        *,
    };

    struct Widen<'a, T>(&'a [T]);

    impl<T: Stored> Vectorised for Widen<'_, T> {
        type Output = Vec<f32>;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Vec<f32> {
            let mut all = vec![0.0; self.0.len()];
            for (narrow, wide) in self.0.chunks_exact(S::LEN).zip(all.chunks_exact_mut(S::LEN)) {
                T::load(simd, narrow).store_slice(wide);
            }
            all
        }
    }

    #[test]
    fn every_16_bit_value_widens_exactly() {
        fn check<T: Stored + Into<f32>>(from_bits: fn(u16) -> T) {
            let all: Vec<_> = (0..=u16::MAX).map(from_bits).collect();
            for isa in Isa::available() {
                for (&narrow, wide) in all.iter().zip(isa.run(Widen(&all))) {
                    let exact: f32 = narrow.into();
                    let same =
                        |x: f32| x.to_bits() == exact.to_bits() || x.is_nan() && exact.is_nan();
                    assert!(same(wide) && same(narrow.wide()), "{isa:?}: {exact} became {wide}");
                }
            }
        }
        check(f16::from_bits);
        check(bf16::from_bits);
    }

    #[test]
    fn every_fp8_value_widens_exactly() {
        let all: Vec<E4m3> = (0..=u8::MAX).collect();
        for isa in Isa::available() {
            let wide = isa.run(Widen(&all)).into_iter().map(|wide| wide * E4M3_AS_F16);
            assert!(wide.eq(all.iter().copied().map(from_e4m3)), "{isa:?}");
        }
    }
}
