//! What the host works out for a launch, as arrays of words.

use std::ops::Range;

use super::{
    buffer::GpuBuffer,
    code::{block::HEADER, scores::FACTS},
    queue::Queue,
    tiling::Tiling,
};
use crate::{
    device::{HeadRows, Params, ScoreTables},
    error::{Result, zeroed},
    spec::{Interval, Kv, Packed},
};

/// Whether a cube owns rows of queries or rows of keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Queries,
    Keys,
}

/// A K/V block, described in the words that [`CubeWork`](super::code::block::CubeWork) reads.
pub(super) struct Table {
    pub(super) words: Vec<u32>,
    /// The most cubes that a K/V head needs, and the longest of their sweeps.
    pub(super) tiles: usize,
    pub(super) sweep: usize,
}

impl Table {
    /// Describes the block for cubes that own so many `rows` each. A query has one row for each of
    /// the `group` of heads that share its K/V head, and those rows are neighbours.
    pub(super) fn new(kv_heads: &[HeadRows], owner: Owner, tiling: &Tiling) -> Self {
        let Tiling { rows, group, vector, .. } = *tiling;
        let mut table = Self { words: vec![0; kv_heads.len() * HEADER], tiles: 0, sweep: 0 };
        let (mut places, mut before) = ([0; 3], None);
        for (number, kv_head) in kv_heads.iter().enumerate() {
            if before.replace(kv_head).is_none_or(|before| !alike(before, kv_head)) {
                let sweeps = match owner {
                    Owner::Queries => keys_seen(kv_head.ranges, rows, group),
                    Owner::Keys => {
                        queries_that_see(kv_head.ranges, kv_head.rows.len(), rows, group)
                    }
                };
                table.tiles = table.tiles.max(sweeps.len());
                table.sweep = sweeps.iter().map(Range::len).fold(table.sweep, usize::max);
                let ends = kv_head.ranges.iter().flat_map(|range| [range.start(), range.end()]);
                places = [
                    table.append(ends),
                    table.append(kv_head.positions.iter().map(|&position| position as usize)),
                    table.append(sweeps.iter().flat_map(|sweep| [sweep.start, sweep.end])),
                ];
            }
            let ([ranges, positions, sweeps], Kv { k, v }) =
                (places, kv_head.starts.map(|at| at / vector));
            let header = [kv_head.rows.start, kv_head.rows.len(), ranges, positions, sweeps, k, v];
            table.words[number * HEADER..][..HEADER].copy_from_slice(&header.map(|x| x as u32));
        }
        table
    }

    fn append(&mut self, words: impl Iterator<Item = usize>) -> usize {
        let start = self.words.len();
        self.words.extend(words.map(|word| word as u32));
        start
    }
}

/// Whether two K/V heads have one mask, as those of a batch entry do.
fn alike(a: &HeadRows, b: &HeadRows) -> bool {
    std::ptr::eq(a.ranges, b.ranges) && a.rows.len() == b.rows.len()
}

/// The visible query-key pairs of a block, over all heads.
pub(super) fn pairs(kv_heads: &[HeadRows], group: usize) -> u64 {
    let of_one =
        |kv_head: &HeadRows| kv_head.ranges.iter().map(|range| range.len() as u64).sum::<u64>();
    kv_heads.chunk_by(alike).map(|same| of_one(&same[0]) * (same.len() * group) as u64).sum()
}

/// For each tile of rows of queries, the range from the first key that any of them sees to the
/// last.
fn keys_seen(ranges: &[Interval<Packed>], rows: usize, group: usize) -> Vec<Range<usize>> {
    let hull = |first: usize| {
        let queries = &ranges[first / group..(first + rows).div_ceil(group).min(ranges.len())];
        let hull = queries.iter().copied().fold(Interval::default(), Interval::hull);
        hull.start()..hull.end()
    };
    (0..ranges.len() * group).step_by(rows).map(hull).collect()
}

/// For each tile of keys, a range that holds every row of queries that sees it. The range is tight
/// if the queries' ranges rise, as they do under every mask but `key_ranges`.
fn queries_that_see(
    ranges: &[Interval<Packed>],
    keys: usize,
    rows: usize,
    group: usize,
) -> Vec<Range<usize>> {
    let count = keys.div_ceil(rows);
    let (mut firsts, mut ends) = (vec![usize::MAX; count], vec![0; count]);
    for (query, range) in ranges.iter().enumerate().filter(|(_, range)| !range.is_empty()) {
        let first = &mut firsts[(range.end() - 1) / rows];
        (*first, ends[range.start() / rows]) = (query.min(*first), query + 1);
    }
    for tile in 1..count {
        ends[tile] = ends[tile].max(ends[tile - 1]);
        firsts[count - 1 - tile] = firsts[count - 1 - tile].min(firsts[count - tile]);
    }
    firsts.into_iter().zip(ends).map(|(first, end)| first.min(end) * group..end * group).collect()
}

/// What the score options need to know of each query of these `kv_heads`, as
/// [`Facts`](super::code::scores::Facts) reads it.
pub(super) fn facts(
    queue: &Queue,
    params: &Params<GpuBuffer>,
    kv_heads: Range<usize>,
) -> Result<Vec<u32>> {
    let (Params { dims, bias, visible, .. }, ScoreTables { alibi, dropout, .. }) =
        (params, params.scores);
    let shape = [kv_heads.len() * dims.heads_per_kv(), dims.queries, FACTS];
    queue.fit(&shape, 4)?;
    let mut words = zeroed::<u32>(&shape)?;
    for (number, facts) in words.as_chunks_mut::<FACTS>().0.iter_mut().enumerate() {
        let (head, row) =
            (kv_heads.start * dims.heads_per_kv() + number / dims.queries, number % dims.queries);
        let query = [head / dims.heads, head % dims.heads, row];
        let [a, b] = dropout.as_ref().map_or([0; 2], |dropout| dropout.query(query));
        let [slope, place] = alibi.as_ref().map_or([0; 2], |alibi| {
            let (slope, place) = alibi.query(query);
            [slope.to_bits(), place as u32]
        });
        let grad_bias = bias.as_ref().map_or(0, |bias| bias.gradient_start(query) as u32);
        let [bias, visible] = [bias, visible]
            .map(|dense| dense.as_ref().map_or(0, |dense| dense.start(query) as u32));
        *facts = [a, b, slope, place, bias, visible, grad_bias];
    }
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweeps_leave_out_the_tiles_that_a_window_hides() {
        let window = |query: usize| Interval::new(query.saturating_sub(2), query + 1);
        let ranges: Vec<_> = (0..12).map(window).collect();
        assert_eq!(keys_seen(&ranges, 8, 2), [0..4, 2..8, 6..12]);
        assert_eq!(queries_that_see(&ranges, 16, 4, 2), [0..12, 8..20, 16..24, 24..24]);
    }
}
