//! Arithmetic and logic on integers and predicates. Narrow integers are extended to 32 bits first.

use super::{
    decoder::{Decoder, map, plain, unknown},
    moves::{fetch, store},
};
use crate::{
    Result,
    machine::{Context, LANES, Run, Slot, Value, lanewise},
    ptx::{Kind, Type},
};

/// Evaluates `$body` with `T` as the unsigned Rust type that holds `$kind`.
macro_rules! by_width {
    ($kind:expr, $body:expr) => {
        if $kind.bits == 64 {
            type T = u64;
            $body
        } else {
            type T = u32;
            $body
        }
    };
}

/// Likewise, where the sign matters.
macro_rules! by_type {
    ($kind:expr, $body:expr) => {
        match ($kind.is_signed(), $kind.bits) {
            (true, 64) => {
                type T = i64;
                $body
            }
            (true, _) => {
                type T = i32;
                $body
            }
            _ => by_width!($kind, $body),
        }
    };
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let kind = d.kind(0)?;
    ensure!(kind.count == 1, "packed integers are not simulated");
    let sets_carry = d.flag("cc");
    if sets_carry || matches!(d.name, "addc" | "subc" | "madc") {
        return with_carry(d, kind, sets_carry);
    }
    let ignores_high_bits = matches!(d.name, "add" | "sub" | "neg" | "and" | "or" | "xor" | "not");
    d.narrow = (kind.bits == 16 && !ignores_high_bits).then_some(kind);
    match d.name {
        "add" => by_width!(kind, d.binary(T::wrapping_add)),
        "sub" => by_width!(kind, d.binary(T::wrapping_sub)),
        "neg" => by_width!(kind, d.unary(T::wrapping_neg)),
        "and" => by_width!(kind, d.binary(|a: T, b: T| a & b)),
        "or" => by_width!(kind, d.binary(|a: T, b: T| a | b)),
        "xor" if kind.kind == Kind::Predicate => d.binary(|a: bool, b: bool| a ^ b),
        "xor" => by_width!(kind, d.binary(|a: T, b: T| a ^ b)),
        "not" => by_width!(kind, d.unary(|a: T| !a)),
        "shl" => by_width!(kind, d.binary(T::unbounded_shl)),
        "shr" => by_type!(kind, d.binary(T::unbounded_shr)),
        "min" => by_type!(kind, d.binary(T::min)),
        "max" => by_type!(kind, d.binary(T::max)),
        // A card's result for a divisor of zero is unspecified, but is no fault.
        "div" => by_type!(kind, d.binary(|a: T, b: T| a.checked_div(b).unwrap_or(!0))),
        "rem" => by_type!(kind, d.binary(|a: T, b: T| a.checked_rem(b).unwrap_or(!0))),
        "mul" | "mad" => multiply(d, kind),
        "setp" => by_type!(kind, compare::<T>(d, None)),
        "prmt" => d.ternary(|a: u32, b: u32, selectors: u32| {
            let byte = |index: u32| {
                let selector = selectors >> (4 * index);
                let byte = ((u64::from(b) << 32 | u64::from(a)) >> (8 * (selector & 7))) as u8;
                u32::from(if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 })
                    << (8 * index)
            };
            byte(0) | byte(1) | byte(2) | byte(3)
        }),
        _ => rare(d, kind),
    }
}

fn multiply(d: &mut Decoder, kind: Type) -> Result<Run> {
    let [a, b] = [
        d.source(1, Type { bits: kind.bits.max(32), ..kind })?,
        d.source(2, Type { bits: kind.bits.max(32), ..kind })?,
    ];
    d.narrow = None;
    let sources = [a, b, if d.name == "mad" { d.source(3, kind)? } else { d.constant(0) }];
    product(d.choice(&["lo", "hi", "wide"]), kind, d.target()?, sources)
}

/// Adds this part of the product of two sources to the third.
fn product(part: Option<&str>, kind: Type, target: Slot, sources: [Slot; 3]) -> Result<Run> {
    let bits = kind.bits;
    match (part, kind.is_signed(), bits) {
        (Some("lo"), ..) | (Some("wide"), _, 16) => {
            by_width!(
                kind,
                map(target, sources, |a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c))
            )
        }
        (Some("wide"), true, 32) => map(target, sources, |a: i32, b: i32, c: i64| {
            c.wrapping_add(i64::from(a) * i64::from(b))
        }),
        (Some("wide"), false, 32) => map(target, sources, |a: u32, b: u32, c: u64| {
            c.wrapping_add(u64::from(a) * u64::from(b))
        }),
        (Some("hi"), false, 32) => map(target, sources, |a: u32, b: u32, c: u32| {
            c.wrapping_add(((u64::from(a) * u64::from(b)) >> 32) as u32)
        }),
        (Some("hi"), ..) => by_type!(kind, {
            map(target, sources, move |a: T, b: T, c: T| {
                c.wrapping_add((i128::from(a).wrapping_mul(b.into()) >> bits) as T)
            })
        }),
        _ => unknown(),
    }
}

/// One word of a longer sum, difference or product.
fn with_carry(d: &mut Decoder, kind: Type, sets_carry: bool) -> Result<Run> {
    ensure!(kind.bits >= 32, "this instruction is not simulated");
    let (first, second) = match d.name {
        "mad" | "madc" => {
            let sources = [d.source(1, kind)?, d.source(2, kind)?, d.constant(0)];
            let half = d.choice(&["lo", "hi"]);
            (d.prepare(|target| product(half, kind, target, sources))?, d.source(3, kind)?)
        }
        _ => (d.source(1, kind)?, d.source(2, kind)?),
    };
    let (target, is_wide, subtracts) = (d.target()?, kind.bits == 64, d.name.starts_with("sub"));
    let carry_in = if d.name.ends_with('c') { d.carry() } else { d.constant(0) };
    let carry_out = if sets_carry { d.carry() } else { d.scratch() };
    plain(move |context| {
        let [a, b] = [first, second].map(|slot| fetch(context, slot, is_wide).map(u128::from));
        let carry = fetch(context, carry_in, false).map(u128::from);
        let sums = lanewise(|lane| match subtracts {
            true => a[lane].wrapping_sub(b[lane] + carry[lane]),
            false => a[lane] + b[lane] + carry[lane],
        });
        store(context, target, is_wide, sums.map(|sum| sum as u64));
        store(context, carry_out, false, sums.map(|sum| (sum >> kind.bits) as u64 & 1));
        Ok(())
    })
}

/// `setp`, of the instruction's sources or else of `converted`.
pub(super) fn compare<T: Value + PartialOrd>(
    d: &mut Decoder,
    converted: Option<[Slot; 2]>,
) -> Result<Run> {
    // The outcomes that satisfy it: less, equal, greater and unordered.
    const TESTS: [(&str, u32); 18] = [
        ("lt", 1),
        ("lo", 1),
        ("eq", 2),
        ("le", 3),
        ("ls", 3),
        ("gt", 4),
        ("hi", 4),
        ("ne", 5),
        ("ge", 6),
        ("hs", 6),
        ("num", 7),
        ("nan", 8),
        ("ltu", 9),
        ("equ", 10),
        ("leu", 11),
        ("gtu", 12),
        ("neu", 13),
        ("geu", 14),
    ];
    let (_, wanted) = TESTS.into_iter().find(|(name, _)| d.flag(name)).map_or_else(unknown, Ok)?;
    let [a, b] = match converted {
        Some(sources) => sources,
        None => [d.source(1, T::TYPE)?, d.source(2, T::TYPE)?],
    };
    let test = |target| {
        map(target, [a, b, b], move |a: T, b: T, _: T| {
            let outcome = u32::from(a < b) | u32::from(a == b) << 1 | u32::from(a > b) << 2;
            wanted & if outcome == 0 { 8 } else { outcome } != 0
        })
    };
    let logic = d.choice(&["and", "or", "xor"]);
    if logic.is_none() && d.list(0)?.len() == 1 {
        return test(d.target()?);
    }
    let other = if logic.is_some() { d.source(3, Type::PREDICATE)? } else { d.constant(1) };
    let (outcome, targets) = (d.prepare(test)?, [d.target()?, d.second_target()?]);
    let combine: fn(u32, u32) -> u32 = match logic {
        Some("or") => |a, b| a | b,
        Some("xor") => |a, b| a ^ b,
        _ => |a, b| a & b,
    };
    plain(move |Context { warp, lanes, .. }| {
        let (outcome, other) = (warp.registers.mask(outcome), warp.registers.mask(other));
        for (target, mask) in
            targets.into_iter().zip([combine(outcome, other), combine(!outcome, other)])
        {
            warp.registers.set(target, *lanes, lanewise(|lane| mask >> lane));
        }
        Ok(())
    })
}

/// Those that are seldom in an inner loop, in 64 bits whatever their type.
fn rare(d: &mut Decoder, kind: Type) -> Result<Run> {
    let (bits, unsigned) = (u64::from(kind.bits), Type::new(Kind::Unsigned, kind.bits));
    let ones = |count: u64| !u64::MAX.unbounded_shl(count as u32);
    let name = d.name;
    let function: Box<dyn Fn([u64; 4]) -> u64 + Send + Sync> = match name {
        "abs" => Box::new(move |[a, ..]| (kind.extend(a) as i64).unsigned_abs()),
        "cnot" => Box::new(move |[a, ..]| (kind.extend(a) == 0).into()),
        "popc" => Box::new(move |[a, ..]| unsigned.extend(a).count_ones().into()),
        "clz" => Box::new(move |[a, ..]| u64::from(unsigned.extend(a).leading_zeros()) + bits - 64),
        "brev" => Box::new(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let is_shift = d.flag("shiftamt");
            Box::new(move |[a, ..]| {
                let is_negative = kind.is_signed() && (kind.extend(a) as i64) < 0;
                let top =
                    kind.extend(if is_negative { !a } else { a }).checked_ilog2().map(u64::from);
                top.map_or(u64::MAX, |top| if is_shift { bits - 1 - top } else { top })
            })
        }
        "bfe" => Box::new(move |[a, start, length, _]| {
            let (a, start, length) = (kind.extend(a), start & 255, length & 255);
            let shifted = match kind.is_signed() {
                true => (a as i64).unbounded_shr(start as u32) as u64,
                false => a.unbounded_shr(start as u32),
            };
            let field = Type { bits: length.min(64) as u32, ..kind };
            if length == 0 { 0 } else { field.extend(shifted) }
        }),
        "bfi" => Box::new(move |[field, into, start, length]| {
            let place = |value: u64| value.unbounded_shl(start as u32 & 255);
            into & !place(ones(length & 255)) | place(field & ones(length & 255))
        }),
        "bmsk" if d.flag("clamp") => Box::new(move |[start, length, ..]| {
            ones(kind.extend(length).min(32)) << kind.extend(start).min(32)
        }),
        "shf" => {
            let is_left = d.choice(&["l", "r"]) == Some("l");
            let wraps = d.choice(&["wrap", "clamp"]) == Some("wrap");
            Box::new(move |[low, high, count, _]| {
                let count = if wraps { count & 31 } else { kind.extend(count).min(32) };
                let both = high << 32 | kind.extend(low);
                if is_left { both << count >> 32 } else { both >> count }
            })
        }
        "lop3" => Box::new(|[a, b, c, table]| {
            let term = |row: u64| {
                let pick = |value: u64, bit: u64| if row & bit != 0 { value } else { !value };
                pick(a, 4) & pick(b, 2) & pick(c, 1)
            };
            (0..8).filter(|row| table >> row & 1 != 0).fold(0, |all, row| all | term(row))
        }),
        _ => return unknown(),
    };
    let sources = (1..d.count().min(5))
        .map(|index| d.read(d.operand(index)?, kind))
        .collect::<Result<Vec<_>>>()?;
    let target = d.written(d.operand(0)?)?;
    plain(move |context| {
        let mut values = [[0; LANES]; 4];
        for (values, source) in values.iter_mut().zip(&sources) {
            *values = fetch(context, source.slot, source.is_wide);
        }
        store(
            context,
            target.slot,
            target.is_wide,
            lanewise(|lane| function([0, 1, 2, 3].map(|index| values[index][lane]))),
        );
        Ok(())
    })
}
