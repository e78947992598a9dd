//! Which tokens each rank holds.

use std::fmt;

use crate::interval::{Global, Interval, IntervalSet, Local};

/// How tokens are dealt to the ranks. Each rank holds its own in rising order, and no two shards
/// differ in length by more than one. The layout never changes the result beyond rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Whichever of the others costs the busiest rank least under the mask, in work and traffic.
    #[default]
    Auto,
    /// One run each. Sends least under a window, or with short documents.
    Contiguous,
    /// One run from the front and its mirror from the back. Evens out a causal mask.
    Zigzag,
    /// One token at a time, in turn. Evens out any mask, and sends most.
    Striped,
}

impl Layout {
    /// The layouts that `Auto` chooses from, the preferred first.
    pub(crate) const FIXED: [Self; 3] = [Self::Contiguous, Self::Zigzag, Self::Striped];

    /// The share of `tokens` that `rank` holds.
    pub(crate) fn shard(self, tokens: usize, ranks: usize, rank: usize) -> Shard {
        let (least, longer) = (tokens / ranks, tokens % ranks);
        let own = least + usize::from(rank < longer);
        // What the ranks before this one hold, if each holds `part` of its share.
        let before = |part: fn(usize) -> usize| {
            rank.min(longer) * part(least + 1) + rank.saturating_sub(longer) * part(least)
        };
        let run = |start, len| Run { start, step: 1, len };
        let runs = match self {
            Self::Auto | Self::Contiguous => vec![run(before(|share| share), own)],
            Self::Zigzag => vec![
                run(before(|share| share.div_ceil(2)), own.div_ceil(2)),
                run(tokens - before(|share| share / 2) - own / 2, own / 2),
            ],
            Self::Striped => vec![Run { start: rank, step: ranks, len: own }],
        };
        Shard { runs }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One rank's tokens.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    runs: Vec<Run>,
}

/// Evenly spaced positions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) start: usize,
    pub(crate) step: usize,
    pub(crate) len: usize,
}

impl Shard {
    pub(crate) fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub(crate) fn len(&self) -> usize {
        self.runs.iter().map(|run| run.len).sum()
    }

    /// The global position of each row.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| (0..run.len).map(|index| run.start + index * run.step))
    }

    /// The global positions of some rows.
    pub(crate) fn positions_of(&self, rows: &IntervalSet<Local>) -> Vec<u32> {
        let mut runs = self.runs.iter().peekable();
        let mut first = 0;
        let position = |row: usize| {
            while let Some(run) = runs.next_if(|run| row >= first + run.len) {
                first += run.len;
            }
            runs.peek().map(|run| (run.start + (row - first) * run.step) as u32)
        };
        rows.iter().flat_map(|run| run.start()..run.end()).filter_map(position).collect()
    }

    /// The rows whose positions lie in `tokens`. Positions rise, so they are again one interval.
    pub(crate) fn rows(&self, tokens: Interval<Global>) -> Interval<Local> {
        let below = |position: usize| {
            let of = |run: &Run| position.saturating_sub(run.start).div_ceil(run.step).min(run.len);
            self.runs.iter().map(of).sum()
        };
        Interval::new(below(tokens.start()), below(tokens.end()))
    }

    pub(crate) fn rows_of(&self, tokens: &IntervalSet<Global>) -> IntervalSet<Local> {
        tokens.iter().map(|run| self.rows(run)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealt(layout: Layout, tokens: usize, ranks: usize) -> Vec<Vec<usize>> {
        (0..ranks).map(|rank| layout.shard(tokens, ranks, rank).positions().collect()).collect()
    }

    #[test]
    fn seven_tokens_on_three_ranks() {
        assert_eq!(dealt(Layout::Contiguous, 7, 3), [vec![0, 1, 2], vec![3, 4], vec![5, 6]]);
        assert_eq!(dealt(Layout::Zigzag, 7, 3), [vec![0, 1, 6], vec![2, 5], vec![3, 4]]);
        assert_eq!(dealt(Layout::Striped, 7, 3), [vec![0, 3, 6], vec![1, 4], vec![2, 5]]);
    }

    #[test]
    fn every_token_is_dealt_once_in_rising_and_even_shards() {
        for layout in Layout::FIXED {
            for (tokens, ranks) in (0..40).flat_map(|tokens| (1..10).map(move |n| (tokens, n))) {
                let shards = dealt(layout, tokens, ranks);
                for (rank, positions) in shards.iter().enumerate() {
                    assert!(positions.is_sorted());
                    assert!((tokens / ranks..=tokens.div_ceil(ranks)).contains(&positions.len()));
                    let shard = layout.shard(tokens, ranks, rank);
                    for end in 0..=tokens {
                        let below = positions.iter().filter(|&&position| position < end).count();
                        assert_eq!(shard.rows(Interval::new(0, end)).len(), below);
                    }
                }
                let mut all = shards.concat();
                all.sort_unstable();
                assert_eq!(all, (0..tokens).collect::<Vec<_>>());
            }
        }
    }
}
