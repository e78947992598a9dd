//! `ld` and `st`.

use super::{
    decoder::{Address, Decoder, nothing, run, unknown},
    layout::Register,
    moves::{fetch, store},
};
use crate::{
    Result,
    machine::{Context, Flow, LANES, Manner, Order, Run, Space, each, lanewise},
    ptx::Type,
};

/// Each lane's bytes, in words.
type Words = [[[u8; 4]; 4]; LANES];

struct Transfer {
    address: Address,
    element: Type,
    registers: Vec<Register>,
    order: Order,
}

/// Takes the modifiers. An order within a block says nothing that its barriers do not.
pub(super) fn order(d: &mut Decoder) -> Order {
    let (name, is_wide) =
        (d.choice(&["volatile", "cv", "relaxed", "acquire", "release", "acq_rel"]), !d.flag("cta"));
    d.skip_hints();
    Order {
        manner: if name.is_some() { Manner::Strong } else { Manner::Plain },
        acquires: is_wide && matches!(name, Some("acquire" | "acq_rel")),
        releases: is_wide && matches!(name, Some("release" | "acq_rel")),
    }
}

pub(super) fn decode(d: &mut Decoder) -> Result<Run> {
    let (order, space) = (order(d), d.space());
    if matches!(d.name, "prefetch" | "createpolicy") {
        d.choice(&["L1", "L2", "tensormap", "fractional"]);
        return nothing();
    }
    d.choice(&["v2", "v4"]);
    let (element, stores) = (d.kind(0)?, d.name == "st");
    let values = d.list(usize::from(stores))?.iter();
    let registers =
        values.map(|value| if stores { d.read(value, element) } else { d.written(value) });
    let registers = registers.collect::<Result<Vec<_>>>()?;
    let size = registers.len() * element.bytes();
    let transfer =
        Transfer { address: d.address(usize::from(!stores), space)?, element, registers, order };
    macro_rules! by_size {
        ($($size:literal)*) => {
            match size {
                $($size if stores => run(move |context| transfer.store::<$size>(context)),
                $size => run(move |context| transfer.load::<$size>(context)),)*
                _ => unknown(),
            }
        };
    }
    by_size!(1 2 4 8 16)
}

impl Transfer {
    fn load<const SIZE: usize>(&self, context: &mut Context) -> Result<Flow> {
        let (addresses, mut words) = (self.address.get(context), Words::default());
        // The first lane is often the writer, so the last is the likelier to race with it.
        let last = context.lanes.ilog2() as usize;
        let is_uniform =
            addresses.iter().fold(true, |all, &address| all & (address == addresses[last]));
        if is_uniform && Space::of(addresses[last]).0 != Space::Local {
            words[0].as_flattened_mut()[..SIZE].copy_from_slice(context.read(
                last,
                addresses[last],
                SIZE,
                self.order.manner,
            )?);
            words = [words[0]; LANES];
        } else {
            for lane in each(context.lanes) {
                words[lane].as_flattened_mut()[..SIZE].copy_from_slice(context.read(
                    lane,
                    addresses[lane],
                    SIZE,
                    self.order.manner,
                )?);
            }
            context.count_conflicts(&addresses, context.lanes, SIZE);
        }
        self.unpack(context, &words);
        if self.order.manner == Manner::Plain {
            return Ok(Flow::Next);
        }
        context.synchronise(&addresses, self.order, true, false);
        Ok(Flow::Polled)
    }

    #[inline(never)]
    fn unpack(&self, context: &mut Context, words: &Words) {
        let word = |lane: usize, index: usize| u32::from_le_bytes(words[lane][index % 4]);
        for (index, register) in self.registers.iter().enumerate() {
            let offset = index * self.element.bytes();
            if self.element.bytes() == 4 && !register.is_wide {
                context.warp.registers.set(
                    register.slot,
                    context.lanes,
                    lanewise(|lane| word(lane, index)),
                );
            } else {
                let pair = |lane| {
                    u64::from(word(lane, offset / 4 + 1)) << 32 | u64::from(word(lane, offset / 4))
                };
                let values = lanewise(|lane| self.element.extend(pair(lane) >> (offset % 4 * 8)));
                store(context, register.slot, register.is_wide, values);
            }
        }
    }

    fn store<const SIZE: usize>(&self, context: &mut Context) -> Result<Flow> {
        let (addresses, words) = (self.address.get(context), self.pack(context));
        for lane in each(context.lanes) {
            context.write(
                lane,
                addresses[lane],
                &words[lane].as_flattened()[..SIZE],
                self.order.manner,
            )?;
        }
        context.count_conflicts(&addresses, context.lanes, SIZE);
        if self.order.manner != Manner::Plain {
            context.synchronise(&addresses, self.order, false, true);
        }
        match Space::of(addresses[context.lanes.trailing_zeros() as usize]).0 {
            Space::Local => {}
            space => context.note_change(space == Space::Global),
        }
        Ok(Flow::Next)
    }

    #[inline(never)]
    fn pack(&self, context: &Context) -> Words {
        let (mut words, size) = (Words::default(), self.element.bytes());
        for (index, register) in self.registers.iter().enumerate() {
            if size == 4 {
                let row = context.warp.registers.row(register.slot);
                (0..LANES).for_each(|lane| words[lane][index % 4] = row[lane].to_le_bytes());
                continue;
            }
            let values = fetch(context, register.slot, size == 8);
            for lane in each(context.lanes) {
                words[lane].as_flattened_mut()[index * size..][..size]
                    .copy_from_slice(&values[lane].to_le_bytes()[..size]);
            }
        }
        words
    }
}
