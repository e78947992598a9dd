//! Vector clocks, which say what happened before what within a launch.

use std::{collections::BTreeMap, fmt, rc::Rc};

use super::ALL;

pub(super) const WARPS: usize = 32;
const PRODUCTS: usize = WARPS;
const STORES: usize = PRODUCTS + WARPS / 4;
const MBARRIERS: usize = STORES + WARPS;
/// Those that may use shared memory.
pub(super) const AGENTS: usize = 128;
const LANDINGS: usize = AGENTS;

/// By agent, the latest of its times that is known to be past.
type Times = [u32; LANDINGS + WARPS];

/// Something in a block that uses memory at its own pace, and has a time of its own.
#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) struct Agent(pub(super) u8);

#[derive(Clone)]
pub(crate) struct Clock {
    block: u32,
    seen: Times,
    /// By warp, the latest whose writes a proxy fence has since shown to TMA and `wgmma`.
    fenced: [u32; WARPS],
    heard: Tidings,
    /// What earlier fences have made visible to other blocks, which a strong store then tells them.
    pub(super) published: Tidings,
}

/// By block, what is known through global memory. Clocks share it, so that a barrier seldom copies it.
#[derive(Clone, Default)]
pub(super) struct Tidings(Option<Rc<BTreeMap<u32, Rc<Times>>>>);

/// A moment in a launch.
#[derive(Clone, Copy, PartialEq, Default)]
pub(super) struct Stamp {
    block: u32,
    time: u32,
    agent: Agent,
}

/// Who uses memory, when, and after what.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub(super) agent: Agent,
    pub(super) time: u32,
    pub(super) clock: &'a Clock,
    /// The lane that does it, or all where they act as one.
    pub(super) lanes: u32,
}

impl Agent {
    /// Its time counts its barriers and fences.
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

    /// The same copies, as they write global memory, which is later.
    pub(super) fn landings(warp: usize) -> Self {
        Self((LANDINGS + warp) as u8)
    }

    /// The bulk copies that report to the mbarrier of this number. Its time counts phases.
    pub(super) fn mbarrier(number: usize) -> Option<Self> {
        (MBARRIERS + number < AGENTS).then_some(Self((MBARRIERS + number) as u8))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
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
            ..LANDINGS => write!(out, "a bulk load"),
            index => write!(out, "a bulk store of warp {}", index - LANDINGS),
        }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} of block {}", self.agent, self.block)
    }
}

fn raise(own: &mut [u32], other: &[u32]) {
    own.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}

impl Tidings {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn join(&mut self, other: &Self) {
        let Some(other) = &other.0 else { return };
        let own = self.0.get_or_insert_with(|| other.clone());
        let covers = |a: &BTreeMap<u32, Rc<Times>>, (block, times): (&u32, &Rc<Times>)| {
            a.get(block).is_some_and(|known| {
                Rc::ptr_eq(known, times) || known.iter().zip(&**times).all(|(a, b)| a >= b)
            })
        };
        if Rc::ptr_eq(own, other) || own.iter().all(|entry| covers(other, entry)) {
            *own = other.clone();
            return;
        }
        for (block, times) in other.iter() {
            if !covers(own, (block, times)) {
                let known = Rc::make_mut(own).entry(*block).or_insert_with(|| times.clone());
                if !Rc::ptr_eq(known, times) {
                    raise(&mut Rc::make_mut(known)[..], &**times);
                }
            }
        }
    }
}

impl Clock {
    pub(super) const START: Self = Self {
        block: 0,
        seen: [0; LANDINGS + WARPS],
        fenced: [0; WARPS],
        heard: Tidings(None),
        published: Tidings(None),
    };

    pub(super) fn new(block: u32, warp: usize) -> Self {
        let mut clock = Self { block, ..Self::START };
        clock.tick(Agent::warp(warp));
        clock
    }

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
        raise(&mut self.seen, &other.seen);
        raise(&mut self.fenced, &other.fenced);
        self.hear(&other.heard);
        self.published.join(&other.published);
    }

    pub(super) fn hear(&mut self, tidings: &Tidings) {
        self.heard.join(tidings);
    }

    /// All that it knows, for another block.
    pub(super) fn tidings(&self) -> Tidings {
        let mut all = Tidings(Some(Rc::new([(self.block, Rc::new(self.seen))].into())));
        all.join(&self.heard);
        all
    }

    pub(super) fn fence(&mut self, own: Agent) {
        self.fenced.copy_from_slice(&self.seen[..WARPS]);
        self.tick(own);
    }

    /// An access by the warp that has this clock.
    #[inline]
    pub(super) fn now(&self, warp: usize) -> Access<'_> {
        let agent = Agent::warp(warp);
        Access { agent, time: self.time(agent), clock: self, lanes: ALL }
    }

    /// An access by one of its lanes.
    #[inline]
    pub(super) fn now_in(&self, warp: usize, lane: usize) -> Access<'_> {
        Access { lanes: 1 << lane, ..self.now(warp) }
    }
}

impl Access<'_> {
    #[inline]
    pub(super) fn stamp(&self) -> Stamp {
        Stamp { block: self.clock.block, time: self.time, agent: self.agent }
    }

    #[inline]
    pub(super) fn follows(&self, Stamp { block, time, agent }: Stamp) -> bool {
        let heard = || self.clock.heard.0.as_ref()?.get(&block);
        block == self.clock.block && time <= self.clock.time(agent)
            || heard().is_some_and(|times| time <= times[agent.index()])
    }

    /// Whether it sees what `writer` wrote at that time.
    #[inline]
    pub(super) fn sees(&self, writer: Agent, time: u32) -> bool {
        match writer.is_warp() && !self.agent.is_warp() {
            true => time <= self.clock.fenced[writer.index() % WARPS],
            false => time <= self.clock.time(writer),
        }
    }
}
