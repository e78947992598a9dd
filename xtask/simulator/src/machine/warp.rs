//! A warp, whose lanes go apart at branches and meet again.

use super::{
    ALL, Flow, Kernel, LANES, Preset,
    block::Block,
    clock::Tidings,
    copies::Copies,
    each,
    grid::{Grid, Stop},
    lanewise,
    products::Products,
    registers::Registers,
};
use crate::memory::POISON;

/// A warp that takes so many branches with no pause is taken to be in an endless loop.
const PATIENCE: u32 = 1 << 26;

pub(crate) struct Warp {
    pub(crate) registers: Registers,
    pub(crate) index: usize,
    pub(super) local: Vec<u8>,
    /// No two are at the same step. It has none once it has ended.
    pub(super) paths: Vec<Path>,
    pub(super) is_at_barrier: bool,
    pub(super) register_count: Option<u32>,
    pub(super) copies: Copies,
    pub(super) products: Products,
    /// What its strong loads have seen, and its next fence acquires.
    pub(super) observed: Tidings,
}

/// Lanes that are at the same step.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) step: usize,
    pub(super) lanes: u32,
    /// Whether it has had its turn.
    rests: bool,
}

/// All that an instruction may use.
pub(crate) struct Context<'a> {
    pub(crate) warp: Warp,
    /// Those that run the instruction.
    pub(crate) lanes: u32,
    pub(super) step: usize,
    pub(super) block: &'a mut Block,
    pub(super) grid: &'a mut Grid,
}

impl Warp {
    pub(super) fn new(
        index: usize,
        registers: Option<Registers>,
        corner: [u32; 3],
        grid: &Grid,
    ) -> Self {
        let (Kernel { slots, presets, local, registers: register_count, .. }, launch) =
            (grid.kernel, &grid.launch);
        let mut registers = registers.unwrap_or_else(|| Registers::new(*slots));
        let [width, height, depth] = launch.block;
        for &(slot, preset) in presets {
            let value = |lane: usize| -> u64 {
                let thread = (index * LANES + lane) as u32;
                u64::from(match preset {
                    Preset::Constant(value) => return value,
                    Preset::Thread(axis) => {
                        [thread % width, thread / width % height, thread / width / height][axis]
                    }
                    Preset::Threads(axis) => launch.block[axis],
                    Preset::Block(axis) => corner[axis],
                    Preset::Blocks(axis) => launch.grid[axis],
                    Preset::Carry => 0,
                    Preset::Lane => lane as u32,
                    Preset::Warp => index as u32,
                    Preset::LaneMask([below, own, above]) => {
                        (u32::from(below) * !(ALL << lane))
                            | u32::from(own) << lane
                            | (u32::from(above) * (ALL << lane << 1))
                    }
                    Preset::DynamicShared => launch.shared as u32,
                })
            };
            match preset {
                Preset::Constant(value) => registers.set(slot, ALL, [value; LANES]),
                _ => registers.set(slot, ALL, lanewise(value)),
            }
        }
        let threads = (width * height * depth) as usize - index * LANES;
        Self {
            registers,
            index,
            local: vec![POISON; LANES * local],
            paths: vec![Path {
                step: 0,
                lanes: ALL >> LANES.saturating_sub(threads),
                rests: false,
            }],
            is_at_barrier: false,
            register_count: *register_count,
            copies: Copies::default(),
            products: Products::default(),
            observed: Tidings::default(),
        }
    }

    fn add(&mut self, step: usize, lanes: u32, rests: bool) {
        match self.paths.iter_mut().find(|path| path.step == step) {
            _ if lanes == 0 => {}
            Some(path) => *path = Path { step, lanes: lanes | path.lanes, rests: false },
            None => self.paths.push(Path { step, lanes, rests }),
        }
    }
}

impl Context<'_> {
    /// Runs until each lane has ended, or needs another warp to do something.
    pub(super) fn take_turn(&mut self) -> Result<(), Stop> {
        let steps = &self.grid.kernel.steps;
        self.warp.paths.iter_mut().for_each(|path| path.rests = false);
        for _ in 0..PATIENCE {
            let paths = &mut self.warp.paths;
            let ready = (0..paths.len()).filter(|&index| !paths[index].rests);
            let Some(next) = ready.max_by_key(|&index| steps[paths[index].step].depth) else {
                return Ok(());
            };
            let path = paths.swap_remove(next);
            self.follow(path)?;
        }
        Err(Stop::Fault("an endless loop".into()))
    }

    /// Runs a path up to its next branch, or to where it may meet another.
    fn follow(&mut self, Path { step: mut at, lanes, .. }: Path) -> Result<(), Stop> {
        let kernel = self.grid.kernel;
        let others = self.warp.paths.iter().fold(0, |all, path| all | path.lanes);
        loop {
            let step = &kernel.steps[at];
            let registers = &self.warp.registers;
            self.step = at;
            self.lanes = lanes
                & step.guard.map_or(ALL, |guard| registers.mask(guard.predicate) ^ guard.flip);
            let lacks_lanes =
                |members| each(self.lanes).any(|lane| registers.row(members)[lane] & others != 0);
            let flow = if self.lanes == 0 {
                Flow::Next
            } else if others != 0 && step.members.is_some_and(lacks_lanes) {
                Flow::Blocked
            } else {
                if let Some(watch) = &step.watch {
                    self.warp.products.check(watch).map_err(Stop::Fault)?;
                }
                (step.run)(self).map_err(Stop::Fault)?
            };
            self.grid.counts.executed[at] += u64::from(!matches!(flow, Flow::Blocked));
            let targets = || &kernel.sources[at].targets;
            match flow {
                Flow::Next
                    if others == 0
                        || !kernel.steps[at + 1].is_target
                            && kernel.steps[at + 1].members.is_none() =>
                {
                    at += 1;
                    continue;
                }
                Flow::Next => self.warp.add(at + 1, self.lanes, false),
                Flow::Jump => self.warp.add(targets()[0], self.lanes, false),
                Flow::Switch(slot) => {
                    for lane in each(self.lanes) {
                        let target = targets().get(self.warp.registers.row(slot)[lane] as usize);
                        let target = target
                            .ok_or_else(|| Stop::Fault("a branch beyond its table".into()))?;
                        self.warp.add(*target, 1 << lane, false);
                    }
                }
                // Lanes that have ended are no longer waited for.
                Flow::Exit => self.warp.paths.iter_mut().for_each(|path| path.rests = false),
                Flow::Blocked => {
                    self.warp.add(at, lanes, true);
                    return Ok(());
                }
                Flow::Polled => {
                    self.block.polls += 1;
                    self.warp.add(at + 1, lanes, true);
                    return Ok(());
                }
                Flow::Trap => return Err(Stop::Trap),
            }
            self.warp.add(at + 1, lanes & !self.lanes, false);
            return Ok(());
        }
    }

    /// Notes a change to memory, which another warp or block may be waiting for.
    pub(crate) fn note_change(&mut self, is_global: bool) {
        self.block.changes += 1;
        self.grid.progress += u64::from(is_global);
    }

    /// Notes how an instruction was used, where its opcode does not say.
    pub(crate) fn note_form(&mut self, key: [usize; 2], form: impl FnOnce() -> String) {
        self.grid.counts.forms.entry((self.step, key)).or_insert_with(form);
    }

    /// In nanoseconds. It stands almost still until nothing else moves.
    pub(crate) fn time(&mut self) -> u64 {
        self.grid.time += 1;
        self.grid.time
    }

    /// Whether a wait that may time out should.
    pub(crate) fn is_stuck(&self) -> bool {
        self.grid.is_stuck
    }
}
