//! The tokens that one rank holds, or a few neighbouring ranks together.

use crate::{
    error::{Result, collected},
    spec::{Global, Interval, IntervalSet, Local},
};

/// A regular pattern of `len` positions from `start`: the first `width` out of every `step`. In a
/// run with no gaps, both are 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) start: usize,
    pub(crate) step: usize,
    width: usize,
    pub(crate) len: usize,
}

impl Run {
    pub(super) fn dense(start: usize, end: usize) -> Self {
        Self { start, step: 1, width: 1, len: end - start }
    }

    /// The run with this pattern that has all its positions before `end`.
    pub(crate) fn strided(start: usize, end: usize, width: usize, step: usize) -> Self {
        let endless = Self { start, step, width, len: usize::MAX };
        Self { len: endless.below(end), ..endless }
    }

    fn position(&self, row: usize) -> usize {
        match self.width {
            1 => self.start + row * self.step,
            width => self.start + row / width * self.step + row % width,
        }
    }

    /// How many of the positions come before `position`.
    fn below(&self, position: usize) -> usize {
        let distance = position.saturating_sub(self.start);
        self.len.min(match self.step {
            1 => distance,
            step => distance / step * self.width + (distance % step).min(self.width),
        })
    }
}

/// The global positions of the tokens that a rank or a group holds, in rising order. Its rows are
/// numbered in that order.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    /// Each run, with the number of rows before it. None is empty.
    runs: Vec<(Run, usize)>,
}

/// The runs must rise.
impl FromIterator<Run> for Shard {
    fn from_iter<I: IntoIterator<Item = Run>>(runs: I) -> Self {
        let with_offset = |before: &mut usize, run: Run| {
            Some((run, std::mem::replace(before, *before + run.len)))
        };
        Self { runs: runs.into_iter().filter(|run| run.len > 0).scan(0, with_offset).collect() }
    }
}

impl Shard {
    pub(crate) fn whole(tokens: usize) -> Self {
        [Run::dense(0, tokens)].into_iter().collect()
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().map(|(run, _)| run)
    }

    pub(crate) fn len(&self) -> usize {
        self.runs.last().map_or(0, |(run, before)| before + run.len)
    }

    /// The global position of one of the rows.
    pub(crate) fn position(&self, row: usize) -> usize {
        let (run, before) = &self.runs[self.runs.partition_point(|&(_, first)| first <= row) - 1];
        run.position(row - before)
    }

    /// The global position of each row.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.runs().flat_map(|run| (0..run.len).map(|row| run.position(row)))
    }

    /// The global positions of some rows.
    pub(crate) fn positions_of(&self, rows: &IntervalSet<Local>) -> Result<Vec<u32>> {
        let each = rows.iter().flat_map(|run| run.start()..run.end());
        collected(rows.len(), each.map(|row| self.position(row) as u32))
    }

    /// The rows whose positions lie in `tokens`. Positions rise, so they are again one interval.
    pub(crate) fn rows(&self, tokens: Interval<Global>) -> Interval<Local> {
        let below = |position: usize| {
            let begun = &self.runs[..self.runs.partition_point(|(run, _)| run.start < position)];
            begun.last().map_or(0, |(run, before)| before + run.below(position))
        };
        Interval::new(below(tokens.start()), below(tokens.end()))
    }

    pub(crate) fn rows_of(&self, tokens: &IntervalSet<Global>) -> IntervalSet<Local> {
        tokens.iter().map(|run| self.rows(run)).collect()
    }

    /// The rows that hold the tokens of `part`.
    pub(crate) fn rows_holding(&self, part: &Self) -> Result<IntervalSet<Local>> {
        // A run with gaps has an interval for each of its tokens.
        let most = part.runs().map(|run| if run.step == 1 { 1 } else { run.len }).sum();
        let rows = part.positions().map(|at| self.rows(Interval::new(at, at + 1)));
        IntervalSet::from_rising(most, rows)
    }
}
