//! A launch, whose blocks run one at a time, and stand aside when they wait for another.

use std::{collections::BTreeMap, sync::Arc};

use super::{Kernel, Settings, block::Resident, clock::Tidings, global::Global};
use crate::streams::Operation;

/// The next block is any of so many that come first among those that have not started.
const WINDOW: usize = 8;
/// After so many rounds in which no block gets anywhere, each further round lasts a second.
const QUIET_ROUNDS: u32 = 16;
/// After so many, it is a deadlock. That leaves a kernel the time to notice, and to trap.
const HOPELESS_ROUNDS: u32 = 300;

#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    /// The dynamic part.
    pub(crate) shared: usize,
    pub(crate) parameters: Vec<u8>,
    pub(crate) settings: Settings,
}

pub(crate) struct Counts {
    /// By step, how often a warp ran it.
    pub(crate) executed: Vec<u64>,
    /// By step, the passes through shared memory that bank conflicts added.
    pub(crate) conflicts: Vec<u64>,
    /// The atomic sums of floats whose order is left to chance, counted once for each 16 bytes.
    pub(crate) unordered_sums: u64,
    pub(crate) forms: BTreeMap<(usize, [usize; 2]), String>,
}

pub(crate) enum Outcome {
    Done(Counts),
    Trap(String),
    Fault(String),
}

pub(super) enum Stop {
    Trap,
    Fault(String),
}

/// What the blocks share.
pub(super) struct Grid {
    pub(super) kernel: &'static Kernel,
    pub(super) launch: Launch,
    pub(super) settings: Settings,
    pub(super) global: Global,
    /// By address, what an acquire there learns.
    pub(super) releases: BTreeMap<u64, Tidings>,
    pub(super) counts: Counts,
    /// Counts what a block that only spins does not do.
    pub(super) progress: u64,
    pub(super) time: u64,
    pub(super) is_stuck: bool,
    /// Where the launch has stopped.
    pub(super) culprit: String,
}

pub(crate) fn run(kernel: &'static Kernel, launch: &Launch, operation: &Arc<Operation>) -> Outcome {
    let zeros = vec![0; kernel.steps.len()];
    let mut grid = Grid {
        kernel,
        launch: launch.clone(),
        settings: launch.settings,
        global: Global::new(operation.clone()),
        counts: Counts {
            executed: zeros.clone(),
            conflicts: zeros,
            unordered_sums: 0,
            forms: BTreeMap::new(),
        },
        releases: BTreeMap::new(),
        progress: 0,
        time: 1 << 40,
        is_stuck: false,
        culprit: String::new(),
    };
    let mut waiting = Vec::new();
    let outcome = grid.run(&mut waiting);
    // A race between streams comes first, since it may be the cause of anything else.
    grid.global.finish();
    let stuck = waiting.iter().filter(|_| grid.is_stuck).take(2);
    let stuck: String = stuck.map(|block| block.describe(&grid)).collect();
    let tell = |what: &str| format!("{}: {what}{}{stuck}", kernel.name, grid.culprit);
    match outcome {
        Ok(()) => {
            Outcome::Done(Counts { unordered_sums: grid.global.unordered_sums, ..grid.counts })
        }
        Err(Stop::Trap) => Outcome::Trap(tell("a trap")),
        Err(Stop::Fault(fault)) => Outcome::Fault(tell(&fault)),
    }
}

impl Grid {
    /// A card starts blocks in the order of their numbers, but promises no room for a second one. So a
    /// block may wait for one that has started or that has a lower number, and for no other.
    fn run(&mut self, waiting: &mut Vec<Resident>) -> Result<(), Stop> {
        let mut numbers = 0..self.launch.grid.map(u64::from).iter().product();
        let (mut next, mut ended, mut idle_rounds) = (Vec::new(), None, 0);
        loop {
            next.extend(numbers.by_ref().take(WINDOW - next.len()));
            let last = waiting.iter().map(|block| block.number).max().unwrap_or(u64::MAX);
            let allowed = next.partition_point(|&number| number < last);
            if allowed > 0 {
                let number = next.remove(self.settings.below(allowed));
                waiting.insert(0, Resident::new(number, ended.take(), self));
            } else if waiting.is_empty() {
                return Ok(());
            }
            let progress = self.progress;
            for index in (0..waiting.len()).rev() {
                if waiting[index].run(self)? {
                    ended = Some(waiting.remove(index));
                }
            }
            idle_rounds =
                if allowed > 0 || self.progress != progress { 0 } else { idle_rounds + 1 };
            self.is_stuck = idle_rounds > QUIET_ROUNDS;
            self.time += u64::from(self.is_stuck) * 1_000_000_000;
            if idle_rounds > HOPELESS_ROUNDS {
                return Err(Stop::Fault("a deadlock".into()));
            }
        }
    }
}
