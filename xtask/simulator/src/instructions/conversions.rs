//! `cvt`.

use half::{bf16, f16};

use super::{
    decoder::{Decoder, plain},
    formats::{Finish, Rounding, from_bf16, from_f16, sticky_sum},
    moves::{fetch, store},
};
use crate::{
    Result,
    machine::{LANES, Run, each, lanewise},
    ptx::{Kind, Type},
};

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let (to, from) = (d.kind(0)?, d.kind(1)?);
    if !to.is_float() && !from.is_float() {
        return between_integers(d, to, from);
    }
    let (whole, finish) = (Rounding::take(d, "i"), Finish::take(d));
    let is_plain = whole.is_none() && finish == Finish::PLAIN;
    let to_f16 = |a| u32::from(f16::from_f32(a).to_bits());
    let to_bf16 = |a| u32::from(bf16::from_f32(a).to_bits());
    match (to.kind, to.count, from.kind, from.bits) {
        _ if !is_plain => general(d, [to, from], whole, finish),
        (Kind::F16, 2, Kind::F32, _) => d.binary(move |high, low| to_f16(high) << 16 | to_f16(low)),
        (Kind::Bf16, 2, Kind::F32, _) => {
            d.binary(move |high, low| to_bf16(high) << 16 | to_bf16(low))
        }
        (Kind::F32, 1, Kind::F16, _) => d.unary(from_f16),
        (Kind::F32, 1, Kind::Bf16, _) => d.unary(from_bf16),
        (Kind::F32, 1, Kind::Signed, 32) => d.unary(|a: i32| a as f32),
        (Kind::F32, 1, Kind::Unsigned, 32) => d.unary(|a: u32| a as f32),
        _ => general(d, [to, from], whole, finish),
    }
}

/// The value of an integer's bits.
fn value(kind: Type, bits: u64) -> i128 {
    if kind.is_signed() { (kind.extend(bits) as i64).into() } else { kind.extend(bits).into() }
}

fn clamp(kind: Type, value: i128) -> u64 {
    let magnitude = 1 << (kind.bits - u32::from(kind.is_signed()));
    value.clamp(if kind.is_signed() { -magnitude } else { 0 }, magnitude - 1) as u64
}

fn between_integers(d: &mut Decoder, to: Type, from: Type) -> Result<Run> {
    let saturates = d.flag("sat");
    let (source, target) = (d.source(1, from)?, d.written(d.operand(0)?)?);
    plain(move |context| {
        let bits = fetch(context, source, from.bits == 64);
        let results = match saturates {
            true => lanewise(|lane| clamp(to, value(from, bits[lane]))),
            false => lanewise(|lane| to.extend(from.extend(bits[lane]))),
        };
        store(context, target.slot, target.is_wide, results);
        Ok(())
    })
}

fn general(
    d: &mut Decoder,
    [to, from]: [Type; 2],
    whole: Option<Rounding>,
    finish: Finish,
) -> Result<Run> {
    ensure!(
        to.kind != Kind::F64 || from.bits < 64 || finish.rounding == Rounding::NearestEven,
        "f64 is rounded only to nearest"
    );
    // Of two sources, the first goes to the high half.
    let sources =
        (1..d.count()).rev().map(|index| d.source(index, from)).collect::<Result<Vec<_>>>()?;
    ensure!(sources.len() as u32 * from.count == to.count, "so many operands are not simulated");
    let target = d.written(d.operand(0)?)?;
    let convert = move |bits: u64| {
        let exact = match from.is_float() {
            true => finish.widen(from.kind, bits),
            false if to.kind == Kind::F64 => value(from, bits) as f64,
            false => sticky_sum(
                (value(from, bits) >> 32 << 32) as f64,
                f64::from(value(from, bits) as u32),
            ),
        };
        let rounded = whole.map_or(exact, |rounding| rounding.to_whole(exact));
        if to.is_float() { finish.narrow(to.kind, rounded) } else { clamp(to, rounded as i128) }
    };
    plain(move |context| {
        let mut results = [0; LANES];
        for part in 0..to.count {
            let bits = fetch(context, sources[(part / from.count) as usize], from.bits == 64);
            for lane in each(context.lanes) {
                results[lane] |=
                    convert(bits[lane] >> (part % from.count * from.bits)) << (part * to.bits);
            }
        }
        store(context, target.slot, target.is_wide, results);
        Ok(())
    })
}
