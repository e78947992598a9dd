//! Vector clocks, which say what happened before what within a block.

use std::fmt;

pub(super) const WARPS: usize = 32;
const PRODUCTS: usize = WARPS;
const STORES: usize = PRODUCTS + WARPS / 4;
const MBARRIERS: usize = STORES + WARPS;
pub(super) const AGENTS: usize = 128;

/// Something that uses shared memory at its own pace, and has a time of its own.
#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) struct Agent(pub(super) u8);

#[derive(Clone)]
pub(crate) struct Clock {
    /// By agent, the latest of its times that is known to be past.
    seen: [u32; AGENTS],
    /// By warp, the latest whose writes a proxy fence has since shown to TMA and `wgmma`.
    fenced: [u32; WARPS],
}

/// Who uses shared memory, when, and after what.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub(super) agent: Agent,
    pub(super) time: u32,
    pub(super) clock: &'a Clock,
}

impl Agent {
    /// Its time counts its arrivals and fences.
    pub(super) fn warp(warp: usize) -> Self {
        Self(warp as u8)
    }

    /// The `wgmma` of this warp's warpgroup. Its time counts their groups.
    pub(super) fn products(warp: usize) -> Self {
        Self((PRODUCTS + warp / 4) as u8)
    }

    /// This warp's bulk copies out of shared memory. Its time counts their groups.
    pub(super) fn stores(warp: usize) -> Self {
        Self((STORES + warp) as u8)
    }

    /// The bulk copies that report to the mbarrier of this number. Its time counts phases.
    pub(super) fn mbarrier(number: usize) -> Option<Self> {
        (MBARRIERS + number < AGENTS).then_some(Self((MBARRIERS + number) as u8))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        usize::from(self.0) % AGENTS
    }

    #[inline]
    pub(super) fn is_warp(self) -> bool {
        self.index() < WARPS
    }
}

impl fmt::Display for Agent {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.index() {
            warp @ ..PRODUCTS => write!(out, "warp {warp}"),
            index @ ..STORES => write!(out, "the wgmma of warpgroup {}", index - PRODUCTS),
            index @ ..MBARRIERS => write!(out, "a bulk store of warp {}", index - STORES),
            _ => write!(out, "a bulk load"),
        }
    }
}

impl Clock {
    pub(super) const START: Self = Self { seen: [0; AGENTS], fenced: [0; WARPS] };

    #[inline]
    pub(super) fn time(&self, agent: Agent) -> u32 {
        self.seen[agent.index()]
    }

    pub(super) fn learn(&mut self, agent: Agent, time: u32) {
        self.seen[agent.index()] = time.max(self.time(agent));
    }

    pub(super) fn tick(&mut self, agent: Agent) {
        self.seen[agent.index()] += 1;
    }

    pub(super) fn join(&mut self, other: &Self) {
        self.seen.iter_mut().zip(&other.seen).for_each(|(own, &other)| *own = other.max(*own));
        self.fenced.iter_mut().zip(&other.fenced).for_each(|(own, &other)| *own = other.max(*own));
    }

    pub(super) fn fence(&mut self, own: Agent) {
        self.fenced.copy_from_slice(&self.seen[..WARPS]);
        self.tick(own);
    }

    /// An access by the warp that has this clock.
    #[inline]
    pub(super) fn now(&self, warp: usize) -> Access<'_> {
        let agent = Agent::warp(warp);
        Access { agent, time: self.time(agent), clock: self }
    }
}

impl Access<'_> {
    /// Whether it sees what `writer` wrote at that time.
    #[inline]
    pub(super) fn sees(&self, writer: Agent, time: u32) -> bool {
        match writer.is_warp() && !self.agent.is_warp() {
            true => time <= self.clock.fenced[writer.index() % WARPS],
            false => time <= self.clock.time(writer),
        }
    }
}
