//! A warp's registers. Constants, special registers and predicates are rows like any other.

use std::iter;

use crate::ptx::{Kind, Type};

pub(crate) const LANES: usize = 32;
/// As a mask of lanes.
pub(crate) const ALL: u32 = u32::MAX;

/// 32 bits of each lane. A narrower value has anything above it, and a predicate is the lowest bit.
pub(crate) type Lanes = [u32; LANES];
/// The number of a row. A value of 64 bits takes the next row too.
pub(crate) type Slot = usize;

#[derive(Clone)]
#[repr(align(64))]
struct Row(Lanes);

pub(crate) struct Registers(Vec<Row>);

/// The lanes in a mask.
#[inline]
pub(crate) fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Like `array::from_fn`, which the compiler does not always inline and so cannot vectorise.
#[inline(always)]
pub(crate) fn lanewise<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; LANES] {
    let mut all = [T::default(); LANES];
    for lane in 0..LANES {
        all[lane] = value(lane);
    }
    all
}

impl Registers {
    pub(super) fn new(slots: usize) -> Self {
        Self(vec![Row([u32::MAX; LANES]); slots])
    }

    #[inline(always)]
    pub(crate) fn row(&self, slot: Slot) -> &Lanes {
        &self.0[slot].0
    }

    #[inline(always)]
    pub(crate) fn get<T: Value>(&self, slot: Slot) -> [T; LANES] {
        let (low, high) = (self.row(slot), self.row(slot + usize::from(T::TYPE.bits == 64)));
        lanewise(|lane| T::join(low[lane], high[lane]))
    }

    #[inline(always)]
    pub(crate) fn set<T: Value>(&mut self, slot: Slot, mask: u32, values: [T; LANES]) {
        for half in 0..=usize::from(T::TYPE.bits == 64) {
            let row = lanewise(|lane| values[lane].half(half));
            match mask {
                ALL => self.0[slot + half].0 = row,
                _ => self.blend(slot + half, mask, row),
            }
        }
    }

    #[inline(never)]
    fn blend(&mut self, slot: Slot, mask: u32, new: Lanes) {
        let old = &mut self.0[slot].0;
        *old = lanewise(|lane| if mask & 1 << lane != 0 { new[lane] } else { old[lane] });
    }

    /// The lanes in which a predicate holds.
    #[inline]
    pub(crate) fn mask(&self, slot: Slot) -> u32 {
        let row = self.row(slot);
        (0..LANES).fold(0, |mask, lane| mask | (row[lane] & 1) << lane)
    }
}

/// What a lane of a register holds.
pub(crate) trait Value: Copy + Default + 'static {
    const TYPE: Type;
    fn join(low: u32, high: u32) -> Self;
    fn half(self, index: usize) -> u32;
}

macro_rules! values {
    ($($name:ty: $kind:ident, $bits:literal, $from:expr, $to:expr;)*) => {$(
        impl Value for $name {
            const TYPE: Type = Type::new(Kind::$kind, $bits);

            #[inline(always)]
            fn join(low: u32, high: u32) -> Self {
                let from: fn(u64) -> Self = $from;
                from(u64::from(low) | if $bits == 64 { u64::from(high) << 32 } else { 0 })
            }

            #[inline(always)]
            fn half(self, index: usize) -> u32 {
                let to: fn(Self) -> u64 = $to;
                (to(self) >> (32 * index)) as u32
            }
        }
    )*};
}

values! {
    bool: Predicate, 1, |bits| bits & 1 != 0, u64::from;
    u32: Unsigned, 32, |bits| bits as u32, u64::from;
    i32: Signed, 32, |bits| bits as i32, |value| value as u64;
    u64: Unsigned, 64, |bits| bits, |value| value;
    i64: Signed, 64, |bits| bits as i64, |value| value as u64;
    f32: F32, 32, |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64: F64, 64, f64::from_bits, f64::to_bits;
}
