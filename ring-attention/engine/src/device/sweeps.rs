//! What the host works out from a block's mask, for any kind of GPU.

use std::ops::Range;

use super::kernel::HeadRows;
use crate::spec::{Packed, RangeTable, Runs, Union};

/// Whether two K/V heads have one mask, as those of a batch entry do.
pub(crate) fn alike(a: &HeadRows, b: &HeadRows) -> bool {
    std::ptr::eq(a.ranges, b.ranges) && a.rows.len() == b.rows.len()
}

/// The visible query-key pairs of a block, over all heads.
pub(crate) fn pairs(kv_heads: &[HeadRows], group: usize) -> u64 {
    let of_one =
        |kv_head: &HeadRows| kv_head.ranges.iter().map(|range| range.len() as u64).sum::<u64>();
    kv_heads.chunk_by(alike).map(|same| of_one(&same[0]) * (same.len() * group) as u64).sum()
}

/// The queries that have some of these `rows`. A query has one row for each of the `group` of heads
/// that share its K/V head, and those rows are neighbours.
pub(crate) fn queries_of(rows: Range<usize>, group: usize) -> Range<usize> {
    rows.start / group..rows.end.div_ceil(group)
}

/// The keys that any of some `queries` sees. Gaps of under `span` keys are filled, since a sweep takes
/// so many at a time anyway.
pub(crate) fn seen_by_any(
    ranges: &RangeTable<Packed>,
    queries: Range<usize>,
    span: usize,
) -> Runs<Packed> {
    let mut union = Union::default();
    queries.for_each(|query| union.add(ranges.get(query)));
    union.into_runs(span - 1)
}
