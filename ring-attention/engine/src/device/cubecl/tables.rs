//! What the host works out for a launch, as arrays of words.

use std::ops::Range;

use super::{
    GpuBuffer,
    code::{block::HEADER, scores::FACTS},
};
use crate::{
    device::Params,
    error::{Result, zeroed},
    spec::{Interval, Packed},
};

/// Whose rows a cube owns.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Queries,
    Keys,
}

/// A block, as [`CubeWork`](super::code::block::CubeWork) reads it.
pub(super) struct Table {
    pub(super) words: Vec<u32>,
    /// The most cubes that a unit needs, and the longest of their sweeps.
    pub(super) tiles: usize,
    pub(super) sweep: usize,
}

impl Table {
    /// For cubes of so many `rows`. Each query has a row for each head of the `group`, side by side.
    pub(super) fn new(units: &[Unit], owner: Owner, rows: usize, group: usize) -> Self {
        let mut table = Self { words: vec![0; units.len() * HEADER], tiles: 0, sweep: 0 };
        let (mut places, mut before) = ([0; 3], None);
        for (number, unit) in units.iter().enumerate() {
            if before.replace(unit).is_none_or(|before| !alike(before, unit)) {
                let sweeps = match owner {
                    Owner::Queries => keys_seen(unit.ranges, rows, group),
                    Owner::Keys => queries_that_see(unit.ranges, unit.rows.len(), rows, group),
                };
                table.tiles = table.tiles.max(sweeps.len());
                table.sweep = sweeps.iter().map(Range::len).fold(table.sweep, usize::max);
                let ends = unit.ranges.iter().flat_map(|range| [range.start(), range.end()]);
                places = [
                    table.append(ends),
                    table.append(unit.positions.iter().map(|&position| position as usize)),
                    table.append(sweeps.iter().flat_map(|sweep| [sweep.start, sweep.end])),
                ];
            }
            let header = [unit.rows.start, unit.rows.len(), places[0], places[1], places[2]];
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

/// Whether two units have one mask, as those of a batch entry do.
fn alike(a: &Unit, b: &Unit) -> bool {
    std::ptr::eq(a.ranges, b.ranges) && a.rows.len() == b.rows.len()
}

/// The visible query-key pairs of a block, over all heads.
pub(super) fn pairs(units: &[Unit], group: usize) -> u64 {
    let of_one = |unit: &Unit| unit.ranges.iter().map(|range| range.len() as u64).sum::<u64>();
    units.chunk_by(alike).map(|same| of_one(&same[0]) * (same.len() * group) as u64).sum()
}

/// For each tile of rows of queries, from the first key that any sees to the last.
fn keys_seen(ranges: &[Interval<Packed>], rows: usize, group: usize) -> Vec<Range<usize>> {
    let hull = |first: usize| {
        let queries = &ranges[first / group..(first + rows).div_ceil(group).min(ranges.len())];
        let hull = queries.iter().copied().fold(Interval::default(), Interval::hull);
        hull.start()..hull.end()
    };
    (0..ranges.len() * group).step_by(rows).map(hull).collect()
}

/// For each tile of keys, rows of queries outside which none sees it. Where ranges rise, as they do
/// under every mask but explicit ones, there are no fewer.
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

/// What the score options need to know of each query of these `units`, as
/// [`Facts`](super::code::scores::Facts) reads it.
pub(super) fn facts(params: &Params<GpuBuffer>, units: Range<usize>) -> Result<Vec<u32>> {
    let (dims, options @ Options { alibi, bias, visible, dropout, .. }) =
        (params.dims, params.options);
    let heads = if options.use_positions() { units.len() * dims.heads_per_kv() } else { 0 };
    let shape = [heads, dims.queries, FACTS];
    params.q.memory.gpu.fit(&shape, 4)?;
    let mut words = zeroed::<u32>(&shape)?;
    for (number, facts) in words.as_chunks_mut::<FACTS>().0.iter_mut().enumerate() {
        let (head, row) =
            (units.start * dims.heads_per_kv() + number / dims.queries, number % dims.queries);
        let query = [head / dims.heads, head % dims.heads, row];
        let [a, b] = dropout.as_ref().map_or([0; 2], |dropout| dropout.query(query));
        let [slope, place] = alibi.as_ref().map_or([0; 2], |alibi| {
            let (slope, place) = alibi.query(query);
            [slope.to_bits(), place as u32]
        });
        let [bias, visible] =
            [bias.as_ref().map(|(bias, _)| bias), visible.as_ref()].map(|dense| {
                dense.map_or(0, |dense| {
                    dense.rows.offset / dense.element.size() + dense.row(query).0
                })
            });
        *facts = [a, b, slope, place, bias as u32, visible as u32];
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
