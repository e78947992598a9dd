//! Releases and acquires, by which a warp learns what warps of other blocks have done.

use std::mem;

use super::{
    Context, LANES, Manner, Space,
    clock::{Agent, Tidings},
    each,
};

/// What the modifiers of a load, a store or an atomic say.
#[derive(Clone, Copy, Default)]
pub(crate) struct Order {
    pub(crate) manner: Manner,
    pub(crate) acquires: bool,
    pub(crate) releases: bool,
}

impl Context<'_> {
    fn tidings(&mut self) -> Tidings {
        let clock = &mut self.block.clocks[self.warp.index];
        let tidings = clock.tidings();
        clock.tick(Agent::warp(self.warp.index));
        tidings
    }

    /// One that other blocks can rely on. With it, a strong load acquires and a strong store releases.
    pub(crate) fn fence(&mut self) {
        self.block.clocks[self.warp.index].hear(&mem::take(&mut self.warp.observed));
        self.block.clocks[self.warp.index].published = self.tidings();
    }

    /// Follows a strong access that reads, writes, or does both.
    pub(crate) fn synchronise(
        &mut self,
        addresses: &[u64; LANES],
        order: Order,
        reads: bool,
        writes: bool,
    ) {
        let mut places = Vec::from_iter(each(self.lanes).map(|lane| addresses[lane]));
        places.dedup();
        places.retain(|&address| Space::of(address).0 == Space::Global);
        if reads {
            for heard in places.iter().filter_map(|place| self.grid.releases.get(place)) {
                match order.acquires {
                    true => self.block.clocks[self.warp.index].hear(heard),
                    false => self.warp.observed.join(heard),
                }
            }
        }
        if writes {
            let told = if order.releases {
                self.tidings()
            } else {
                self.block.clocks[self.warp.index].published.clone()
            };
            for place in places {
                // An atomic passes on what earlier releases have left there, and a store does not.
                let mut all =
                    self.grid.releases.remove(&place).filter(|_| reads).unwrap_or_default();
                all.join(&told);
                self.grid.releases.extend((!all.is_empty()).then_some((place, all)));
            }
        }
    }
}
