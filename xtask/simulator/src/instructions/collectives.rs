//! Instructions by which the lanes of a warp exchange values.

use super::{
    atomics::Reduction,
    decoder::{Decoder, plain, unknown},
    moves::fetch,
};
use crate::{
    Result,
    machine::{Context, LANES, Lanes, Run, Slot, each, lanewise},
    ptx::Type,
};

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let target = d.target()?;
    if d.name == "activemask" {
        return plain(move |Context { warp, lanes, .. }| {
            warp.registers.set(target, *lanes, [*lanes; LANES]);
            Ok(())
        });
    }
    let members = d.gather(Some(d.count() - 1))?;
    let name = d.name;
    match name {
        "shfl" => shuffle(d, target, members),
        "vote" => {
            let predicate = d.source(1, Type::PREDICATE)?;
            let verdict: fn(u32, u32) -> u32 = match d.choice(&["all", "any", "uni", "ballot"]) {
                Some("all") => |ayes, all| (ayes == all).into(),
                Some("any") => |ayes, _| (ayes != 0).into(),
                Some("uni") => |ayes, all| (ayes == 0 || ayes == all).into(),
                _ => |ayes, _| ayes,
            };
            plain(move |context| {
                let (teams, ayes) =
                    (teams(context, members)?, context.warp.registers.mask(predicate));
                context.warp.registers.set(
                    target,
                    context.lanes,
                    teams.map(|team| verdict(ayes & team, team)),
                );
                Ok(())
            })
        }
        "redux" => {
            let (kind, reduction) = (d.kind(0)?, Reduction::take(d).map_or_else(unknown, Ok)?);
            let source = d.source(1, kind)?;
            plain(move |context| {
                let values = fetch(context, source, false);
                let reduce = |team| {
                    each(team).map(|lane| values[lane]).reduce(|a, b| reduction.apply(kind, a, b))
                };
                let results = teams(context, members)?.map(|team| reduce(team).unwrap_or(0) as u32);
                context.warp.registers.set(target, context.lanes, results);
                Ok(())
            })
        }
        "match" if d.flag("any") => {
            let kind = d.kind(0)?;
            let source = d.source(1, kind)?;
            plain(move |context| {
                let (teams, values) =
                    (teams(context, members)?, fetch(context, source, kind.bits == 64));
                let alike =
                    |own: usize| each(teams[own]).filter(move |&lane| values[lane] == values[own]);
                let results = lanewise(|own| alike(own).fold(0u32, |mask, lane| mask | 1 << lane));
                context.warp.registers.set(target, context.lanes, results);
                Ok(())
            })
        }
        "elect" => {
            d.needs_hopper(false)?;
            let is_leader = d.second_target()?;
            plain(move |context| {
                let (leaders, lanes) =
                    (teams(context, members)?.map(u32::trailing_zeros), context.lanes);
                context.warp.registers.set(target, lanes, leaders);
                context.warp.registers.set(
                    is_leader,
                    lanes,
                    lanewise(|lane| leaders[lane] == lane as u32),
                );
                Ok(())
            })
        }
        _ => unknown(),
    }
}

/// For each lane, those that run the instruction with it.
#[inline]
fn teams(context: &Context, members: Slot) -> Result<Lanes> {
    let members = context.warp.registers.row(members);
    let named = (0..LANES).fold(0, |all, lane| all | members[lane] & 1 << lane);
    ensure!(context.lanes & !named == 0, "a lane is not in its own mask");
    Ok(lanewise(|lane| members[lane] & context.lanes))
}

fn shuffle(d: &mut Decoder, target: Slot, members: Slot) -> Result<Run> {
    let mode = d.choice(&["up", "down", "bfly", "idx"]).map_or_else(unknown, Ok)?.as_bytes()[0];
    let [value, offset, limits] =
        [d.source(1, Type::U32)?, d.source(2, Type::U32)?, d.source(3, Type::U32)?];
    let is_in_range = d.second_target()?;
    plain(move |context| {
        let (teams, registers) = (teams(context, members)?, &mut context.warp.registers);
        let (values, offsets, limits) =
            (registers.row(value), registers.get::<i32>(offset), registers.get::<i32>(limits));
        let mut in_range = [false; LANES];
        let sources = lanewise(|lane| {
            let (own, offset, segment) = (lane as i32, offsets[lane] & 31, limits[lane] >> 8 & 31);
            let limit = own & segment | limits[lane] & 31 & !segment;
            let wanted = match mode {
                b'u' => own - offset,
                b'd' => own + offset,
                b'b' => own ^ offset,
                _ => own & segment | offset & !segment,
            };
            in_range[lane] = if mode == b'u' { wanted >= limit } else { wanted <= limit };
            (if in_range[lane] { wanted } else { own }) as u32 % 32
        });
        // What comes from a lane that takes no part is undefined, and so is NaN here.
        let results = lanewise(|lane| {
            if teams[lane] >> sources[lane] & 1 != 0 {
                values[sources[lane] as usize % LANES]
            } else {
                u32::MAX
            }
        });
        registers.set(target, context.lanes, results);
        registers.set(is_in_range, context.lanes, in_range);
        Ok(())
    })
}
