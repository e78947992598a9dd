//! The balanced layout: equal tokens and equal work for every rank, with few cuts.
//!
//! Lay the tokens that no rank has yet in a circle, and slide an arc of one shard's length round
//! it. The arc's work changes gradually and averages a fair share, so somewhere it is a fair share.
//! One rank after another takes such an arc, which makes at most two cuts each. Among the fair
//! arcs, a rank prefers the one whose cuts leave the fewest keys that queries on both sides need. A
//! cut between documents leaves none.

use crate::spec::{Global, Interval, IntervalSet, Mask, MaskReader};

/// How far from a fair share of work an arc may be, for the sake of better cuts.
const SLACK: f64 = 0.01;
/// About how many slices there are in all, unless the bounds below overrule it.
const SLICES: usize = 1 << 14;
const MIN_SLICES_PER_RANK: usize = 32;
const MAX_SLICES_PER_RANK: usize = 256;

/// Neighbouring queries, whose work counts as spread evenly over them.
#[derive(Clone, Copy)]
struct Slice {
    start: usize,
    len: usize,
    /// Its visible query-key pairs.
    work: f64,
    /// The cost of a cut just before the slice: the keys that the queries on both sides of it would
    /// need.
    before: u64,
    /// The highest such cost of a cut within the slice.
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
    let count = ranks * (SLICES / ranks).clamp(MIN_SLICES_PER_RANK, MAX_SLICES_PER_RANK);
    let pairs = |mut reader: MaskReader| -> u64 {
        (0..tokens).map(|query| reader.seen(query).len() as u64).sum()
    };
    let all: u64 = variants.clone().map(|variant| pairs(mask.reader(variant))).sum();
    let (most_work, most_tokens) = (all / count as u64 + 1, tokens.div_ceil(count));

    let mut walks: Vec<_> =
        variants.map(|variant| (mask.reader(variant), Interval::default())).collect();
    let mut slices: Vec<Slice> = Vec::new();
    let mut sum = 0;
    for query in 0..tokens {
        // The query's work, and the keys that it shares with the one before.
        let (mut work, mut shared) = (0, 0);
        for (reader, previous) in &mut walks {
            let seen = reader.seen(query);
            work += seen.len() as u64;
            shared += seen.within(std::mem::replace(previous, seen.hull)).len() as u64;
        }
        // Where a cut is free, a slice may end at a quarter of its usual size, so that slices tend
        // to start where documents do.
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
        // The arc's end is a cut already, so it costs a later arc nothing to start there.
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
    let (mut best_merit, mut best) = ((f64::INFINITY, 0, 0.0), 0);
    for (first, slice) in circle.iter().enumerate() {
        while held + at(last).len <= tokens && last + 1 < first + circle.len() {
            (held, sum, last) = (held + at(last).len, sum + at(last).work, last + 1);
        }
        let (end, rest) = (at(last), tokens.saturating_sub(held));
        let error = (sum + end.work * rest as f64 / end.len as f64 - fair).abs();
        let cuts = slice.before + if rest == 0 { end.before } else { end.within };
        // Lower is better. All errors within the slack tie on the first term, so the cuts decide
        // among them, and then the error itself.
        let merit = (error.max(SLACK * fair), cuts, error);
        if merit < best_merit {
            (best_merit, best) = (merit, first);
        }
        if last > first {
            (held, sum) = (held - slice.len, sum - slice.work);
        } else {
            last += 1;
        }
    }
    best
}
