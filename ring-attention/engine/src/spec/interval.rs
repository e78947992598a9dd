//! Runs of tokens, typed by how the tokens are numbered.

use std::{cmp::Reverse, marker::PhantomData};

use crate::error::{Result, collected};

/// The most queries, and the most keys.
pub(super) const MAX_TOKENS: usize = 1 << 28;

/// Numbers tokens by their position in the whole sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Global;

/// Numbers tokens by their row in one rank's shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Local;

/// Numbers tokens by their row in a K/V block, which holds some of a shard's rows with the gaps
/// between them closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Packed;

/// The tokens from `start` to just before `end`. All empty intervals are equal.
///
/// `N` is [`Global`], [`Local`] or [`Packed`], so that the compiler catches a mix-up of the three
/// numberings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interval<N> {
    start: u32,
    end: u32,
    numbering: PhantomData<N>,
}

impl<N: Copy> Interval<N> {
    /// Both ends must be within the limit on tokens.
    pub(crate) fn new(start: usize, end: usize) -> Self {
        let (start, end) = if start < end { (start as u32, end as u32) } else { (0, 0) };
        Self { start, end, numbering: PhantomData }
    }

    pub(crate) fn start(self) -> usize {
        self.start as usize
    }

    pub(crate) fn end(self) -> usize {
        self.end as usize
    }

    pub(crate) fn len(self) -> usize {
        self.end() - self.start()
    }

    pub(crate) fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub(crate) fn intersect(self, other: Self) -> Self {
        Self::new(self.start().max(other.start()), self.end().min(other.end()))
    }

    /// Whether they overlap or are neighbours.
    pub(crate) fn touches(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    /// The shortest interval that holds both.
    pub(crate) fn hull(self, other: Self) -> Self {
        match (self.is_empty(), other.is_empty()) {
            (true, _) => other,
            (_, true) => self,
            _ => Self::new(self.start().min(other.start()), self.end().max(other.end())),
        }
    }
}

/// A set of tokens, as rising intervals with gaps between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct IntervalSet<N> {
    /// Each interval, with the number of tokens before it.
    runs: Vec<(Interval<N>, usize)>,
}

impl<N: Copy> FromIterator<Interval<N>> for IntervalSet<N> {
    fn from_iter<I: IntoIterator<Item = Interval<N>>>(intervals: I) -> Self {
        fn merged<N: Copy>(intervals: impl Iterator<Item = Interval<N>>) -> Vec<Interval<N>> {
            let mut runs = Vec::new();
            let filled = intervals.filter(|interval| !interval.is_empty());
            let last = filled.reduce(|run, next| {
                if run.touches(next) {
                    return run.hull(next);
                }
                runs.push(run);
                next
            });
            runs.extend(last);
            runs
        }
        // Merging comes before sorting, because the ranges of neighbouring queries mostly overlap,
        // which leaves little to sort.
        let mut runs = merged(intervals.into_iter());
        runs.sort_unstable_by_key(|run| run.start);
        let with_offset = |before: &mut usize, run: Interval<N>| {
            Some((run, std::mem::replace(before, *before + run.len())))
        };
        Self { runs: merged(runs.into_iter()).into_iter().scan(0, with_offset).collect() }
    }
}

impl<N: Copy> IntervalSet<N> {
    /// Builds a set from rising intervals that do not overlap. Once those that touch are joined,
    /// there must be no more than `most`. Room for that many is reserved first, and it is an error
    /// if that fails.
    pub(crate) fn from_rising(
        most: usize,
        intervals: impl Iterator<Item = Interval<N>>,
    ) -> Result<Self> {
        let mut runs: Vec<(Interval<N>, usize)> = collected(most, std::iter::empty())?;
        for next in intervals.filter(|interval| !interval.is_empty()) {
            match runs.last_mut() {
                Some((run, _)) if run.end == next.start => run.end = next.end,
                last => {
                    let before = last.map_or(0, |(run, before)| *before + run.len());
                    runs.push((next, before));
                }
            }
        }
        Ok(Self { runs })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Interval<N>> {
        self.runs.iter().map(|&(run, _)| run)
    }

    pub(crate) fn len(&self) -> usize {
        self.runs.last().map_or(0, |(run, before)| before + run.len())
    }

    /// How many of the set's tokens come before `token`.
    fn count_below(&self, token: usize) -> usize {
        let after = self.runs.partition_point(|(run, _)| run.start() < token);
        let last = self.runs[..after].last();
        last.map_or(0, |(run, before)| before + token.min(run.end()) - run.start())
    }

    /// Renumbers the set's tokens within `interval` by their place in the set. That closes the
    /// gaps, so they are again one interval.
    pub(crate) fn pack(&self, interval: Interval<N>) -> Interval<Packed> {
        Interval::new(self.count_below(interval.start()), self.count_below(interval.end()))
    }

    /// The tokens of this set that `other` lacks.
    pub(crate) fn without(&self, other: &Self) -> Self {
        let mut holes = other.iter().peekable();
        let mut kept = Vec::new();
        for run in self.iter() {
            let mut start = run.start();
            while let Some(hole) = holes.next_if(|hole| hole.end() <= run.end()) {
                kept.push(Interval::new(start, hole.start()));
                start = start.max(hole.end());
            }
            kept.push(Interval::new(
                start,
                holes.peek().map_or(run.end(), |hole| hole.start().min(run.end())),
            ));
        }
        kept.into_iter().collect()
    }

    /// A superset with at most `runs` intervals, made by filling this set's narrowest gaps.
    pub(crate) fn coarse(self, runs: usize) -> Self {
        if self.runs.len() <= runs {
            return self;
        }
        let gap = |(before, after): (Interval<N>, Interval<N>)| {
            Interval::new(before.end(), after.start())
        };
        let mut gaps: Vec<_> = self.iter().zip(self.iter().skip(1)).map(gap).collect();
        gaps.select_nth_unstable_by_key(runs - 1, |gap| (Reverse(gap.len()), gap.start));
        let hull = self.iter().reduce(Interval::hull).into_iter().collect::<Self>();
        hull.without(&gaps[..runs - 1].iter().copied().collect())
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        other.iter().all(|run| self.pack(run).len() == run.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(intervals: &[(usize, usize)]) -> IntervalSet<Local> {
        intervals.iter().map(|&(start, end)| Interval::new(start, end)).collect()
    }

    #[test]
    fn a_set_merges_what_touches_in_any_order() {
        let merged = set(&[(8, 9), (2, 4), (7, 3), (12, 14), (4, 6), (9, 10), (0, 3)]);
        assert_eq!(
            merged.iter().map(|run| (run.start, run.end)).collect::<Vec<_>>(),
            [(0, 6), (8, 10), (12, 14)]
        );
        assert_eq!(merged.len(), 10);
    }

    #[test]
    fn a_difference_keeps_what_the_other_lacks() {
        let (rows, holes) =
            (set(&[(2, 9), (12, 15), (20, 22)]), set(&[(0, 1), (4, 5), (8, 13), (20, 30)]));
        assert_eq!(rows.without(&holes), set(&[(2, 4), (5, 8), (13, 15)]));
    }

    #[test]
    fn a_coarse_set_keeps_the_widest_gaps() {
        let rows = set(&[(0, 1), (2, 3), (9, 10), (12, 13), (20, 21)]);
        assert_eq!(rows.coarse(3), set(&[(0, 3), (9, 13), (20, 21)]));
    }

    #[test]
    fn packing_closes_the_gaps() {
        let rows = set(&[(2, 4), (8, 11)]);
        assert_eq!(rows.pack(Interval::new(3, 10)), Interval::new(1, 4));
        assert!(rows.pack(Interval::new(4, 8)).is_empty());
        assert!(rows.contains(&set(&[(3, 4), (8, 11)])) && !rows.contains(&set(&[(3, 5)])));
    }
}
