//! Equal tokens and equal work for every rank, with few cuts.
//!
//! Lay the tokens that are left in a circle, and slide an arc of one rank's length round it. Its work
//! changes by little at a time and averages a fair share, so somewhere it is a fair share. Each rank
//! in turn takes such an arc, which makes two cuts at most. Among the fair arcs it takes the one whose
//! cuts split the fewest keys between ranks, and a cut between documents splits none.

use crate::spec::{Global, Interval, IntervalSet, Mask};

/// How far from a fair share of work an arc may be, for the sake of better cuts.
const SLACK: f64 = 0.01;
/// About how many slices there are in all, and the bounds on their number for each rank.
const SLICES: usize = 1 << 14;
const SLICES_PER_RANK: (usize, usize) = (32, 256);

/// Neighbouring queries, whose work counts as spread evenly over them.
#[derive(Clone, Copy)]
struct Slice {
    start: usize,
    len: usize,
    /// Visible pairs.
    work: f64,
    /// The keys that both sides would need, after a cut before the slice and at most after one within it.
    before: u64,
    within: u64,
}

/// Each rank's queries.
pub(super) fn partition(mask: &Mask, ranks: usize) -> Vec<IntervalSet<Global>> {
    let (tokens, mut circle) = (mask.queries(), slices(mask, ranks));
    let mut shards: Vec<IntervalSet<Global>> = (0..ranks)
        .map(|rank| take(&mut circle, tokens / ranks + usize::from(rank < tokens % ranks)))
        .collect();
    // Neighbours in the sequence become neighbours in the ring.
    shards.sort_by_key(|shard| shard.iter().next().map_or(usize::MAX, Interval::start));
    shards
}

/// Cuts the queries into slices that are small both in tokens and in work.
fn slices(mask: &Mask, ranks: usize) -> Vec<Slice> {
    let (tokens, variants) = (mask.queries(), 0..mask.batch().variants());
    let walk = |variant| mask.ranges(variant, 0..tokens);
    let count = ranks * (SLICES / ranks).clamp(SLICES_PER_RANK.0, SLICES_PER_RANK.1);
    let all: u64 = variants.clone().flat_map(walk).map(|range| range.len() as u64).sum();
    let (most_work, most_tokens) = (all / count as u64 + 1, tokens.div_ceil(count));

    let mut walks: Vec<_> = variants.map(|variant| (walk(variant), Interval::default())).collect();
    let mut slices: Vec<Slice> = Vec::new();
    let mut sum = 0;
    for query in 0..tokens {
        // The query's work, and the keys that it shares with the one before.
        let (mut work, mut shared) = (0, 0);
        for (ranges, previous) in &mut walks {
            let range = ranges.next().unwrap_or_default();
            work += range.len() as u64;
            shared += range.intersect(std::mem::replace(previous, range)).len() as u64;
        }
        let filled = |len: usize, parts: u64| {
            len * parts as usize >= most_tokens || sum >= most_work / parts
        };
        match slices.last_mut() {
            Some(slice) if !filled(slice.len, if shared == 0 { 4 } else { 1 }) => {
                sum += work;
                (slice.len, slice.within) = (slice.len + 1, slice.within.max(shared));
                slice.work = sum as f64;
            }
            _ => {
                sum = work;
                let (before, within) = (shared, shared);
                slices.push(Slice { start: query, len: 1, work: work as f64, before, within });
            }
        }
    }
    slices
}

/// Removes the best arc of `tokens` from the circle.
fn take(circle: &mut Vec<Slice>, tokens: usize) -> IntervalSet<Global> {
    if tokens == 0 {
        return IntervalSet::default();
    }
    let first = best_start(circle, tokens);
    circle.rotate_left(first);
    let (mut arc, mut missing, mut whole) = (Vec::new(), tokens, 0);
    for slice in circle.iter_mut() {
        // What follows the arc is cut off already, so a later arc may start there for nothing.
        slice.before = 0;
        let taken = missing.min(slice.len);
        slice.work *= 1.0 - taken as f64 / slice.len as f64;
        arc.push(Interval::new(slice.start, slice.start + taken));
        (slice.start, slice.len, missing) =
            (slice.start + taken, slice.len - taken, missing - taken);
        if slice.len > 0 {
            break;
        }
        whole += 1;
    }
    circle.drain(..whole);
    arc.into_iter().collect()
}

/// The slice at which the best arc starts.
fn best_start(circle: &[Slice], tokens: usize) -> usize {
    let left: usize = circle.iter().map(|slice| slice.len).sum();
    let fair = circle.iter().map(|slice| slice.work).sum::<f64>() * tokens as f64 / left as f64;
    let at =
        |index: usize| &circle[if index < circle.len() { index } else { index - circle.len() }];

    // The arc holds all of the slices from `first` to just before `last`, and some of that one.
    let (mut last, mut held, mut sum) = (0, 0, 0.0);
    let mut best = ((f64::INFINITY, 0, 0.0), 0);
    for (first, slice) in circle.iter().enumerate() {
        while held + at(last).len <= tokens && last + 1 < first + circle.len() {
            (held, sum, last) = (held + at(last).len, sum + at(last).work, last + 1);
        }
        let (end, rest) = (at(last), tokens.saturating_sub(held));
        let error = (sum + end.work * rest as f64 / end.len as f64 - fair).abs();
        let cuts = slice.before + if rest == 0 { end.before } else { end.within };
        let merit = (error.max(SLACK * fair), cuts, error);
        if merit < best.0 {
            best = (merit, first);
        }
        if last > first {
            (held, sum) = (held - slice.len, sum - slice.work);
        } else {
            last += 1;
        }
    }
    best.1
}
