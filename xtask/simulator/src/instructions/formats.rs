//! Floats of every format as f64, and back with any rounding.

use super::decoder::Decoder;
use crate::ptx::Kind;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

/// The modifiers that say how a result is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Finish {
    pub(super) rounding: Rounding,
    /// Subnormal sources and results count as zero.
    pub(super) flushes: bool,
    /// To the range from 0 to 1.
    saturates: bool,
    stays_finite: bool,
    rectifies: bool,
}

/// The bits of the exponent and of the fraction.
fn fields(kind: Kind) -> (u32, u32) {
    match kind {
        Kind::E4m3 => (4, 3),
        Kind::E5m2 => (5, 2),
        Kind::F16 => (5, 10),
        Kind::Bf16 => (8, 7),
        Kind::Tf32 => (8, 10),
        _ => (8, 23),
    }
}

fn power(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// From the low 16 bits, without a branch.
#[inline(always)]
pub(super) fn from_f16(bits: u32) -> f32 {
    let magnitude = (bits & 0x7fff) << 13;
    // Subtracting from a normal number makes a subnormal one with no slow arithmetic on such numbers.
    let subnormal = (f32::from_bits(magnitude + (113 << 23)) - f32::from_bits(113 << 23)).to_bits();
    let widened = match bits & 0x7c00 {
        0 => subnormal,
        0x7c00 => magnitude | 0x7f80_0000,
        _ => magnitude + (112 << 23),
    };
    f32::from_bits(widened | (bits & 0x8000) << 16)
}

#[inline(always)]
pub(super) fn from_bf16(bits: u32) -> f32 {
    f32::from_bits(bits << 16)
}

#[inline]
pub(super) fn widen(kind: Kind, bits: u64) -> f64 {
    let low = bits as u32;
    f64::from(match kind {
        Kind::F64 => return f64::from_bits(bits),
        Kind::F16 => from_f16(low),
        Kind::Bf16 => from_bf16(low),
        Kind::E5m2 => from_f16(low << 8),
        Kind::E4m3 if low & 0x7f == 0x7f => f32::NAN,
        Kind::E4m3 => from_f16((low & 0x80) << 8 | (low & 0x7f) << 7) * 256.0,
        _ => f32::from_bits(low),
    })
}

/// `a + b`, rounded to odd, so that rounding it again to fewer bits is like rounding once.
#[inline]
pub(super) fn sticky_sum(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    match error {
        _ if sum.to_bits() & 1 != 0 || !sum.is_finite() => sum,
        0.0 => sum,
        ..0.0 => sum.next_down(),
        _ => sum.next_up(),
    }
}

impl Rounding {
    /// Takes a modifier such as `rn`, or with the suffix `i` one such as `rni`.
    pub(super) fn take(d: &mut Decoder, suffix: &str) -> Option<Self> {
        let all = [
            ("rn", Self::NearestEven),
            ("rna", Self::NearestAway),
            ("rz", Self::Zero),
            ("rm", Self::Down),
            ("rp", Self::Up),
        ];
        all.into_iter().find(|(name, _)| d.flag(&format!("{name}{suffix}"))).map(|found| found.1)
    }

    #[inline]
    pub(super) fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

impl Finish {
    pub(super) const PLAIN: Self = Self {
        rounding: Rounding::NearestEven,
        flushes: false,
        saturates: false,
        stays_finite: false,
        rectifies: false,
    };

    pub(super) fn take(d: &mut Decoder) -> Self {
        Self {
            rounding: Rounding::take(d, "").unwrap_or(Rounding::NearestEven),
            flushes: d.flag("ftz"),
            saturates: d.flag("sat"),
            stays_finite: d.flag("satfinite"),
            rectifies: d.flag("relu"),
        }
    }

    #[inline]
    pub(super) fn widen(&self, kind: Kind, bits: u64) -> f64 {
        let value = widen(kind, bits);
        let least = if kind == Kind::F16 { power(-14) } else { power(-126) };
        if self.flushes && value.abs() < least { 0f64.copysign(value) } else { value }
    }

    #[inline]
    pub(super) fn narrow(&self, kind: Kind, value: f64) -> u64 {
        let value = match value {
            _ if self.saturates => {
                if value > 0.0 {
                    value.min(1.0)
                } else {
                    0.0
                }
            }
            ..0.0 if self.rectifies => 0.0,
            _ => value,
        };
        if kind == Kind::F64 {
            return value.to_bits();
        }
        let (exponent_bits, fraction_bits) = fields(kind);
        let all = (1 << (exponent_bits + fraction_bits)) - 1;
        // E4M3 has no infinity, and one NaN.
        let infinity = if kind == Kind::E4m3 { all } else { all >> fraction_bits << fraction_bits };
        let least = 2 - (1 << (exponent_bits - 1));
        let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(least, 200);
        let steps = self.rounding.to_whole(value * power(fraction_bits as i32 - exponent)).abs();
        // A fraction that rounds up to the next power of two carries into the exponent.
        let magnitude = (((exponent - least) as u64) << fraction_bits).saturating_add(steps as u64);
        let inwards = [Rounding::Zero, if value < 0.0 { Rounding::Up } else { Rounding::Down }];
        let stays_finite =
            self.stays_finite || value.is_finite() && inwards.contains(&self.rounding);
        let magnitude = match magnitude.min(infinity - u64::from(stays_finite)) {
            subnormal if self.flushes && subnormal >> fraction_bits == 0 => 0,
            magnitude => magnitude,
        };
        let bits = if value.is_nan() {
            all
        } else {
            magnitude | (u64::from(value.is_sign_negative()) * (all + 1))
        };
        if kind == Kind::Tf32 { bits << 13 } else { bits }
    }
}
