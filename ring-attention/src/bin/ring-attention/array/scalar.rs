//! The types of elements, and their values as f64.

use std::fmt;

use clap::ValueEnum;
use half::{bf16, f16};
use ring_attention_engine::ElementType;

/// The type of an element. The command line can name only those that attention takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Scalar {
    F32,
    F16,
    #[value(name = "bf16")]
    BF16,
    #[value(skip)]
    F64,
    #[value(skip)]
    Bool,
    /// An integer of so many bytes that stands for a bool.
    #[value(skip)]
    Flag(usize),
}

impl Scalar {
    /// The engine's name for it. Of the flags, the engine takes only those of four bytes.
    pub(crate) fn element(self) -> ElementType {
        match self {
            Self::F32 => ElementType::F32,
            Self::F16 => ElementType::F16,
            Self::BF16 => ElementType::BF16,
            Self::F64 => ElementType::F64,
            Self::Flag(4) => ElementType::BoolU32,
            Self::Bool | Self::Flag(_) => ElementType::Bool,
        }
    }

    pub(crate) fn size(self) -> usize {
        if let Self::Flag(size) = self { size } else { self.element().size() }
    }

    /// What stands in for it on a device that lacks it.
    pub(crate) fn widened(self) -> Self {
        if self == Self::Bool { Self::Flag(4) } else { Self::F32 }
    }

    /// The dtype in which the engine is given data of this one.
    pub(crate) fn computed(self) -> Self {
        match self {
            Self::F64 => Self::F32,
            Self::Flag(_) => Self::Bool,
            other => other,
        }
    }

    /// The most that rounding to this dtype changes a value of this magnitude.
    pub(crate) fn rounding(self, magnitude: f64) -> f64 {
        let (epsilon, smallest) = match self {
            Self::F16 => (f16::EPSILON.to_f64(), f16::MIN_POSITIVE.to_f64()),
            Self::BF16 => (bf16::EPSILON.to_f64(), bf16::MIN_POSITIVE.to_f64()),
            _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        };
        epsilon / 2.0 * magnitude.max(smallest)
    }

    pub(crate) fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f64> {
        use bytemuck::pod_read_unaligned as read;
        bytes.chunks_exact(self.size()).map(move |bytes| match self {
            Self::F32 => read::<f32>(bytes).into(),
            Self::F16 => read::<f16>(bytes).into(),
            Self::BF16 => read::<bf16>(bytes).into(),
            Self::F64 => read(bytes),
            Self::Bool | Self::Flag(_) => {
                let sign = -f64::from(bytes[bytes.len() - 1] >> 7);
                bytes.iter().rfold(sign, |high, &byte| high * 256.0 + f64::from(byte))
            }
        })
    }

    pub(crate) fn encode(self, values: impl Iterator<Item = f64>, bytes: &mut [u8]) {
        fn each<const N: usize>(
            values: impl Iterator<Item = f64>,
            bytes: &mut [u8],
            encode: impl Fn(f64) -> [u8; N],
        ) {
            bytes
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(bytes, x)| *bytes = encode(x));
        }
        match self {
            Self::F32 => each(values, bytes, |x| (x as f32).to_le_bytes()),
            Self::F16 => each(values, bytes, |x| f16::from_f32(x as f32).to_le_bytes()),
            Self::BF16 => each(values, bytes, |x| bf16::from_f32(x as f32).to_le_bytes()),
            Self::F64 => each(values, bytes, f64::to_le_bytes),
            Self::Bool | Self::Flag(_) => {
                for (bytes, x) in bytes.chunks_exact_mut(self.size()).zip(values) {
                    bytes.fill(0);
                    bytes[0] = u8::from(x != 0.0);
                }
            }
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.element().fmt(f)
    }
}
