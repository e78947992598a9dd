//! Instructions that move bits and compute nothing.

use super::decoder::{Decoder, map, plain, unknown};
use crate::{
    Result,
    machine::{Context, LANES, Run, Space, lanewise},
    ptx::{Kind, Operand, Type},
};

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    if d.name == "isspacep" {
        let space = d.space();
        return d.unary(move |address: u64| Space::of(address).0 == space);
    }
    let kind = d.kind(0)?;
    match d.name {
        "cvta" if kind.bits == 64 => {
            let base = d.space().base();
            let shift = if d.flag("to") { base.wrapping_neg() } else { base };
            d.unary(move |address: u64| address.wrapping_add(shift))
        }
        "selp" => {
            let sources = [d.source(1, kind)?, d.source(2, kind)?, d.source(3, Type::PREDICATE)?];
            match kind.bits {
                64 => map(d.target()?, sources, |a: u64, b, first| if first { a } else { b }),
                _ => map(d.target()?, sources, |a: u32, b, first| if first { a } else { b }),
            }
        }
        "mov" => match (d.list(0)?, d.list(1)?) {
            (
                _,
                [
                    Operand::Name(
                        name @ ("%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo"),
                    ),
                ],
            ) => {
                let (target, is_wide) = (d.target()?, matches!(*name, "%clock64" | "%globaltimer"));
                plain(move |context| {
                    let time = [context.time(); LANES];
                    store(context, target, is_wide, time);
                    Ok(())
                })
            }
            ([_], [_]) => {
                let source = [d.source(1, kind)?; 3];
                match kind.bits {
                    64 => map(d.target()?, source, |a: u64, _: u64, _: u64| a),
                    _ => map(d.target()?, source, |a: u32, _: u32, _: u32| a),
                }
            }
            ([_], parts) => {
                pack(d, kind, Type::new(Kind::Unsigned, kind.bits / parts.len() as u32))
            }
            (parts, [_]) => unpack(d, kind, kind.bits as usize / parts.len()),
            _ => unknown(),
        },
        _ => unknown(),
    }
}

/// For instructions that work in 64 bits whatever the size of their registers.
#[inline(never)]
pub(super) fn store(context: &mut Context, target: usize, is_wide: bool, values: [u64; LANES]) {
    match is_wide {
        true => context.warp.registers.set(target, context.lanes, values),
        false => {
            context.warp.registers.set(target, context.lanes, lanewise(|lane| values[lane] as u32))
        }
    }
}

#[inline(never)]
pub(super) fn fetch(context: &Context, source: usize, is_wide: bool) -> [u64; LANES] {
    match is_wide {
        true => context.warp.registers.get(source),
        false => lanewise(|lane| context.warp.registers.row(source)[lane].into()),
    }
}

fn pack(d: &mut Decoder, whole: Type, part: Type) -> Result<Run> {
    let (parts, target) = (d.sources(1, part)?, d.target()?);
    match (whole.bits, &parts[..]) {
        (32, &[a, b]) => map(target, [a, b, b], |a: u32, b: u32, _: u32| a & 0xffff | b << 16),
        _ => plain(move |context| {
            let mut packed = [0; LANES];
            for (index, &slot) in parts.iter().enumerate() {
                let values = fetch(context, slot, false);
                packed = lanewise(|lane| {
                    packed[lane] | part.extend(values[lane]) << (index as u32 * part.bits)
                });
            }
            store(context, target, whole.bits == 64, packed);
            Ok(())
        }),
    }
}

fn unpack(d: &mut Decoder, whole: Type, bits: usize) -> Result<Run> {
    let (source, parts) = (d.source(1, whole)?, d.targets(0)?);
    plain(move |context| {
        let values = fetch(context, source, whole.bits == 64);
        for (index, &slot) in parts.iter().enumerate() {
            store(context, slot, false, lanewise(|lane| values[lane] >> (index * bits)));
        }
        Ok(())
    })
}
