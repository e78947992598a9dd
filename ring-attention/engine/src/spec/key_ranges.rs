//! The keys that queries see, as unions of ranges.
//!
//! A query sees those keys of a *list* of ranges that lie within its own *hull*. Neighbouring
//! queries mostly differ in the hull alone, which causality and windows cut, so they share one list.
//! A query that sees a single range has no list.

use std::ops::Range;

use smallvec::SmallVec;

use super::interval::Interval;
use crate::error::{Result, collected, reserve};

/// One range of a list. The ranges of a list rise, and have gaps between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listed<N> {
    pub(super) keys: Interval<N>,
    /// How many keys the list has before this range.
    before: u32,
}

/// Appends `keys` to the list that starts at `ranges[first]`. They must not start before its last
/// range does.
pub(super) fn append<N: Copy>(ranges: &mut Vec<Listed<N>>, first: usize, keys: Interval<N>) {
    match ranges[first..].last_mut() {
        _ if keys.is_empty() => {}
        Some(last) if keys.start() <= last.keys.end() => last.keys = last.keys.hull(keys),
        last => {
            let before = last.map_or(0, |last| last.before + last.keys.len() as u32);
            ranges.push(Listed { keys, before });
        }
    }
}

/// The ranges of `list` that have some of `keys`.
#[inline]
fn crossed<N: Copy>(list: &[Listed<N>], keys: Interval<N>) -> &[Listed<N>] {
    let rest = &list[list.partition_point(|range| range.keys.end() <= keys.start())..];
    &rest[..rest.partition_point(|range| range.keys.start() < keys.end())]
}

/// The keys that one query sees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyRanges<'a, N> {
    /// From the first of them to the last.
    pub(crate) hull: Interval<N>,
    /// It is empty if the hull has no gap.
    list: &'a [Listed<N>],
    /// Among the queries of one mask, those with the same number have the same list.
    number: usize,
}

impl<'a, N: Copy> KeyRanges<'a, N> {
    #[inline]
    pub(super) fn single(hull: Interval<N>) -> Self {
        Self { hull, list: &[], number: 0 }
    }

    /// The keys of a `list` that lie within `bounds`.
    #[inline(never)]
    pub(super) fn listed(list: &'a [Listed<N>], number: usize, bounds: Interval<N>) -> Self {
        match crossed(list, bounds) {
            [] => Self::single(Interval::new(0, 0)),
            [only] => Self::single(only.keys.intersect(bounds)),
            [first, .., last] => {
                Self { hull: first.keys.hull(last.keys).intersect(bounds), list, number }
            }
        }
    }

    /// The number of its list, if it has gaps.
    #[inline]
    pub(crate) fn list(&self) -> Option<usize> {
        (!self.list.is_empty()).then_some(self.number)
    }

    #[inline(always)]
    pub(crate) fn within(self, keys: Interval<N>) -> Self {
        match self.list {
            [] => Self::single(self.hull.intersect(keys)),
            list => Self::listed(list, self.number, self.hull.intersect(keys)),
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        let [first, .., last] = crossed(self.list, self.hull) else { return self.hull.len() };
        (last.before - first.before) as usize + (self.hull.end() - last.keys.start())
            - (self.hull.start() - first.keys.start())
    }

    /// Its ranges, which rise. None is empty.
    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = Interval<N>> {
        let single = (self.list.is_empty() && !self.hull.is_empty()).then_some(self.hull);
        let listed = crossed(self.list, self.hull).iter();
        single.into_iter().chain(listed.map(move |range| range.keys.intersect(self.hull)))
    }

    /// Calls `each` with the parts of `keys` that its list lacks. It must have a list.
    #[inline]
    pub(crate) fn for_each_gap(&self, keys: Interval<N>, mut each: impl FnMut(Interval<N>)) {
        let mut start = keys.start();
        for range in crossed(self.list, keys) {
            each(Interval::new(start, range.keys.start()));
            start = range.keys.end();
        }
        each(Interval::new(start, keys.end()));
    }
}

/// The [`KeyRanges`] of each of some queries.
#[derive(Clone, Debug, Default)]
pub(crate) struct RangeTable<N> {
    hulls: Vec<Interval<N>>,
    /// Where each query's list lies in `ranges`. It ends with the last query that has one.
    lists: Vec<[u32; 2]>,
    ranges: Vec<Listed<N>>,
    /// The number that the latest list had where it came from, and where it starts in `ranges`.
    latest: Option<(usize, usize)>,
}

impl<N: Copy + Default> RangeTable<N> {
    /// An empty table, with room for so many queries.
    pub(crate) fn new(queries: usize) -> Result<Self> {
        Ok(Self { hulls: collected(queries, std::iter::empty())?, ..Self::default() })
    }

    /// Adds a query. `renumber` must keep keys in their order, but may drop some.
    #[inline]
    pub(crate) fn push<M: Copy>(
        &mut self,
        seen: KeyRanges<M>,
        renumber: impl Fn(Interval<M>) -> Interval<N>,
    ) -> Result<()> {
        let mut hull = renumber(seen.hull);
        if seen.list().is_some() && !hull.is_empty() {
            let first = match self.latest {
                Some((number, first)) if number == seen.number => first,
                _ => {
                    let first = self.ranges.len();
                    reserve(&mut self.ranges, seen.list.len())?;
                    seen.list
                        .iter()
                        .for_each(|it| append(&mut self.ranges, first, renumber(it.keys)));
                    self.latest.insert((seen.number, first)).1
                }
            };
            let own = KeyRanges::listed(&self.ranges[first..], first, hull);
            hull = own.hull;
            if own.list().is_some() {
                let missing = self.hulls.len() + 1 - self.lists.len();
                reserve(&mut self.lists, missing)?;
                self.lists.resize(self.hulls.len(), [0; 2]);
                self.lists.push([first as u32, self.ranges.len() as u32]);
            }
        }
        self.hulls.push(hull);
        Ok(())
    }

    /// The same queries, with their keys numbered as [`push`](Self::push) does it.
    pub(crate) fn renumbered<M: Copy + Default>(
        &self,
        renumber: impl Fn(Interval<N>) -> Interval<M>,
    ) -> Result<RangeTable<M>> {
        if self.lists.is_empty() {
            let hulls = collected(self.len(), self.hulls.iter().copied().map(renumber))?;
            return Ok(RangeTable { hulls, ..RangeTable::default() });
        }
        let mut table = RangeTable::new(self.len())?;
        self.iter().try_for_each(|seen| table.push(seen, &renumber))?;
        Ok(table)
    }

    pub(crate) fn len(&self) -> usize {
        self.hulls.len()
    }

    /// Whether any query sees more than one range.
    #[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
    pub(crate) fn has_gaps(&self) -> bool {
        !self.lists.is_empty()
    }

    #[inline(always)]
    pub(crate) fn get(&self, query: usize) -> KeyRanges<'_, N> {
        let hull = self.hulls[query];
        let Some(&[first, end]) = self.lists.get(query) else { return KeyRanges::single(hull) };
        KeyRanges { hull, list: &self.ranges[first as usize..end as usize], number: first as usize }
    }

    /// How many of `keys` some `queries` see, summed over those.
    pub(crate) fn pairs(&self, queries: Range<usize>, keys: Interval<N>) -> u64 {
        match self.lists.is_empty() {
            true => self.hulls[queries].iter().map(|hull| hull.intersect(keys).len() as u64).sum(),
            false => queries.map(|query| self.get(query).within(keys).len() as u64).sum(),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = KeyRanges<'_, N>> {
        (0..self.len()).map(|query| self.get(query))
    }

    /// The ranges of all lists, and where each query's list lies among them.
    #[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
    pub(crate) fn lists(
        &self,
    ) -> (impl Iterator<Item = Interval<N>>, impl Iterator<Item = [u32; 2]>) {
        let places = self.lists.iter().copied().chain(std::iter::repeat([0; 2]));
        (self.ranges.iter().map(|range| range.keys), places.take(self.len()))
    }
}

/// Rising intervals with gaps between them. Most masks need only a few.
pub(crate) type Runs<N> = SmallVec<[Interval<N>; 4]>;

/// Collects the keys that any of some queries sees. The cost is that of the ranges in which each
/// query differs from the one before.
#[derive(Default)]
pub(crate) struct Union<N: Copy> {
    /// In any order. They may overlap.
    parts: Runs<N>,
    /// The number of the latest list, and the interval within which all of it has been taken.
    taken: Option<(usize, Interval<N>)>,
}

impl<N: Copy> Union<N> {
    #[inline]
    pub(crate) fn add(&mut self, seen: KeyRanges<N>) {
        let (hull, Some(number)) = (seen.hull, seen.list()) else {
            return self.add_range(seen.hull);
        };
        let taken = self.taken.filter(|&(list, taken)| list == number && taken.touches(hull));
        let taken = taken.map_or(Interval::new(0, 0), |(_, taken)| taken);
        self.taken = Some((number, taken.hull(hull)));
        for new in
            [Interval::new(hull.start(), taken.start()), Interval::new(taken.end(), hull.end())]
        {
            seen.within(new).iter().for_each(|range| self.add_range(range));
        }
    }

    #[inline]
    pub(crate) fn add_range(&mut self, range: Interval<N>) {
        // A query's ranges mostly continue those of the one before, and few queries have over two.
        match self.parts.iter_mut().rev().take(2).find(|part| part.touches(range)) {
            _ if range.is_empty() => {}
            Some(part) => *part = part.hull(range),
            None => self.parts.push(range),
        }
    }

    /// The keys, with any gap of up to `slack` keys filled.
    #[inline]
    pub(crate) fn into_runs(self, slack: usize) -> Runs<N> {
        let mut runs = self.parts;
        runs.sort_unstable_by_key(|run| run.start());
        runs.dedup_by(|next, run| {
            let joins = next.start() <= run.end() + slack;
            *run = if joins { run.hull(*next) } else { *run };
            joins
        });
        runs
    }
}
