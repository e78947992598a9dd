use std::fmt;

use half::{bf16, f16};

/// The type of a message's elements. The discriminant is its code on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
#[allow(missing_docs)]
pub enum ElementType {
    U8 = 0,
    U16 = 1,
    U32 = 2,
    U64 = 3,
    I8 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    F16 = 8,
    BF16 = 9,
    F32 = 10,
    F64 = 11,
    /// Burn's relaxed-precision float, stored as `f32`.
    Flex32 = 12,
    Bool = 13,
    /// A boolean that Burn stores as `u8`.
    BoolU8 = 14,
    /// A boolean that Burn stores as `u32`.
    BoolU32 = 15,
}

impl ElementType {
    /// Every type, in the order of the codes.
    pub(crate) const ALL: [Self; 16] = {
        use ElementType::*;
        [U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, Flex32, Bool, BoolU8, BoolU32]
    };

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool | Self::BoolU8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 | Self::Flex32 | Self::BoolU32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A number that can travel: `u8` to `u64`, `i8` to `i64`, `f16`, `bf16`, `f32` and `f64`.
pub trait Element: sealed::Arithmetic + bytemuck::Pod + PartialOrd + Send + Sync {
    /// How it is described to peers.
    const TYPE: ElementType;
}

mod sealed {
    /// What reductions need. Integers wrap.
    pub trait Arithmetic: Sized {
        /// For a mean, each value is split into `LIMBS` numbers of this type, which can be summed
        /// without wrapping.
        type Wide: super::Element;
        const LIMBS: usize;

        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
        fn widen(self) -> [Self::Wide; 2];
        fn mean(sums: &[Self::Wide], count: usize) -> Self;
    }
}

macro_rules! integers {
    ($($rust:ty => $name:ident),*) => {$(
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$name;
        }

        impl sealed::Arithmetic for $rust {
            type Wide = i64;
            const LIMBS: usize = size_of::<Self>().div_ceil(4);

            #[inline]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            fn widen(self) -> [i64; 2] {
                let value = i128::from(self);
                let high = if Self::LIMBS == 1 { 0 } else { value >> 32 };
                [(value - (high << 32)) as i64, high as i64]
            }

            fn mean(sums: &[i64], count: usize) -> Self {
                let sum = sums.iter().rev().fold(0, |sum, &limb| (sum << 32) + i128::from(limb));
                (sum / count as i128) as Self
            }
        }
    )*};
}

macro_rules! floats {
    ($($rust:ty => $name:ident, $wide:ty, $narrow:expr);*) => {$(
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$name;
        }

        impl sealed::Arithmetic for $rust {
            type Wide = $wide;
            const LIMBS: usize = 1;

            #[inline]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                self * other
            }

            #[inline]
            fn widen(self) -> [$wide; 2] {
                [self.into(), 0.0]
            }

            #[inline]
            fn mean(sums: &[$wide], count: usize) -> Self {
                $narrow(sums[0] / count as $wide)
            }
        }
    )*};
}

integers!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
floats!(f16 => F16, f32, f16::from_f32; bf16 => BF16, f32, bf16::from_f32;
    f32 => F32, f32, f32::from; f64 => F64, f64, f64::from);

/// Evaluates `$body` with `$T` as the Rust type that stores elements of type `$element`.
macro_rules! with_storage {
    ($element:expr, $T:ident => $body:expr) => {
        $crate::element::with_storage!(@arms $element, $T, $body;
            U8 | Bool | BoolU8 => u8, U16 => u16, U32 | BoolU32 => u32, U64 => u64,
            I8 => i8, I16 => i16, I32 => i32, I64 => i64,
            F16 => half::f16, BF16 => half::bf16, F32 | Flex32 => f32, F64 => f64)
    };
    (@arms $element:expr, $T:ident, $body:expr; $($($name:ident)|+ => $rust:ty),*) => {
        match $element {
            $($($crate::ElementType::$name)|+ => {
                type $T = $rust;
                $body
            })*
        }
    };
}
pub(crate) use with_storage;
