//! Who last used each 16 bytes of global memory within a launch, which finds races in any schedule.

use super::clock::{Access, Stamp};
use crate::Result;

const GRANULE: usize = 16;

/// How an instruction uses global memory.
#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) enum Manner {
    #[default]
    Plain,
    /// Atomic, volatile or with a memory order. Two of these do not race.
    Strong,
    /// An atomic sum of floats, whose bits depend on the order.
    Sum,
}

#[derive(Clone, Copy, Default)]
struct Use {
    stamp: Stamp,
    /// A bit for each byte.
    bytes: u16,
    manner: Manner,
}

/// Of two readers that are in no order, at least one is not the next writer.
#[derive(Clone, Copy, Default)]
struct Granule {
    reads: [Use; 2],
    write: Use,
}

/// That of one allocation. Its pages come into being when they are first used.
pub(super) struct History(Vec<Option<Box<[Granule; PAGE]>>>);

/// In granules.
const PAGE: usize = 256;

impl Use {
    #[inline(always)]
    fn is_unordered(&self, bytes: u16, access: Access) -> bool {
        self.bytes & bytes != 0 && !access.follows(self.stamp)
    }

    #[cold]
    fn race(&self, offset: usize, access: Access, [own, other]: [&str; 2]) -> String {
        let (agent, rival) = (access.agent, self.stamp);
        format!(
            "a race in global memory: {agent} {own} byte {offset} of an allocation, which {rival} {other}"
        )
    }
}

impl History {
    pub(super) fn new(size: usize) -> Self {
        Self(vec![None; size.div_ceil(GRANULE * PAGE)])
    }

    /// Checks and notes a use of bytes within one granule. `writes` says whether it changes them, if
    /// it is a write. Gives whether it is a sum that is in no fixed order with the one before.
    #[inline(always)]
    pub(super) fn note(
        &mut self,
        offset: usize,
        size: usize,
        writes: Option<bool>,
        manner: Manner,
        access: Access,
    ) -> Result<bool> {
        let bytes = (((1u32 << size.min(GRANULE)) - 1) << (offset % GRANULE)) as u16;
        let page = self.0[offset / GRANULE / PAGE].get_or_insert_with(blank_page);
        let Granule { reads, write } = &mut page[offset / GRANULE % PAGE];
        let races = |old: &Use| manner == Manner::Plain || old.manner == Manner::Plain;
        let is_unordered = write.is_unordered(bytes, access);
        // Several warps may store the same value, as to a flag.
        if is_unordered && races(write) && (writes != Some(false) || manner != write.manner) {
            return Err(write.race(
                offset,
                access,
                [if writes.is_some() { "writes" } else { "reads" }, "writes"],
            ));
        }
        let stamp = access.stamp();
        let old = if writes.is_some() {
            if let Some(read) =
                reads.iter().find(|read| races(read) && read.is_unordered(bytes, access))
            {
                return Err(read.race(offset, access, ["writes", "reads"]));
            }
            write
        } else {
            if reads[0].is_unordered(u16::MAX, access) {
                reads[1] = reads[0];
            }
            &mut reads[0]
        };
        let continues = (old.stamp, old.manner) == (stamp, manner);
        *old = Use { stamp, bytes: bytes | if continues { old.bytes } else { 0 }, manner };
        Ok(is_unordered && manner == Manner::Sum)
    }
}

#[cold]
fn blank_page() -> Box<[Granule; PAGE]> {
    Box::new([Default::default(); PAGE])
}
