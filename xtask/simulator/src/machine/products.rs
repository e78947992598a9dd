//! The `wgmma` in flight. Each is computed when it is issued, and until its wait nothing may touch its
//! registers or overwrite its tiles, so the moment at which it would really end makes no difference.

use super::{Agent, Context, Slot};
use crate::Result;

/// What an instruction does to registers that some `wgmma` uses.
pub(crate) enum Watch {
    /// Compilers write these freely, and `ptxas` gives both ends the same register.
    Move {
        target: Slot,
        source: Option<Slot>,
    },
    Use {
        reads: Vec<Slot>,
        writes: Vec<Slot>,
    },
}

#[derive(Clone, Copy, Default)]
struct Mark {
    /// The group that writes the register.
    result_of: u32,
    /// The group that reads it.
    operand_of: u32,
    /// The fence that must come before a `wgmma` may use it.
    fence: u32,
}

/// A warp's own.
#[derive(Default)]
pub(super) struct Products {
    /// By slot.
    marks: Vec<Mark>,
    fences: u32,
    groups_done: u32,
}

impl Products {
    fn mark(&mut self, slot: Slot) -> &mut Mark {
        if slot >= self.marks.len() {
            self.marks.resize(slot + 1, Mark::default());
        }
        &mut self.marks[slot]
    }

    pub(super) fn check(&mut self, watch: &Watch) -> Result<()> {
        let (done, fence) = (self.groups_done, self.fences + 1);
        match watch {
            &Watch::Move { target, source } => {
                *self.mark(target) = source.map(|source| *self.mark(source)).unwrap_or_default();
            }
            Watch::Use { reads, writes } => {
                for &slot in reads.iter().chain(writes) {
                    ensure!(
                        self.mark(slot).result_of <= done,
                        "an accumulator is touched in flight"
                    );
                }
                for &slot in writes {
                    ensure!(
                        self.mark(slot).operand_of <= done,
                        "an operand is overwritten in flight"
                    );
                    self.mark(slot).fence = fence;
                }
            }
        }
        Ok(())
    }
}

impl Context<'_> {
    pub(crate) fn fence_products(&mut self) {
        self.warp.products.fences += 1;
    }

    /// Gives who reads its tiles, and at what time.
    pub(crate) fn begin_product(
        &mut self,
        sums: &[Slot],
        operands: &[Slot],
    ) -> Result<(Agent, u32)> {
        let (group, products) =
            (self.block.product_groups[self.warp.index] + 1, &mut self.warp.products);
        ensure!(self.warp.index | 3 < self.block.clocks.len(), "the warpgroup is not whole");
        for &slot in sums.iter().chain(operands) {
            ensure!(products.mark(slot).fence.max(1) <= products.fences, "a missing `wgmma.fence`");
        }
        for &slot in operands {
            ensure!(
                products.mark(slot).result_of <= products.groups_done,
                "an accumulator is touched in flight"
            );
            products.mark(slot).operand_of = group;
        }
        sums.iter().for_each(|&slot| products.mark(slot).result_of = group);
        Ok((Agent::products(self.warp.index), group))
    }

    pub(crate) fn commit_products(&mut self) {
        self.block.product_groups[self.warp.index] += 1;
        self.block.changes += 1;
    }

    /// Whether all but the latest `open` groups are done, for which the whole warpgroup must issue them.
    pub(crate) fn wait_for_products(&mut self, open: u32) -> bool {
        let (warp, groups) = (self.warp.index, &self.block.product_groups);
        let done = groups[warp].saturating_sub(open).max(self.warp.products.groups_done);
        let is_done = groups[warp & !3..][..4].iter().all(|&committed| committed >= done);
        if is_done {
            self.warp.products.groups_done = done;
            self.block.clocks[warp].learn(Agent::products(warp), done);
        }
        is_done
    }
}
