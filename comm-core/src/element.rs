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
    pub trait Arithmetic {
        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
    }
}

macro_rules! elements {
    ($add:path, $mul:path; $($rust:ty => $name:ident),*) => {$(
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$name;
        }

        impl sealed::Arithmetic for $rust {
            fn plus(self, other: Self) -> Self {
                $add(self, other)
            }

            fn times(self, other: Self) -> Self {
                $mul(self, other)
            }
        }
    )*};
}

elements!(Self::wrapping_add, Self::wrapping_mul;
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(std::ops::Add::add, std::ops::Mul::mul; f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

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
