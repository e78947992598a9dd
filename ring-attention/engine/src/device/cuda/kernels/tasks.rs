//! Cuts the work on one head's mask into tasks, each a sweep of one thread block over runs of tiles.

use std::{cmp::Reverse, ops::Range};

use crate::{
    device::sweeps::{queries_of, seen_by_any},
    spec::{Interval, Packed, RangeTable, Runs, Union},
};

/// A sweep over queries is not cut into shorter tasks than this, since each loads its keys anew.
const LEAST_STEPS: usize = 32;

/// How a launch divides a block. Rows of queries are folded: each query has `group` of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub(crate) rows: usize,
    pub(crate) keys: usize,
    pub(crate) group: usize,
    pub(crate) owner: Owner,
}

/// What a task owns. It sweeps over the other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    /// A tile of rows within one of these spans of queries.
    Queries(Vec<Range<usize>>),
    Keys {
        /// Whether tasks add to the gradients of queries in turn.
        ordered: bool,
        /// Sweeps are cut so that none is longer than one in so many of the launch's steps.
        shares: Option<usize>,
    },
}

/// As in `code/table.cuh`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Task {
    pub(super) rows: Range<usize>,
    pub(super) runs: Vec<Run>,
    pub(super) after: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) first: usize,
    pub(super) steps: usize,
    pub(super) is_partial: bool,
    /// Where its keys end, or the mark that its queries wait for.
    pub(super) bound: usize,
}

impl Task {
    pub(super) fn steps(&self) -> usize {
        self.runs.iter().map(|run| run.steps).sum()
    }
}

impl Tiling {
    /// The tasks of one of a launch's `heads`, which has so many `keys`, in the order that they start in.
    pub(super) fn tasks(
        &self,
        ranges: &RangeTable<Packed>,
        keys: usize,
        heads: usize,
    ) -> Vec<Task> {
        let mut tasks = match self.owner {
            Owner::Queries(ref spans) => self.by_queries(ranges, spans),
            Owner::Keys { shares, .. } => self.cut(self.by_keys(ranges, keys), shares, heads),
        };
        match self.owner {
            // Sweeps run from their last query to their first. So in this order a task reaches a tile no
            // sooner than those that it must wait for there. Under a causal mask it is also longest first.
            Owner::Keys { ordered: true, .. } => tasks.sort_by_key(|task| task.runs[0].first),
            _ => tasks.sort_by_cached_key(|task| Reverse(task.steps())),
        }
        if let Owner::Keys { ordered, .. } = self.owner {
            self.take_turns(&mut tasks, ranges.len(), keys, ordered);
        }
        tasks
    }

    /// Every row is in a task, even if it sees nothing, since its results must still be written.
    fn by_queries(&self, ranges: &RangeTable<Packed>, spans: &[Range<usize>]) -> Vec<Task> {
        let task = |rows: Range<usize>| {
            let queries = queries_of(rows.clone(), self.group);
            let any = seen_by_any(ranges, queries.clone(), self.keys);
            let mut runs = self.runs_of_keys(&any, &seen_by_all(ranges, queries));
            runs.sort_by_key(|run| !run.is_partial);
            Task { rows, runs, after: 0 }
        };
        spans.iter().flat_map(|span| self.tiles_of(span.clone())).map(task).collect()
    }

    fn tiles_of(&self, queries: Range<usize>) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let (rows, end) = (self.rows, queries.end * self.group);
        (queries.start * self.group..end).step_by(rows).map(move |row| row..end.min(row + rows))
    }

    /// Tiles from the start of each run of `any`. Those within `all` are whole.
    fn runs_of_keys(&self, any: &[Interval<Packed>], all: &[Interval<Packed>]) -> Vec<Run> {
        let (mut runs, mut all) = (Vec::new(), all.iter().peekable());
        for keys in any {
            let (start, mut done) = (keys.start(), 0);
            let mut reach = |tile: usize, is_partial| {
                let (first, steps) = (start + done * self.keys, tile - done);
                runs.extend((steps > 0).then(|| Run {
                    first,
                    steps,
                    is_partial,
                    bound: keys.end(),
                }));
                done = tile;
            };
            while let Some(whole) = all.next_if(|whole| whole.end() <= keys.end()) {
                let first = (whole.start() - start).div_ceil(self.keys);
                let end = (whole.end() - start) / self.keys;
                if first < end {
                    reach(first, true);
                    reach(end, false);
                }
            }
            reach(keys.len().div_ceil(self.keys), true);
        }
        runs
    }

    /// Both kinds of tile lie on a fixed grid, because the sums of each have many writers.
    fn by_keys(&self, ranges: &RangeTable<Packed>, keys: usize) -> Vec<Task> {
        let task = |key| Task { rows: key..keys.min(key + self.keys), runs: Vec::new(), after: 0 };
        let mut tasks: Vec<_> = (0..keys).step_by(self.keys).map(task).collect();
        for rows in self.tiles_of(0..ranges.len()).rev() {
            let (queries, mut any) = (queries_of(rows.clone(), self.group), Union::default());
            for seen in seen_by_any(ranges, queries.clone(), 1) {
                let start = seen.start() - seen.start() % self.keys;
                any.add_range(Interval::new(start, seen.end().next_multiple_of(self.keys)));
            }
            for run in self.runs_of_keys(&any.into_runs(0), &seen_by_all(ranges, queries)) {
                for task in &mut tasks[run.first / self.keys..][..run.steps] {
                    self.extend(
                        &mut task.runs,
                        Run { first: rows.start, steps: 1, bound: 0, ..run },
                    );
                }
            }
        }
        tasks.retain(|task| !task.runs.is_empty());
        tasks
    }

    /// Adds a run of queries to the end of a sweep.
    fn extend(&self, runs: &mut Vec<Run>, next: Run) {
        match runs.last_mut() {
            Some(last)
                if (last.first, last.is_partial, last.bound)
                    == (next.first + last.steps * self.rows, next.is_partial, next.bound) =>
            {
                last.steps += next.steps;
            }
            _ => runs.push(next),
        }
    }

    /// Each tile of a sweep over queries, as a run of its own.
    fn steps(&self, runs: Vec<Run>) -> impl Iterator<Item = Run> {
        let rows = self.rows;
        runs.into_iter().flat_map(move |run| {
            (0..run.steps).map(move |step| Run { first: run.first - step * rows, steps: 1, ..run })
        })
    }

    /// With few K/V heads there are few tiles of keys, and the longest sweep would leave the card idle.
    fn cut(&self, tasks: Vec<Task>, shares: Option<usize>, heads: usize) -> Vec<Task> {
        let Some(shares) = shares else { return tasks };
        let most = (tasks.iter().map(Task::steps).sum::<usize>() * heads / shares).max(LEAST_STEPS);
        let mut pieces: Vec<Task> = Vec::new();
        for task in tasks {
            if task.steps() <= most {
                pieces.push(task);
                continue;
            }
            // All sweeps are cut at the same rows, so that their pieces run in step.
            let mut section = None;
            for step in self.steps(task.runs) {
                let own = step.first / self.rows / most;
                match pieces.last_mut().filter(|_| section == Some(own)) {
                    Some(piece) => self.extend(&mut piece.runs, step),
                    None => {
                        pieces.push(Task { rows: task.rows.clone(), runs: vec![step], after: 0 })
                    }
                }
                section = Some(own);
            }
        }
        pieces
    }

    /// Tells each task the marks of those before it that add to the same sums.
    fn take_turns(&self, tasks: &mut [Task], queries: usize, keys: usize, ordered: bool) {
        let mut of_keys = vec![0; keys.div_ceil(self.keys)];
        let mut of_queries = vec![0; (queries * self.group).div_ceil(self.rows)];
        for (mark, task) in (1..).zip(tasks) {
            task.after = std::mem::replace(&mut of_keys[task.rows.start / self.keys], mark);
            if ordered {
                for step in self.steps(std::mem::take(&mut task.runs)) {
                    let bound = std::mem::replace(&mut of_queries[step.first / self.rows], mark);
                    self.extend(&mut task.runs, Run { bound, ..step });
                }
            }
        }
    }
}

/// The keys that every one of some `queries` sees.
fn seen_by_all(ranges: &RangeTable<Packed>, queries: Range<usize>) -> Runs<Packed> {
    let hulls = queries.clone().map(|query| ranges.get(query).hull);
    let mut all: Runs<_> = hulls.reduce(Interval::intersect).into_iter().collect();
    all.retain(|keys| !keys.is_empty());
    let mut latest = None;
    for seen in queries.map(|query| ranges.get(query)) {
        // Neighbours mostly share a list, and the hulls are already taken.
        if seen.list().is_some_and(|list| latest.replace(list) != Some(list)) {
            all = all.iter().flat_map(|&keys| seen.within(keys).iter()).collect();
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::{
        spec::{Mask, Sequence},
        tests::{random::sequences, seeded},
    };

    fn ranges_of(sequence: &Sequence) -> RangeTable<Packed> {
        let mut reader = Mask::new(sequence).unwrap().reader(0);
        let mut ranges = RangeTable::new(sequence.queries).unwrap();
        for query in 0..sequence.queries {
            ranges
                .push(reader.seen(query), |keys| Interval::new(keys.start(), keys.end()))
                .unwrap();
        }
        ranges
    }

    /// Each tile of a task, as its rows of queries and its keys, with its run.
    fn tiles(tiling: &Tiling, task: &Task, rows: usize) -> Vec<([Range<usize>; 2], Run)> {
        let tile = |run: &Run, step: usize| match tiling.owner {
            Owner::Queries(_) => {
                let first = run.first + step * tiling.keys;
                [task.rows.clone(), first..run.bound.min(first + tiling.keys)]
            }
            Owner::Keys { .. } => {
                let first = run.first - step * tiling.rows;
                [first..rows.min(first + tiling.rows), task.rows.clone()]
            }
        };
        let of_run = |&run: &Run| (0..run.steps).map(move |step| (tile(&run, step), run));
        task.runs.iter().flat_map(of_run).collect()
    }

    proptest! {
        #![proptest_config(seeded(60))]

        #[test]
        fn tiles_cover_each_visible_pair_once_and_are_whole_exactly_if_they_hide_nothing(
            (sequence, _) in sequences().prop_filter("no entry", |(_, batch)| *batch > 0),
            [rows, keys] in [select(&[4usize, 16][..]), select(&[4usize, 16][..])],
            group in 1..=3usize,
            cut in 0..=400usize,
        ) {
            let (ranges, queries) = (ranges_of(&sequence), sequence.queries);
            let sees = |row: usize, key| ranges.get(row / group).within(Interval::new(key, key + 1)).len() == 1;
            let spans = vec![0..cut.min(queries), cut.min(queries)..queries];
            for owner in [Owner::Queries(spans), Owner::Keys { ordered: true, shares: Some(1000) }] {
                let tiling = Tiling { rows, keys, group, owner };
                let mut visits = vec![vec![0; sequence.keys]; queries * group];
                for task in tiling.tasks(&ranges, sequence.keys, 1) {
                    for ([rows, own], run) in tiles(&tiling, &task, queries * group) {
                        let pairs = || rows.clone().flat_map(|row| own.clone().map(move |key| (row, key)));
                        pairs().for_each(|(row, key)| visits[row][key] += 1);
                        prop_assert_eq!(run.is_partial, own.len() < keys || pairs().any(|(row, key)| !sees(row, key)));
                    }
                }
                for (row, visits) in visits.iter().enumerate() {
                    prop_assert!(visits.iter().enumerate().all(|(key, &n)| n == 1 || (n == 0 && !sees(row, key))));
                }
            }
        }

        /// Tasks that run one at a time, in their order, find each turn ready. So none waits for a later one.
        #[test]
        fn each_turn_follows_the_last_task_that_had_it(
            (sequence, _) in sequences().prop_filter("no entry", |(_, batch)| *batch > 0),
        ) {
            let owner = Owner::Keys { ordered: true, shares: Some(1000) };
            let tiling = Tiling { rows: 4, keys: 8, group: 2, owner };
            let (mut of_rows, mut of_keys) = (vec![0; 2 * sequence.queries], vec![0; sequence.keys]);
            for (mark, task) in (1..).zip(tiling.tasks(&ranges_of(&sequence), sequence.keys, 1)) {
                for ([rows, _], run) in tiles(&tiling, &task, of_rows.len()) {
                    prop_assert_eq!(std::mem::replace(&mut of_rows[rows.start], mark), run.bound);
                }
                prop_assert_eq!(std::mem::replace(&mut of_keys[task.rows.start], mark), task.after);
            }
        }
    }

    #[test]
    fn a_causal_mask_takes_two_runs_a_task_and_starts_with_the_longest() {
        let ranges = ranges_of(&Sequence::new(4096).causal());
        let everything = 0..4096;
        for owner in [Owner::Queries(vec![everything]), Owner::Keys { ordered: true, shares: None }]
        {
            let tasks = Tiling { rows: 64, keys: 64, group: 1, owner }.tasks(&ranges, 4096, 1);
            assert!(tasks.iter().map(Task::steps).eq((1..=64).rev()));
            assert!(tasks.iter().all(|task| task.runs.len() <= 2));
        }
    }

    #[test]
    fn long_sweeps_are_cut_only_where_there_are_too_few_to_fill_the_card() {
        let ranges = ranges_of(&Sequence::new(4096).causal());
        let owner = Owner::Keys { ordered: true, shares: Some(400) };
        let tiling = Tiling { rows: 64, keys: 128, group: 8, owner };
        let longest = |heads| tiling.tasks(&ranges, 4096, heads).iter().map(Task::steps).max();
        // One head has 8,448 steps.
        assert_eq!([1, 4, 32].map(longest), [LEAST_STEPS, 84, 512].map(Some));
    }
}
