//! Which rows a cube and a thread work on, and where they lie.

use cubecl::prelude::*;

use super::strides::Strides;
use crate::{device::cubecl::tiling::Tiling, spec::PAGE_ROWS};

/// The words of a table for each K/V head:
///
/// | Word | |
/// | --- | --- |
/// | 0, 1 | its first row in the block, and how many it has |
/// | 2, 3, 4 | where the table has its queries' hulls, its keys' positions and its cubes' sweeps |
/// | 5, 6 | the vector at which its keys start, and its values |
/// | 7 | where the table has its queries' lists of ranges, if it has gaps |
/// | 8 | where it has the head's page table, if it is paged |
pub const HEADER: usize = 9;

/// A launch over a block. Each K/V head has so many tiles, and each of those so many cubes.
#[derive(CubeType, CubeLaunch)]
pub struct Grid {
    pub table: Box<[u32]>,
    pub first_head: usize,
    pub end_head: usize,
    pub tiles: usize,
    pub splits: usize,
    /// The queries of one head.
    pub queries: usize,
    /// The chunk's first row of queries.
    pub origin: usize,
    /// In vectors, as are the next three.
    pub q: Strides,
    pub grad_out: Strides,
    /// From one row to the next.
    pub key_stride: usize,
    pub value_stride: usize,
    /// Whether any query sees more than one range.
    #[cube(comptime)]
    pub has_gaps: bool,
    #[cube(comptime)]
    pub is_paged: bool,
}

/// The keys that one query sees.
#[derive(CubeType)]
pub struct Seen {
    low: usize,
    high: usize,
    /// Where the table has the query's list of ranges. It is empty if the query has no gap.
    list: usize,
    list_end: usize,
}

/// The rows of an array that belong to one K/V head. The heads of one query are numbered as
/// neighbours, so a tile spans few queries and so few different ranges of keys.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct RowMap {
    pub first: usize,
    pub count: usize,
    /// From one head to the next.
    pub stride: usize,
    /// Where its first row is in memory, and from there to the next head and to the next token, in vectors.
    pub base: usize,
    pub head_stride: usize,
    pub token_stride: usize,
    #[cube(comptime)]
    pub group: usize,
}

#[cube]
impl RowMap {
    /// Clamps a row to the last, so that threads past the end read valid memory.
    pub fn within(&self, row: usize) -> usize {
        min(row, self.count - 1)
    }

    /// The vector at which the row starts in memory.
    pub fn address(&self, row: usize) -> usize {
        let row = self.within(row);
        self.base + row % self.group * self.head_stride + row / self.group * self.token_stride
    }

    /// The row's number, in the order of the array's axes.
    pub fn locate(&self, row: usize) -> usize {
        let row = self.within(row);
        self.first + row % self.group * self.stride + row / self.group
    }
}

/// A cube's share of a launch.
#[derive(CubeType)]
pub struct CubeWork {
    pub queries: RowMap,
    pub grads: RowMap,
    pub keys: RowMap,
    pub values: RowMap,
    /// The cube's first row.
    pub first: usize,
    pub split: usize,
    /// Where the K/V head's header is.
    header: usize,
    tile: usize,
}

#[cube]
impl Grid {
    pub fn is_spare(&self) -> bool {
        CUBE_POS >= (self.end_head - self.first_head) * self.tiles * self.splits
    }

    /// Under a causal mask the last queries have the most work, so with `backwards` they start first.
    pub fn work(&self, #[comptime] backwards: bool, #[comptime] tiling: Tiling) -> CubeWork {
        let kv_head = self.first_head + CUBE_POS / self.splits / self.tiles;
        let mut tile = CUBE_POS / self.splits % self.tiles;
        if comptime!(backwards) {
            tile = self.tiles - 1 - tile;
        }
        let header = kv_head * HEADER;
        let first = self.origin + kv_head * self.queries * tiling.group;
        CubeWork {
            queries: self.query_rows(&self.q, first, tiling.group),
            grads: self.query_rows(&self.grad_out, first, tiling.group),
            keys: self.key_rows(header, self.table[header + 5] as usize, self.key_stride),
            values: self.key_rows(header, self.table[header + 6] as usize, self.value_stride),
            first: tile * tiling.rows,
            split: CUBE_POS % self.splits,
            header,
            tile,
        }
    }

    fn query_rows(&self, strides: &Strides, first: usize, #[comptime] group: usize) -> RowMap {
        RowMap {
            first,
            count: self.queries * group,
            stride: self.queries,
            base: strides.start(first),
            head_stride: strides.head,
            token_stride: strides.token,
            group,
        }
    }

    fn key_rows(&self, header: usize, base: usize, stride: usize) -> RowMap {
        let count = self.table[header + 1] as usize;
        RowMap {
            first: self.table[header] as usize,
            count,
            stride: count,
            base,
            head_stride: 0usize,
            token_stride: stride,
            group: 1usize,
        }
    }

    /// The vector at which a `key` starts among the `rows` of the cube's keys or values.
    pub fn key_address(&self, work: &CubeWork, rows: &RowMap, key: usize) -> usize {
        let mut row = rows.within(key);
        if comptime!(self.is_paged) {
            let page = self.table[self.table[work.header + 8] as usize + row / PAGE_ROWS];
            row = page as usize * PAGE_ROWS + row % PAGE_ROWS;
        }
        rows.base + row * rows.token_stride
    }

    /// Where the table has the runs of rows that the cube sweeps over. Each takes two words.
    pub fn runs(&self, work: &CubeWork) -> (usize, usize) {
        let at = self.table[work.header + 4] as usize + work.tile;
        (self.table[at] as usize, self.table[at + 1] as usize)
    }

    /// The cube's share of the run at this place in the table.
    pub fn run(&self, work: &CubeWork, at: usize) -> (usize, usize) {
        let start = self.table[at] as usize;
        let end = self.table[at + 1] as usize;
        let share = (end - start).div_ceil(self.splits);
        (min(start + work.split * share, end), min(start + (work.split + 1) * share, end))
    }

    /// The keys that a row of queries sees.
    pub fn seen(&self, work: &CubeWork, row: usize) -> Seen {
        let query = work.queries.within(row) / work.queries.group;
        let at = self.table[work.header + 2] as usize + 2 * query;
        let mut list = 0usize;
        let mut list_end = 0usize;
        if comptime!(self.has_gaps) {
            let at = self.table[work.header + 7] as usize + 2 * query;
            list = self.table[at] as usize;
            list_end = self.table[at + 1] as usize;
        }
        Seen { low: self.table[at] as usize, high: self.table[at + 1] as usize, list, list_end }
    }

    pub fn sees(&self, seen: &Seen, key: usize) -> bool {
        let mut sees = seen.low <= key && key < seen.high;
        if comptime!(self.has_gaps) {
            // The starts and ends of a list's ranges rise, so a key is in a range if an odd number of
            // them are at or before it.
            let mut before = seen.list;
            let mut after = seen.list_end;
            while before < after {
                let middle = (before + after) / 2;
                let passed = self.table[middle] as usize <= key;
                before = select(passed, middle + 1, before);
                after = select(passed, after, middle);
            }
            sees = sees && (seen.list == seen.list_end || (before - seen.list) % 2 == 1);
        }
        sees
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

/// Returns `count` in a form that a driver cannot take for a constant, since it cannot know that
/// the grid is flat. That keeps it from unrolling a loop over a wide head, which would take
/// lavapipe half a minute.
#[cube]
pub fn rounds(#[comptime] count: usize, #[comptime] tiling: Tiling) -> usize {
    if comptime!(tiling.resident) { count.runtime() } else { count + CUBE_POS_Z as usize }
}

/// This thread's row of the cube.
#[cube]
pub fn row(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize % tiling.rows
}

/// The threads of a row share out its items in turn. This is the number of this thread's `index`th
/// item.
#[cube]
pub fn share(index: usize, #[comptime] tiling: Tiling) -> usize {
    let mut at = index * tiling.lanes;
    if comptime!(tiling.lanes > 1) {
        at += UNIT_POS as usize / tiling.rows;
    }
    at
}
