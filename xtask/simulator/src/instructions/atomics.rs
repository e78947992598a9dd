//! `atom` and `red`, and the reductions that bulk copies share with them.

use super::{
    decoder::{Decoder, run, unknown},
    formats::{Finish, widen},
    loads,
    moves::{fetch, store},
};
use crate::{
    Result,
    machine::{Flow, LANES, Manner, Run, Space, each},
    ptx::{Kind, Type},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reduction {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    Increment,
    Exchange,
}

impl Reduction {
    pub(super) fn take(d: &mut Decoder) -> Option<Self> {
        use Reduction::*;
        d.flag("noftz");
        let names = ["add", "min", "max", "and", "or", "xor", "inc", "exch"];
        let mut all = names.into_iter().zip([Add, Min, Max, And, Or, Xor, Increment, Exchange]);
        all.find(|(name, _)| d.flag(name)).map(|found| found.1)
    }

    pub(super) fn manner(self, kind: Type) -> Manner {
        if self == Self::Add && kind.is_float() { Manner::Sum } else { Manner::Strong }
    }

    #[inline]
    pub(super) fn apply(self, kind: Type, old: u64, new: u64) -> u64 {
        if kind.kind == Kind::F32 && self == Self::Add {
            // These flush subnormal numbers, with no modifier that says so.
            let flush =
                |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
            let [old, new] = [old, new].map(|bits| flush(f32::from_bits(bits as u32)));
            return flush(old + new).to_bits().into();
        }
        if kind.is_float() && self != Self::Exchange {
            let part = |shift: u32| {
                let (old, new) = (widen(kind.kind, old >> shift), widen(kind.kind, new >> shift));
                let result = match self {
                    Self::Min => old.min(new),
                    Self::Max => old.max(new),
                    _ => old + new,
                };
                Finish::PLAIN.narrow(kind.kind, result) << shift
            };
            return (0..kind.count).fold(0, |all, index| all | part(index * kind.bits));
        }
        let (old, new) = (kind.extend(old), kind.extend(new));
        let is_less = if kind.is_signed() { (new as i64) < old as i64 } else { new < old };
        match self {
            Self::Add => old.wrapping_add(new),
            Self::Min | Self::Max => {
                if is_less == (self == Self::Min) {
                    new
                } else {
                    old
                }
            }
            Self::And => old & new,
            Self::Or => old | new,
            Self::Xor => old ^ new,
            Self::Increment => {
                if old >= new {
                    0
                } else {
                    old + 1
                }
            }
            Self::Exchange => new,
        }
    }
}

/// Replaces a number of up to eight bytes, and gives the old one.
#[inline]
pub(super) fn replace(bytes: &mut [u8], new: impl FnOnce(u64) -> u64) -> u64 {
    let old = bytes.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
    bytes.iter_mut().zip(new(old).to_le_bytes()).for_each(|(byte, new)| *byte = new);
    old
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let (space, kind, first) = (d.space(), d.kind(0)?, usize::from(d.name == "atom"));
    let order = loads::order(d);
    if d.choice(&["v2", "v4", "v8"]).is_some() {
        d.needs_hopper(false)?;
    }
    let expected = d.flag("cas").then(|| d.source(2, kind)).transpose()?;
    let reduction =
        expected.map(|_| Reduction::Exchange).or(Reduction::take(d)).map_or_else(unknown, Ok)?;
    let (address, values) =
        (d.address(first, space)?, d.sources(first + 1 + usize::from(expected.is_some()), kind)?);
    let targets = if d.name == "atom" { d.targets(0)? } else { Vec::new() };
    let (size, is_wide) = (kind.bytes(), kind.bits == 64);
    let manner = reduction.manner(kind);
    let may_poll = d.name == "atom"
        && !kind.is_float()
        && matches!(reduction, Reduction::Add | Reduction::Exchange);
    run(move |context| {
        let (addresses, mut has_changed) = (address.get(context), false);
        let is_aligned = |lane: usize| addresses[lane].is_multiple_of((size * values.len()) as u64);
        ensure!(each(context.lanes).all(is_aligned), "an atomic is misaligned");
        let expected = expected.map(|slot| fetch(context, slot, is_wide));
        for (index, &slot) in values.iter().enumerate() {
            let (new, mut old) = (fetch(context, slot, is_wide), [0; LANES]);
            for lane in each(context.lanes) {
                let bytes =
                    context.update(addresses[lane] + (index * size) as u64, size, manner)?;
                old[lane] = replace(bytes, |old| {
                    let is_expected = expected
                        .as_ref()
                        .is_none_or(|expected| kind.extend(expected[lane] ^ old) == 0);
                    let result =
                        if is_expected { reduction.apply(kind, old, new[lane]) } else { old };
                    has_changed |= kind.extend(result ^ old) != 0;
                    result
                });
            }
            targets.get(index).into_iter().for_each(|&target| store(context, target, is_wide, old));
        }
        if manner == Manner::Strong || order.acquires || order.releases {
            context.synchronise(&addresses, order, true, true);
        }
        if has_changed {
            let first = addresses[context.lanes.trailing_zeros() as usize];
            context.note_change(Space::of(first).0 == Space::Global);
        }
        Ok(if may_poll && !has_changed { Flow::Polled } else { Flow::Next })
    })
}
