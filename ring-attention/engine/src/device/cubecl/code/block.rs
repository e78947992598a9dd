//! Which rows a cube and a thread work on, and where they lie.

use cubecl::prelude::*;

use crate::device::cubecl::tiling::Tiling;

/// The words of a table for each unit: its first key, how many it has, and where the table has its
/// queries' ranges, its keys' positions and its cubes' sweeps.
pub const HEADER: usize = 5;

/// A launch over a block. Each unit has so many tiles, and each of those so many cubes.
#[derive(CubeType, CubeLaunch)]
pub struct Grid {
    pub table: Box<[u32]>,
    pub first_unit: usize,
    pub end_unit: usize,
    pub tiles: usize,
    pub splits: usize,
    /// Of one head.
    pub queries: usize,
    /// The kv_heads's first row of queries, and the block's first of keys and of values.
    pub origin: usize,
    pub first_key: usize,
    pub first_value: usize,
}

/// A unit's rows of an array. The heads of a query count as neighbours, so a tile has few queries.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct RowMap {
    pub first: usize,
    pub count: usize,
    /// From one head to the next.
    pub stride: usize,
    #[cube(comptime)]
    pub group: usize,
}

#[cube]
impl RowMap {
    /// A row past the last stands for the last.
    pub fn within(&self, row: usize) -> usize {
        min(row, self.count - 1)
    }

    /// The row's number in the array.
    pub fn locate(&self, row: usize) -> usize {
        let row = self.within(row);
        self.first + row % self.group * self.stride + row / self.group
    }
}

/// A cube's share of a launch.
#[derive(CubeType)]
pub struct CubeWork {
    pub queries: RowMap,
    pub keys: RowMap,
    pub values: RowMap,
    /// The cube's first row.
    pub first: usize,
    pub split: usize,
    /// Where the unit's header is.
    header: usize,
    tile: usize,
}

#[cube]
impl Grid {
    pub fn is_spare(&self) -> bool {
        CUBE_POS >= (self.end_unit - self.first_unit) * self.tiles * self.splits
    }

    /// Under a causal mask the last queries have the most work, so with `backwards` they start first.
    pub fn work(&self, #[comptime] backwards: bool, #[comptime] tiling: Tiling) -> CubeWork {
        let unit = self.first_unit + CUBE_POS / self.splits / self.tiles;
        let mut tile = CUBE_POS / self.splits % self.tiles;
        if comptime!(backwards) {
            tile = self.tiles - 1 - tile;
        }
        let header = unit * HEADER;
        let key = self.table[header] as usize;
        let keys = self.table[header + 1] as usize;
        let rows = self.queries * tiling.group;
        CubeWork {
            queries: RowMap {
                first: self.origin + unit * rows,
                count: rows,
                stride: self.queries,
                group: tiling.group,
            },
            keys: RowMap { first: self.first_key + key, count: keys, stride: keys, group: 1usize },
            values: RowMap {
                first: self.first_value + key,
                count: keys,
                stride: keys,
                group: 1usize,
            },
            first: tile * tiling.rows,
            split: CUBE_POS % self.splits,
            header,
            tile,
        }
    }

    /// The rows of the other kind that the cube sweeps over.
    pub fn sweep(&self, work: &CubeWork) -> (usize, usize) {
        let at = self.table[work.header + 4] as usize + 2 * work.tile;
        let start = self.table[at] as usize;
        let end = self.table[at + 1] as usize;
        let share = (end - start).div_ceil(self.splits);
        (min(start + work.split * share, end), min(start + (work.split + 1) * share, end))
    }

    /// The keys that a row of queries sees.
    pub fn range(&self, work: &CubeWork, row: usize) -> (usize, usize) {
        let query = work.queries.within(row) / work.queries.group;
        let at = self.table[work.header + 2] as usize + 2 * query;
        (self.table[at] as usize, self.table[at + 1] as usize)
    }

    /// A key's global position. The table has them only if an option needs them.
    pub fn position(&self, work: &CubeWork, key: usize, #[comptime] needed: bool) -> u32 {
        let mut position = 0u32;
        if comptime!(needed) {
            position = self.table[self.table[work.header + 3] as usize + work.keys.within(key)];
        }
        position
    }
}

/// `count`, as the end of a loop that a driver is not to unroll for a wide head: lavapipe would take
/// half a minute over the kernel. It cannot know that the grid is flat.
#[cube]
pub fn rounds(#[comptime] count: usize, #[comptime] tiling: Tiling) -> usize {
    if comptime!(tiling.resident) { count.runtime() } else { count + CUBE_POS_Z as usize }
}

/// This thread's row of the cube.
#[cube]
pub fn row(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize % tiling.rows
}

/// The `index`th of the things that this thread has, of those that its row's lanes share.
#[cube]
pub fn share(index: usize, #[comptime] tiling: Tiling) -> usize {
    let mut at = index * tiling.lanes;
    if comptime!(tiling.lanes > 1) {
        at += UNIT_POS as usize / tiling.rows;
    }
    at
}
