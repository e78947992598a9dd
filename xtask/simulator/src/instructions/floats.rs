//! Arithmetic on floats. Plain f32 is vectorised, and all else goes through f64.

use super::{
    decoder::{Decoder, map, plain, unknown},
    formats::{Finish, Rounding, sticky_sum},
    integers::compare,
    moves::{fetch, store},
};
use crate::{
    Result,
    machine::{LANES, Run, each, lanewise},
    ptx::{Kind, Type},
};

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let (kind, finish) = (d.kind(0)?, Finish::take(d));
    d.choice(&["approx", "full"]);
    let keeps_nan = d.flag("NaN");
    let is_plain = kind == Type::F32 && finish == Finish::PLAIN && !keeps_nan;
    let flushes = kind == Type::F32 && finish.flushes;
    match d.name {
        "add" if is_plain => d.binary(|a: f32, b: f32| a + b),
        "sub" if is_plain => d.binary(|a: f32, b: f32| a - b),
        "mul" if is_plain => d.binary(|a: f32, b: f32| a * b),
        "div" if is_plain => d.binary(|a: f32, b: f32| a / b),
        "fma" | "mad" if is_plain => d.ternary(f32::mul_add),
        "min" if is_plain && d.count() == 3 => d.binary(f32::min),
        "max" if is_plain && d.count() == 3 => d.binary(f32::max),
        "neg" if is_plain => d.unary(|a: f32| -a),
        "abs" if is_plain => d.unary(f32::abs),
        "ex2" if is_plain => d.unary(exp2),
        "ex2" if flushes => d.unary(|a: f32| if a < -126.0 { 0.0 } else { exp2(a) }),
        "setp" if is_plain => compare::<f32>(d, None),
        "setp" if kind.count == 1 => {
            let mut widened = |index| {
                let source = d.source(index, kind)?;
                d.prepare(|target| {
                    plain(move |context| {
                        let bits = fetch(context, source, kind.bits == 64);
                        store(
                            context,
                            target,
                            true,
                            lanewise(|lane| finish.widen(kind.kind, bits[lane]).to_bits()),
                        );
                        Ok(())
                    })
                })
            };
            let sources = [widened(1)?, widened(2)?];
            compare::<f64>(d, Some(sources))
        }
        "testp" if kind == Type::F32 => {
            let test: fn(f32) -> bool =
                match d.choice(&["finite", "infinite", "number", "notanumber"]) {
                    Some("finite") => f32::is_finite,
                    Some("infinite") => f32::is_infinite,
                    Some("number") => |a| !a.is_nan(),
                    Some(_) => f32::is_nan,
                    None => return unknown(),
                };
            let source = [d.source(1, kind)?; 3];
            map(d.target()?, source, move |a: f32, _: f32, _: f32| test(a))
        }
        _ => general(d, kind, finish, keeps_nan),
    }
}

/// Within one unit in the last place, and exact for whole numbers. Unlike libm's, it vectorises.
#[inline(always)]
fn exp2(power: f32) -> f32 {
    // The terms of the series for e to the power of x ln 2.
    const TERMS: [f32; 8] = [
        1.525_273_4e-5,
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
        1.0,
    ];
    // Adding this leaves the nearest whole number in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    let power = power.clamp(-160.0, 160.0);
    let (shifted, mut sum) = (power + SHIFT, 0.0f32);
    for term in TERMS {
        sum = sum.mul_add(power - (shifted - SHIFT), term);
    }
    let whole = shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i32;
    let scale = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    sum * scale(whole >> 1) * scale(whole - (whole >> 1))
}

fn general(d: &mut Decoder, kind: Type, finish: Finish, keeps_nan: bool) -> Result<Run> {
    let is_double = kind.kind == Kind::F64;
    ensure!(
        !is_double || finish.rounding == Rounding::NearestEven,
        "f64 is rounded only to nearest"
    );
    let (function, count): (fn(f64, f64, f64) -> f64, usize) = match d.name {
        "add" if is_double => (|a, b, _| a + b, 2),
        "sub" if is_double => (|a, b, _| a - b, 2),
        "fma" | "mad" if is_double => (f64::mul_add, 3),
        "add" => (|a, b, _| sticky_sum(a, b), 2),
        "sub" => (|a, b, _| sticky_sum(a, -b), 2),
        "fma" | "mad" => (|a, b, c| sticky_sum(a * b, c), 3),
        "mul" => (|a, b, _| a * b, 2),
        "div" => (|a, b, _| a / b, 2),
        "min" if keeps_nan => (|a, b, _| if a < b || a.is_nan() { a } else { b }, 2),
        "max" if keeps_nan => (|a, b, _| if a > b || a.is_nan() { a } else { b }, 2),
        "min" => (|a, b, _| a.min(b), 2),
        "max" => (|a, b, _| a.max(b), 2),
        "copysign" => (|sign, value, _| value.copysign(sign), 2),
        "neg" => (|a, _, _| -a, 1),
        "abs" => (|a, _, _| a.abs(), 1),
        "rcp" => (|a, _, _| a.recip(), 1),
        "sqrt" => (|a, _, _| a.sqrt(), 1),
        "rsqrt" => (|a, _, _| a.sqrt().recip(), 1),
        "ex2" => (|a, _, _| a.exp2(), 1),
        "lg2" => (|a, _, _| a.log2(), 1),
        "sin" => (|a, _, _| a.sin(), 1),
        "cos" => (|a, _, _| a.cos(), 1),
        // A card's has a relative error of up to 2^-11, which a kernel's tolerance must bear.
        "tanh" => (|a, _, _| f64::from_bits((a.tanh().to_bits() + (1 << 41)) >> 42 << 42), 1),
        _ => return unknown(),
    };
    ensure!(d.count() == count + 1, "so many operands are not simulated");
    let sources = (1..=count).map(|index| d.source(index, kind)).collect::<Result<Vec<_>>>()?;
    let target = d.target()?;
    plain(move |context| {
        let (mut values, mut results) = ([[0; LANES]; 3], [0; LANES]);
        values
            .iter_mut()
            .zip(&sources)
            .for_each(|(values, &slot)| *values = fetch(context, slot, is_double));
        for lane in each(context.lanes) {
            for shift in (0..kind.count).map(|part| part * kind.bits) {
                let value = |index: usize| finish.widen(kind.kind, values[index][lane] >> shift);
                results[lane] |=
                    finish.narrow(kind.kind, function(value(0), value(1), value(2))) << shift;
            }
        }
        store(context, target, is_double, results);
        Ok(())
    })
}
