//! Takes a cube through its runs of rows, a tile at a time.

use cubecl::prelude::*;

use super::block::{CubeWork, Grid};
use crate::device::cubecl::tiling::Tiling;

#[derive(CubeType)]
pub struct Sweep {
    /// The first row of the current tile, and the end of the cube's share of the current run.
    pub start: usize,
    pub end: usize,
    /// Where the table has the next run, and the end of the last.
    next_run: usize,
    runs_end: usize,
}

#[cube]
impl Sweep {
    pub fn new(grid: &Grid, work: &CubeWork) -> Sweep {
        let (next_run, runs_end) = grid.runs(work);
        let mut sweep = Sweep { start: 0usize, end: 0usize, next_run, runs_end };
        sweep.find_rows(grid, work);
        sweep
    }

    pub fn has_tile(&self) -> bool {
        self.start < self.end
    }

    pub fn advance(&mut self, grid: &Grid, work: &CubeWork, #[comptime] tiling: Tiling) {
        self.start += tiling.span;
        self.find_rows(grid, work);
    }

    fn find_rows(&mut self, grid: &Grid, work: &CubeWork) {
        while self.start >= self.end && self.next_run < self.runs_end {
            let (start, end) = grid.run(work, self.next_run);
            self.start = start;
            self.end = end;
            self.next_run += 2;
        }
    }
}

/// Whether any thread of the cube `shows` a pair of the tile from `start`. All threads must ask.
#[cube]
pub fn any_shows(shows: bool, start: usize, mark: &mut Shared<[u32]>) -> bool {
    if shows {
        mark[0] = start as u32 + 1;
    }
    sync_cube();
    let any = mark[0] == start as u32 + 1;
    sync_cube();
    any
}
