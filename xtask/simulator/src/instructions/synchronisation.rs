//! Barriers and fences.

use super::{
    decoder::{Decoder, nothing, plain, run, unknown},
    moves::store,
};
use crate::{
    Result,
    machine::{Flow, LANES, Manner, Run, Space, Tally, each},
    ptx::Type,
};

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let name = d.name;
    match name {
        "bar" if d.flag("warp") => {
            d.gather(Some(0))?;
            plain(|context| {
                context.synchronise_lanes();
                Ok(())
            })
        }
        "bar" | "barrier" => barrier(d),
        "mbarrier" => mbarrier(d),
        "setmaxnreg" => {
            d.needs_hopper(true)?;
            d.gather(None)?;
            let (raises, count) = (d.choice(&["inc", "dec"]) == Some("inc"), d.integer(0)?);
            ensure!(
                (24..=256).contains(&count) && count % 8 == 0,
                "no thread has {count} registers"
            );
            run(move |context| {
                Ok(if context.set_registers(count, raises)? { Flow::Next } else { Flow::Blocked })
            })
        }
        _ => fence(d),
    }
}

fn fence(d: &mut Decoder) -> Result<Run> {
    let is_wide = d.choice(&["gl", "gpu", "sys"]).is_some();
    d.skip_hints();
    let is_of_proxy = d.flag("proxy");
    if is_wide && !is_of_proxy {
        return plain(|context| {
            context.fence();
            Ok(())
        });
    }
    if is_of_proxy && d.flag("async") {
        d.needs_hopper(false)?;
        if !d.flag("global") {
            d.space();
            return plain(|context| {
                context.fence_proxy();
                Ok(())
            });
        }
    }
    d.choice(&["mbarrier_init", "tensormap::generic"]);
    nothing()
}

fn barrier(d: &mut Decoder) -> Result<Run> {
    d.flag("cta");
    d.gather(None)?;
    let (waits, reduces) = (!d.flag("arrive"), d.flag("red"));
    let verdict: fn(Tally) -> u32 = match d.choice(&["popc", "and", "or"]) {
        Some("popc") => |tally| tally.ayes,
        Some("and") => |tally| (tally.ayes == tally.threads).into(),
        _ => |tally| (tally.ayes > 0).into(),
    };
    let first = usize::from(reduces);
    let number = d.source(first, Type::U32)?;
    let threads =
        (d.count() == 2 + 2 * first).then(|| d.source(first + 1, Type::U32)).transpose()?;
    let (target, predicate) = match reduces {
        true => (d.target()?, d.source(d.count() - 1, Type::PREDICATE)?),
        false => (d.scratch(), d.constant(0)),
    };
    run(move |context| {
        let registers = &context.warp.registers;
        let value = |slot| registers.row(slot)[context.lanes.trailing_zeros() as usize];
        let tally =
            context.barrier(value(number), threads.map(value), registers.mask(predicate), waits)?;
        if let Some(tally) = tally {
            context.warp.registers.set(target, context.lanes, [verdict(tally); LANES]);
        }
        Ok(if waits && tally.is_none() { Flow::Blocked } else { Flow::Next })
    })
}

fn mbarrier(d: &mut Decoder) -> Result<Run> {
    let space = d.space();
    d.skip_hints();
    let operation = d.choice(&["init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"]);
    let has_target = matches!(operation, Some("arrive" | "try_wait" | "test_wait"));
    let first = usize::from(has_target);
    let (target, address) =
        (if has_target { d.target()? } else { d.scratch() }, d.address(first, space)?);
    let value = if d.count() > first + 1 { d.source(first + 1, Type::U32)? } else { d.constant(1) };
    if let Some("try_wait" | "test_wait") = operation {
        // The state that an arrival gives is the number of its phase, so both forms look at a parity.
        d.flag("parity");
        let may_suspend = operation == Some("try_wait");
        return run(move |context| {
            let (addresses, parities) = (address.get(context), *context.warp.registers.row(value));
            let (mut outcomes, mut last) = ([true; LANES], None);
            for lane in each(context.lanes) {
                outcomes[lane] = match last {
                    Some(last)
                        if (addresses[last], parities[last])
                            == (addresses[lane], parities[lane]) =>
                    {
                        outcomes[last]
                    }
                    _ => context.test_phase(Space::shared(addresses[lane])?, parities[lane])?,
                };
                last = Some(lane);
            }
            let fails = outcomes.contains(&false);
            if fails && may_suspend && !context.is_stuck() {
                return Ok(Flow::Blocked);
            }
            context.warp.registers.set(target, context.lanes, outcomes);
            Ok(if fails { Flow::Polled } else { Flow::Next })
        });
    }
    let operation = String::from(operation.map_or_else(unknown, Ok)?);
    let announces = d.flag("expect_tx");
    plain(move |context| {
        let (addresses, values, mut states) =
            (address.get(context), *context.warp.registers.row(value), [0; LANES]);
        for lane in each(context.lanes) {
            let (address, value) = (Space::shared(addresses[lane])?, values[lane]);
            match operation.as_str() {
                "init" => context.initialise_mbarrier(address, value)?,
                "inval" => context.write(lane, addresses[lane], &[u8::MAX; 8], Manner::Plain)?,
                "expect_tx" => drop(context.arrive(address, 0, value)?),
                _ if announces => states[lane] = context.arrive(address, 1, value)?.into(),
                _ => states[lane] = context.arrive(address, value, 0)?.into(),
            }
        }
        store(context, target, true, states);
        Ok(())
    })
}
