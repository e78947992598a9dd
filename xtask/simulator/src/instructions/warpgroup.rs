//! `wgmma`. Each warp makes its own 16 rows, as if by `ldmatrix` and `mma`.

use super::{
    decoder::{Decoder, plain, run, unknown},
    matrices::{Factor, check_whole, transpose},
};
use crate::{
    Result,
    machine::{ALL, Agent, Context, Flow, LANES, Lanes, Run, Slot, swizzled},
    ptx::{Kind, Operand, Type},
};

/// A factor in shared memory, as its descriptor has it. All numbers are in bytes.
struct Tile {
    start: usize,
    leading: usize,
    stride: usize,
    swizzle: usize,
    /// Whether M or N, and not K, runs along its 16-byte rows.
    is_transposed: bool,
    reader: (Agent, u32),
}

impl Tile {
    /// `size` is its M or N.
    fn new(
        context: &mut Context,
        name: char,
        slot: Slot,
        is_transposed: bool,
        size: usize,
        reader: (Agent, u32),
    ) -> Result<Self> {
        let descriptors = context.warp.registers.get::<u64>(slot);
        let bits = descriptors[0];
        ensure!(descriptors == [bits; LANES], "the lanes have different descriptors");
        ensure!(bits >> 49 & 7 == 0, "a descriptor with a base offset is not simulated");
        let field = |shift: u32| (bits >> shift & 0x3fff) as usize * 16;
        let (start, swizzle) = (field(0), [0, 128, 64, 32][(bits >> 62) as usize]);
        ensure!(swizzle > 0, "a tile with no swizzle is not simulated");
        ensure!(start % (8 * swizzle) < 128, "a tile at {start} is misaligned for its swizzle");
        let has_panels = is_transposed && 2 * size > swizzle;
        context.note_form([name as usize, swizzle], || {
            let major = if is_transposed { "MN" } else { "K" };
            let panels = if has_panels { ", in several panels" } else { "" };
            format!("wgmma's {name} is {major}-major, swizzle {swizzle}{panels}")
        });
        Ok(Self { start, leading: field(16), stride: field(32), swizzle, is_transposed, reader })
    }

    /// The matrix of 8 by 8 that is number `outer` along M or N, and number `inner` along K.
    #[inline]
    fn matrix(&self, context: &mut Context, outer: usize, inner: usize) -> Result<Lanes> {
        let &Self { leading, stride, swizzle, .. } = self;
        let offset = match self.is_transposed {
            false => outer * stride + inner * 16,
            true => {
                ((outer * 16) >> swizzle.ilog2()) * leading
                    + ((outer * 16) & (swizzle - 1))
                    + inner * stride
            }
        };
        let rows =
            std::array::from_fn(|row| swizzled(self.start + offset + row * swizzle, swizzle));
        let matrix = context.read_matrix(&rows, Some(self.reader))?;
        Ok(if self.is_transposed { transpose(&matrix) } else { matrix })
    }
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    d.needs_hopper(true)?;
    d.gather(None)?;
    match d.choice(&["mma_async", "fence", "commit_group", "wait_group"]) {
        Some("mma_async") => product(d),
        Some("fence") => plain(|context| {
            context.fence_products();
            check_whole(context)
        }),
        Some("commit_group") => plain(|context| {
            context.commit_products();
            check_whole(context)
        }),
        Some(_) => {
            let open = d.integer(0)?;
            run(move |context| {
                Ok(if context.wait_for_products(open) { Flow::Next } else { Flow::Blocked })
            })
        }
        None => unknown(),
    }
}

fn product(d: &mut Decoder) -> Result<Run> {
    let (kind, sums) = (d.kind(1)?.kind, d.targets(0)?);
    let columns = 2 * sums.len();
    if !(matches!(kind, Kind::F16 | Kind::Bf16)
        && d.kind(0)? == Type::F32
        && d.flag(&format!("m64n{columns}k16")))
    {
        return unknown();
    }
    let is_in_registers = matches!(d.operand(1)?, Operand::List(_));
    let (first, second) = (d.sources(1, Type::U64)?, d.source(2, Type::U64)?);
    ensure!(
        first.len() == if is_in_registers { 4 } else { 1 },
        "the first factor has the wrong size"
    );
    let adds = d.source(3, Type::PREDICATE)?;
    ensure!([d.integer(4)?, d.integer(5)?] == [1, 1], "negated factors are not simulated");
    let transposed = match is_in_registers {
        true => [0, d.integer(6)?],
        false => [d.integer(6)?, d.integer(7)?],
    };
    plain(move |context| {
        check_whole(context)?;
        let reader = context.begin_product(&sums, if is_in_registers { &first } else { &[] })?;
        let mut matrices = [[0; LANES]; 4];
        if is_in_registers {
            context.note_form([0; 2], || "wgmma's A is in registers".into());
            matrices = [0, 1, 2, 3].map(|index| *context.warp.registers.row(first[index]));
        } else {
            let tile = Tile::new(context, 'A', first[0], transposed[0] != 0, 64, reader)?;
            for (index, matrix) in matrices.iter_mut().enumerate() {
                *matrix =
                    tile.matrix(context, context.warp.index % 4 * 2 + index % 2, index / 2)?;
            }
        }
        let factor = Factor::new(kind, matrices.each_ref());
        let tile = Tile::new(context, 'B', second, transposed[1] != 0, columns, reader)?;
        let adds = context.warp.registers.mask(adds);
        ensure!(adds == 0 || adds == ALL, "the lanes disagree on whether to add to the sums");
        for (outer, slots) in sums.as_chunks::<4>().0.iter().enumerate() {
            let second = [tile.matrix(context, outer, 0)?, tile.matrix(context, outer, 1)?];
            let registers = &mut context.warp.registers;
            let mut sums =
                if adds == 0 { [[0; LANES]; 4] } else { slots.map(|slot| *registers.row(slot)) };
            factor.multiply(second.each_ref(), &mut sums);
            (0..4).for_each(|index| registers.set(slots[index], ALL, sums[index]));
        }
        Ok(())
    })
}
