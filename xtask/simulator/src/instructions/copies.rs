//! `cp.async`, and the bulk copies and reductions of the tensor memory accelerator.

use super::{
    atomics::{Reduction, replace},
    decoder::{Address, Decoder, nothing, plain, unknown},
};
use crate::{
    Result,
    machine::{Context, LANES, Manner, Piece, Run, Slot, Space, TensorMap, each},
    ptx::{Operand, Type},
};

/// The end of a bulk copy that is in global memory.
enum Far {
    Bytes { address: Address, size: Slot, element: Option<Type> },
    Tile { map: Address, corner: Vec<Slot> },
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    ensure!(d.flag("async"), "this instruction is not simulated");
    d.skip_hints();
    let is_bulk = d.flag("bulk");
    if is_bulk {
        d.needs_hopper(false)?;
    }
    match d.choice(&["commit_group", "wait_group", "wait_all"]) {
        None if is_bulk => bulk(d),
        None => per_thread(d),
        Some("commit_group") => plain(move |context| {
            if is_bulk {
                context.commit_stores()
            } else {
                context.commit_copies()
            };
            Ok(())
        }),
        Some("wait_all") => plain(|context| {
            context.commit_copies();
            context.wait_for_copies(0)
        }),
        Some(_) if is_bulk => {
            let (open, landed) = (d.integer(0)?, !d.flag("read"));
            plain(move |context| context.wait_for_stores(open, landed))
        }
        Some(_) => {
            let open = d.integer(0)?;
            plain(move |context| context.wait_for_copies(open))
        }
    }
}

fn per_thread(d: &mut Decoder) -> Result<Run> {
    let (to, from) = (d.space(), d.space());
    let (target, source, size) = (d.address(0, to)?, d.address(1, from)?, d.integer(2)? as usize);
    ensure!(to == Space::Shared && matches!(size, 4 | 8 | 16), "no such copy exists");
    let valid = if d.count() > 3 { 3 } else { 2 };
    ensure!(!d.is_predicate(valid), "a predicate in place of the source's size is not simulated");
    let valid = d.source(valid, Type::U32)?;
    plain(move |context| {
        let (targets, sources, valid) =
            (target.get(context), source.get(context), context.warp.registers.row(valid));
        let piece = |lane: usize| Piece {
            shared: Space::of(targets[lane]).1,
            global: sources[lane],
            valid: valid[lane] as usize,
        };
        let pieces: [Piece; LANES] = std::array::from_fn(piece);
        context.copy_async(&pieces, size)?;
        context.count_conflicts(&targets, context.lanes, size);
        Ok(())
    })
}

fn bulk(d: &mut Decoder) -> Result<Run> {
    let (is_tiled, reduces) = (d.flag("tensor"), d.flag("reduce"));
    d.choice(&["1d", "2d", "3d", "4d", "5d"]);
    d.flag("tile");
    if d.flag("prefetch") {
        d.flag("L2");
        d.space();
        return nothing();
    }
    let spaces = [d.space(), d.space()];
    let loads = spaces == [Space::Shared, Space::Global]
        && !reduces
        && d.flag("mbarrier::complete_tx::bytes");
    let stores = spaces == [Space::Global, Space::Shared] && d.flag("bulk_group");
    if !loads && !stores {
        return unknown();
    }
    let (near, index) = (d.address(usize::from(!loads), Space::Shared)?, usize::from(loads));
    let address = d.address(index, Space::Global)?;
    let far = match d.operand(index)? {
        Operand::Address(parts) if is_tiled => {
            let [_, Operand::List(corner)] = &parts[..] else { return unknown() };
            let corner =
                corner.iter().map(|at| Ok(d.read(at, Type::U32)?.slot)).collect::<Result<_>>()?;
            Far::Tile { map: address, corner }
        }
        _ => Far::Bytes { address, size: d.source(2, Type::U32)?, element: d.kind(0).ok() },
    };
    let mbarrier =
        loads.then(|| d.address(if is_tiled { 2 } else { 3 }, Space::Shared)).transpose()?;
    let reduction = if reduces { Some(Reduction::take(d).map_or_else(unknown, Ok)?) } else { None };
    plain(move |context| {
        for lane in each(context.lanes) {
            let (pieces, element) =
                far.pieces(context, lane, Space::shared(near.get(context)[lane])?)?;
            if let Some(mbarrier) = mbarrier {
                context.load_in_bulk(pieces, Space::shared(mbarrier.get(context)[lane])?)?;
                continue;
            }
            let combine = move |old: &mut [u8], new: &[u8]| {
                let Some((reduction, element)) = reduction.zip(element) else {
                    return old.copy_from_slice(new);
                };
                for (old, new) in old.chunks_mut(element.bytes()).zip(new.chunks(element.bytes())) {
                    let new = new.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
                    replace(old, |old| reduction.apply(element, old, new));
                }
            };
            let manner = reduction
                .zip(element)
                .map_or(Manner::Plain, |(reduction, kind)| reduction.manner(kind));
            context.store_in_bulk(lane, &pieces, manner, Box::new(combine))?;
        }
        Ok(())
    })
}

impl Far {
    /// With the type of the elements, if they have one.
    fn pieces(
        &self,
        context: &mut Context,
        lane: usize,
        shared: usize,
    ) -> Result<(Vec<Piece>, Option<Type>)> {
        match self {
            Self::Bytes { address, size, element } => {
                let (global, size) =
                    (address.get(context)[lane], context.warp.registers.row(*size)[lane] as usize);
                ensure!(
                    (global as usize | shared | size).is_multiple_of(16),
                    "a bulk copy is misaligned"
                );
                ensure!(size < 1 << 20, "a bulk copy of {size} bytes is out of bounds");
                let piece = |offset| Piece {
                    shared: shared + offset,
                    global: global + offset as u64,
                    valid: 16,
                };
                Ok(((0..size).step_by(16).map(piece).collect(), *element))
            }
            Self::Tile { map, corner } => {
                let map = map.get(context)[lane];
                let is_reachable = !matches!(Space::of(map).0, Space::Local | Space::Shared);
                ensure!(
                    is_reachable,
                    "a tensor map must be global, constant or a `__grid_constant__`"
                );
                let map = TensorMap::decode(context.read(lane, map, 64, Manner::Plain)?)?;
                let (size, swizzle) = (map.element.bytes(), map.swizzle);
                context.note_form([size, swizzle], || {
                    format!("a tensor map of {size}-byte elements, swizzle {swizzle}")
                });
                let corner = Vec::from_iter(
                    corner.iter().map(|&slot| context.warp.registers.row(slot)[lane] as i32),
                );
                Ok((map.pieces(&corner, shared)?, Some(map.element)))
            }
        }
    }
}
