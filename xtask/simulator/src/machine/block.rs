//! A block, whose warps take turns in a shuffled order.

use super::{
    Context, LANES, Tally,
    barriers::Barrier,
    clock::{Clock, WARPS},
    copies::BulkLoad,
    grid::{Grid, Stop},
    mbarriers::Mbarrier,
    shared::Shared,
    warp::Warp,
};

/// After so many looks at memory that another block may change, the other blocks have a turn.
const POLLS: u32 = 64;

/// What the warps share.
pub(super) struct Block {
    pub(super) shared: Shared,
    /// By warp.
    pub(super) clocks: Vec<Clock>,
    pub(super) live_warps: usize,
    pub(super) barriers: [Barrier; 16],
    /// By warp, from the barrier that has let it go.
    pub(super) released: [Option<Tally>; WARPS],
    pub(super) mbarriers: Vec<Mbarrier>,
    /// Those that have not landed.
    pub(super) loads: Vec<BulkLoad>,
    /// By warp, the groups of `wgmma` that it has committed.
    pub(super) product_groups: [u32; WARPS],
    /// What `setmaxnreg` has set free, for each lane of one warp.
    pub(super) spare_registers: u32,
    /// Counts what may let a warp go on.
    pub(super) changes: u64,
    pub(super) polls: u32,
}

/// A block that has started.
pub(super) struct Resident {
    pub(super) number: u64,
    corner: [u32; 3],
    block: Block,
    warps: Vec<Warp>,
}

impl Resident {
    /// It takes over the memory of `ended`, if there is such a block.
    pub(super) fn new(number: u64, ended: Option<Self>, grid: &Grid) -> Self {
        let [width, height, _] = grid.launch.grid.map(u64::from);
        let corner =
            [number % width, number / width % height, number / width / height].map(|at| at as u32);
        let count = (grid.launch.block.iter().product::<u32>() as usize).div_ceil(LANES);
        let (mut shared, mut old) = match ended {
            Some(ended) => (ended.block.shared, ended.warps),
            None => (Shared::new(grid.kernel.static_shared + grid.launch.shared), Vec::new()),
        };
        shared.reset();
        let clocks = (0..count).map(|warp| Clock::new(number as u32, warp)).collect();
        let warp = |index| Warp::new(index, old.pop().map(|old| old.registers), corner, grid);
        let block = Block {
            shared,
            clocks,
            live_warps: count,
            barriers: [Barrier::EMPTY; 16],
            released: [None; WARPS],
            mbarriers: Vec::new(),
            loads: Vec::new(),
            product_groups: [0; WARPS],
            spare_registers: 0,
            changes: 0,
            polls: 0,
        };
        Self { number, corner, block, warps: (0..count).map(warp).collect() }
    }

    /// Runs it until it ends, and says so, or until it seems to need another block.
    pub(super) fn run(&mut self, grid: &mut Grid) -> Result<bool, Stop> {
        self.block.polls = 0;
        while self.block.live_warps > 0 {
            let (changes, polls) = (self.block.changes, self.block.polls);
            grid.settings.shuffle(&mut self.warps);
            self.with_each_warp(grid, |context| {
                let was_live = !context.warp.paths.is_empty();
                context.take_turn()?;
                if was_live && context.warp.paths.is_empty() {
                    context.block.live_warps -= 1;
                    context.block.open_barriers();
                    context.note_change(true);
                }
                Ok(())
            })?;
            let (is_idle, loads) = (self.block.changes == changes, self.block.loads.len());
            if is_idle && loads > 0 {
                let load = self.block.loads.swap_remove(grid.settings.below(loads));
                self.block.land(&load, &mut grid.global).map_err(Stop::Fault)?;
            } else if self.block.polls > POLLS || is_idle && self.block.polls == polls {
                return Ok(false);
            }
        }
        if !self.block.has_awaited_loads() {
            return Err(Stop::Fault("a block ends before the wait for a bulk load".into()));
        }
        self.with_each_warp(grid, |context| context.finish_stores().map_err(Stop::Fault))?;
        Ok(true)
    }

    fn with_each_warp(
        &mut self,
        grid: &mut Grid,
        work: impl Fn(&mut Context) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        for _ in 0..self.warps.len() {
            let (warp, last) = (self.warps.remove(0), grid.kernel.steps.len() - 1);
            let mut context = Context { warp, lanes: 0, step: last, block: &mut self.block, grid };
            let outcome = work(&mut context);
            let Context { warp, step, .. } = context;
            if outcome.is_err() {
                grid.culprit = format!(" in block {:?}, {}", self.corner, place(&warp, step, grid));
            }
            self.warps.push(warp);
            outcome?;
        }
        Ok(())
    }

    /// A line for each path and each mbarrier.
    pub(super) fn describe(&self, grid: &Grid) -> String {
        let paths = self.warps.iter().flat_map(|warp| {
            warp.paths.iter().map(move |path| {
                format!("{} (lanes {:#x})", place(warp, path.step, grid), path.lanes)
            })
        });
        let mut lines = Vec::from_iter(paths);
        lines.sort();
        lines.extend(self.block.describe_mbarriers());
        format!("\nblock {:?}:\n  {}", self.corner, lines.join("\n  "))
    }
}

fn place(warp: &Warp, step: usize, grid: &Grid) -> String {
    let source = &grid.kernel.sources[step];
    format!("warp {}, line {} of the PTX: {:.120}", warp.index, source.line, source.text)
}
