//! What the host works out for a launch, as arrays of words.

use std::ops::Range;

use super::{
    buffer::GpuBuffer,
    code::{block::HEADER, scores::FACTS},
    queue::Queue,
    tiling::Tiling,
};
use crate::{
    device::{
        HeadRows, Params, ScoreTables,
        sweeps::{alike, queries_of, seen_by_any},
    },
    error::{Result, zeroed},
    spec::{Interval, IntervalSet, Kv, Packed, RangeTable, Runs},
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
    /// Whether any query sees more than one range.
    pub(super) has_gaps: bool,
    pub(super) is_paged: bool,
}

impl Table {
    /// Describes the block for cubes that own so many `rows` each. A query has one row for each of
    /// the `group` of heads that share its K/V head, and those rows are neighbours. Keys and values
    /// are read a `vector` of so many elements at a time.
    pub(super) fn new(kv_heads: &[HeadRows], owner: Owner, tiling: &Tiling, vector: usize) -> Self {
        let has_gaps = kv_heads.iter().any(|kv_head| kv_head.ranges.has_gaps());
        let is_paged = kv_heads.iter().any(|kv_head| kv_head.pages.is_paged());
        let mut table = Self {
            words: vec![0; kv_heads.len() * HEADER],
            tiles: 0,
            sweep: 0,
            has_gaps,
            is_paged,
        };
        let (mut places, mut before) = ([0; 5], None);
        for (number, kv_head) in kv_heads.iter().enumerate() {
            if before.replace(kv_head).is_none_or(|before| !alike(before, kv_head)) {
                let (ranges, Tiling { rows, span, group, .. }) = (kv_head.ranges, *tiling);
                let sweeps = match owner {
                    Owner::Queries => keys_seen(ranges, rows, group, span),
                    Owner::Keys => queries_that_see(ranges, kv_head.rows.len(), rows, group, span),
                };
                places = [
                    table.append(ranges.iter().flat_map(|seen| ends(seen.hull))),
                    table.append(kv_head.positions.iter().map(|&position| position as usize)),
                    table.append_sweeps(&sweeps),
                    if has_gaps { table.append_lists(ranges) } else { 0 },
                    table.append(kv_head.pages.0.iter().map(|&page| page as usize)),
                ];
            }
            let ([hulls, positions, sweeps, lists, pages], Kv { k, v }) =
                (places, kv_head.starts.map(|at| at / vector));
            let header = [
                kv_head.rows.start,
                kv_head.rows.len(),
                hulls,
                positions,
                sweeps,
                k,
                v,
                lists,
                pages,
            ];
            table.words[number * HEADER..][..HEADER].copy_from_slice(&header.map(|x| x as u32));
        }
        table
    }

    /// Appends every run, and returns the place of a list that has where each cube's runs start and end.
    fn append_sweeps(&mut self, sweeps: &[Runs<Packed>]) -> usize {
        let length = |runs: &Runs<Packed>| runs.iter().map(|run| run.len()).sum();
        self.tiles = self.tiles.max(sweeps.len());
        self.sweep = sweeps.iter().map(length).fold(self.sweep, usize::max);
        let mut bounds: Vec<_> =
            sweeps.iter().map(|runs| self.append(runs.iter().copied().flat_map(ends))).collect();
        bounds.push(self.words.len());
        self.append(bounds.into_iter())
    }

    /// The same for the queries' lists of ranges.
    fn append_lists(&mut self, table: &RangeTable<Packed>) -> usize {
        let (ranges, places) = table.lists();
        let first = self.append(ranges.flat_map(ends));
        self.append(places.flatten().map(|range| first + 2 * range as usize))
    }

    fn append(&mut self, words: impl Iterator<Item = usize>) -> usize {
        let start = self.words.len();
        self.words.extend(words.map(|word| word as u32));
        start
    }
}

fn ends(range: Interval<Packed>) -> [usize; 2] {
    [range.start(), range.end()]
}

/// For each tile of so many `rows` of queries, the keys that any of them sees.
fn keys_seen(
    ranges: &RangeTable<Packed>,
    rows: usize,
    group: usize,
    span: usize,
) -> Vec<Runs<Packed>> {
    let end = ranges.len() * group;
    let runs = |first| seen_by_any(ranges, queries_of(first..end.min(first + rows), group), span);
    (0..end).step_by(rows).map(runs).collect()
}

/// For each tile of so many `rows` of keys, the rows of queries that see it, in whole spans.
fn queries_that_see(
    ranges: &RangeTable<Packed>,
    keys: usize,
    rows: usize,
    group: usize,
    span: usize,
) -> Vec<Runs<Packed>> {
    let mut sweeps = vec![Runs::new(); keys.div_ceil(rows)];
    let (mut before, end) = (IntervalSet::<Packed>::default(), ranges.len() * group);
    // A run opens with the first span that sees a tile, and closes at the next that does not. So the
    // work follows what changes from one span to the next, and not all that each sees.
    for (first, runs) in (0..).step_by(span).zip(keys_seen(ranges, span, group, 1)) {
        let tiles =
            |run: &Interval<Packed>| Interval::new(run.start() / rows, run.end().div_ceil(rows));
        let seen: IntervalSet<_> = runs.iter().map(tiles).collect();
        for tile in seen.without(&before).iter().flat_map(|run| run.start()..run.end()) {
            sweeps[tile].push(Interval::new(first, end));
        }
        for tile in before.without(&seen).iter().flat_map(|run| run.start()..run.end()) {
            let open = sweeps[tile].last_mut();
            open.into_iter().for_each(|run| *run = Interval::new(run.start(), first));
        }
        before = seen;
    }
    sweeps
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
    use crate::spec::{Mask, Sequence};

    #[test]
    fn sweeps_leave_out_the_tiles_between_the_first_tokens_and_a_window() {
        let sequence = Sequence::new(16).causal().window(2).first_tokens(1);
        let (mut reader, mut ranges) =
            (Mask::new(&sequence).unwrap().reader(0), RangeTable::new(16).unwrap());
        for query in 0..16 {
            ranges
                .push(reader.seen(query), |keys| Interval::new(keys.start(), keys.end()))
                .unwrap();
        }
        let flat = |sweeps: Vec<Runs<Packed>>| -> Vec<Vec<_>> {
            sweeps.into_iter().map(|runs| runs.into_iter().flat_map(ends).collect()).collect()
        };
        assert_eq!(
            flat(keys_seen(&ranges, 8, 2, 2)),
            [&[0, 4][..], &[0, 8], &[0, 1, 6, 12], &[0, 1, 10, 16]]
        );
        assert_eq!(
            flat(queries_that_see(&ranges, 20, 4, 2, 4)),
            [&[0, 32][..], &[8, 20], &[16, 28], &[24, 32], &[]]
        );
    }
}
