//! Turns a sequence's options into the keys that each query sees. Under every option, and so under
//! all of them together, those keys are one range.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Range,
};

use twox_hash::XxHash64;

use super::{
    interval::{Global, Interval},
    sequence::Sequence,
};
use crate::error::{Result, require};

/// The most key ranges in a mask: its queries, times the batch size if it depends on the entry.
const MAX_RANGES: usize = 1 << 30;

/// The batch size that a mask requires, if any of its options has a value for each batch entry.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BatchSize(Option<FixedBatch>);

#[derive(Clone, Copy, Debug)]
struct FixedBatch {
    size: usize,
    /// The name of the option that fixed it, for error messages.
    option: &'static str,
}

impl BatchSize {
    fn fix(&mut self, size: usize, option: &'static str) -> Result<()> {
        let FixedBatch { size: fixed, option: by } =
            *self.0.get_or_insert(FixedBatch { size, option });
        require!(
            size == fixed,
            "{option} is for a batch of {size}, but {by} is for one of {fixed}"
        );
        Ok(())
    }

    pub(crate) fn check(self, batch: usize) -> Result<()> {
        let Some(FixedBatch { size: fixed, option: by }) = self.0 else { return Ok(()) };
        require!(batch == fixed, "{by} is for a batch of {fixed}, but q has a batch of {batch}");
        Ok(())
    }

    /// The number of variants of the mask: one for each batch entry, or one that all entries share.
    pub(crate) fn variants(self) -> usize {
        self.0.map_or(1, |fixed| fixed.size)
    }

    /// The variant that a batch entry uses.
    pub(crate) fn variant(self, entry: usize) -> usize {
        self.0.map_or(0, |_| entry)
    }
}

impl Sequence {
    /// Checks the options against each other and against a batch size, without any ranks.
    pub fn check(&self, batch: usize) -> Result<()> {
        Mask::new(self)?.batch().check(batch)
    }
}

/// A [`Sequence`] whose options have been checked.
pub(crate) struct Mask<'a> {
    sequence: &'a Sequence,
    documents: Option<Documents<'a>>,
    batch: BatchSize,
}

/// The boundaries of the documents, among the queries and among the keys.
#[derive(Clone, Copy)]
struct Documents<'a> {
    q_ends: &'a [usize],
    k_ends: &'a [usize],
}

impl<'a> Mask<'a> {
    pub(crate) fn new(sequence: &'a Sequence) -> Result<Self> {
        let Sequence { queries, keys, .. } = *sequence;
        let limit = Sequence::MAX_TOKENS;
        require!(
            queries.max(keys) <= limit,
            "{} tokens are past the limit of {limit}",
            queries.max(keys)
        );

        let mut batch = BatchSize::default();
        if let Some(lengths) = &sequence.key_lengths {
            batch.fix(lengths.len(), "key_lengths")?;
            for (entry, &length) in lengths.iter().enumerate() {
                require!(length <= keys, "key_lengths[{entry}] is {length}, past the {keys} keys");
            }
        }
        if let Some(offsets) = &sequence.query_offset {
            batch.fix(offsets.len(), "query_offset")?;
        }
        if let Some(lists) = &sequence.key_ranges {
            if lists.len() != 1 {
                batch.fix(lists.len(), "key_ranges")?;
            }
            for (entry, list) in lists.iter().enumerate() {
                let given = list.len();
                require!(given == queries, "key_ranges has {given} ranges for {queries} queries");
                for (query, range) in list.iter().enumerate() {
                    require!(
                        range.start <= range.end && range.end <= keys,
                        "key_ranges[{entry}][{query}] is {range:?}, which is not a range within \
                         the {keys} keys"
                    );
                }
            }
        }
        let variants = batch.variants();
        require!(
            variants.saturating_mul(queries) <= MAX_RANGES,
            "{variants} masks of {queries} queries are past the limit of {MAX_RANGES} in all"
        );
        Ok(Self { sequence, documents: documents(sequence)?, batch })
    }

    pub(crate) fn batch(&self) -> BatchSize {
        self.batch
    }

    pub(crate) fn queries(&self) -> usize {
        self.sequence.queries
    }

    pub(crate) fn keys(&self) -> usize {
        self.sequence.keys
    }

    /// The position among the keys at which `query` sits. Causality, windows and ALiBi are measured
    /// from there.
    pub(crate) fn place(&self, variant: usize, query: usize) -> i128 {
        query as i128 + self.stretch(variant, query, 0).offset
    }

    /// The keys that `query` sees under one of the [variants](BatchSize::variants).
    pub(crate) fn range(&self, variant: usize, query: usize) -> Interval<Global> {
        self.stretch(variant, query, 0).range(query)
    }

    /// The [range](Self::range) of each of many queries, which must rise. This is faster than
    /// asking for each, because the search for a query's document starts from the previous one.
    pub(crate) fn ranges(
        &self,
        variant: usize,
        queries: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Interval<Global>> {
        let mut stretch = Stretch::default();
        queries.map(move |query| {
            if !stretch.queries.contains(&query) {
                stretch = self.stretch(variant, query, stretch.begun);
            }
            stretch.range(query)
        })
    }

    /// The stretch that holds `query`. At least `begun` document boundaries are known to lie at or
    /// before it.
    fn stretch(&self, variant: usize, query: usize, begun: usize) -> Stretch<'a> {
        let sequence = self.sequence;
        let Sequence { queries, keys, ref query_offset, .. } = *sequence;
        let begun =
            self.documents.map_or(0, |documents| count_up_to(documents.q_ends, query, begun));
        let (queries, offset, own) = match (self.documents, query_offset) {
            (Some(Documents { q_ends, k_ends }), _) => match begun {
                0 => (0..q_ends[0], 0, 0..0),
                next if next == q_ends.len() => (q_ends[next - 1]..queries, 0, 0..0),
                next => (
                    q_ends[next - 1]..q_ends[next],
                    k_ends[next] as i128 - q_ends[next] as i128,
                    k_ends[next - 1]..k_ends[next],
                ),
            },
            (None, Some(offsets)) => (0..queries, offsets[variant].into(), 0..keys),
            (None, None) => (0..queries, keys as i128 - queries as i128, 0..keys),
        };
        // No query is further than this from a key.
        let far = Sequence::MAX_TOKENS as i128;
        let right = if sequence.causal { Some(0) } else { sequence.window_right };
        let reach = [
            sequence.window_left.map_or(-far, |left| offset - left as i128),
            right.map_or(far, |right| offset + right as i128 + 1),
        ];
        let real = sequence.key_lengths.as_ref().map_or(keys, |lengths| lengths[variant]);
        Stretch {
            queries,
            begun,
            offset,
            reach: reach.map(|distance| distance.clamp(-far, far) as isize),
            keys: own.start..own.end.min(real),
            ranges: sequence
                .key_ranges
                .as_ref()
                .map(|lists| &lists[variant.min(lists.len() - 1)][..]),
        }
    }
}

/// Neighbouring queries whose visible keys follow from the same numbers: those of one document, or
/// all the queries if there are no documents.
#[derive(Default)]
struct Stretch<'a> {
    queries: Range<usize>,
    /// How many document boundaries lie at or before its first query.
    begun: usize,
    /// What to add to a query's index to get its key position.
    offset: i128,
    /// What to add to a query's index to get the first key of its window, and the key just past the
    /// last.
    reach: [isize; 2],
    /// The keys of its document, without padding.
    keys: Range<usize>,
    /// The user's `key_ranges`, indexed by the query's place in the whole sequence.
    ranges: Option<&'a [Range<usize>]>,
}

impl Stretch<'_> {
    #[inline]
    fn range(&self, query: usize) -> Interval<Global> {
        let [start, end] = self.reach.map(|distance| query.saturating_add_signed(distance));
        let given = self.ranges.map_or(&self.keys, |ranges| &ranges[query]);
        Interval::new(
            start.max(self.keys.start).max(given.start),
            end.min(self.keys.end).min(given.end),
        )
    }
}

/// How many of the rising `ends` are at most `query`, given that at least `known` are. It searches
/// onwards from there in growing jumps, because a binary search of the whole list would miss the
/// cache at every probe.
fn count_up_to(ends: &[usize], query: usize, mut known: usize) -> usize {
    let mut reach = 1;
    while ends.get(known + reach - 1).is_some_and(|&end| end <= query) {
        (known, reach) = (known + reach, 4 * reach);
    }
    known + ends[known..ends.len().min(known + reach - 1)].partition_point(|&end| end <= query)
}

/// Checks the document boundaries, if there are any.
fn documents(sequence: &Sequence) -> Result<Option<Documents<'_>>> {
    let Some(q_ends) = &sequence.cu_seqlens else {
        require!(sequence.cu_seqlens_k.is_none(), "cu_seqlens_k is given without cu_seqlens");
        return Ok(None);
    };
    require!(
        sequence.query_offset.is_none(),
        "query_offset cannot be given with cu_seqlens: in each document, the last query meets the \
         last key"
    );
    let (k_name, k_ends) = match &sequence.cu_seqlens_k {
        Some(k_ends) => ("cu_seqlens_k", k_ends),
        None => ("cu_seqlens", q_ends),
    };
    let sides = [
        ("cu_seqlens", q_ends, sequence.queries, "queries"),
        (k_name, k_ends, sequence.keys, "keys"),
    ];
    for (name, ends, tokens, what) in sides {
        require!(
            !ends.is_empty(),
            "{name} is empty; it needs one more entry than there are documents"
        );
        for (index, pair) in ends.windows(2).enumerate() {
            let (at, from, to) = (index + 1, pair[0], pair[1]);
            require!(
                from <= to,
                "{name}[{at}] falls from {from} to {to}; boundaries must not decrease"
            );
        }
        let last = ends[ends.len() - 1];
        require!(last <= tokens, "{name} ends at {last}, past the {tokens} {what}");
    }
    let (of_q, of_k) = (q_ends.len(), k_ends.len());
    require!(of_q == of_k, "cu_seqlens_k has {of_k} boundaries, but cu_seqlens has {of_q}");
    Ok(Some(Documents { q_ends, k_ends }))
}

/// A short text that stands for a list, in a signature that ranks compare.
pub fn fingerprint(list: &impl Hash) -> String {
    let mut hasher = XxHash64::with_seed(0);
    list.hash(&mut hasher);
    format!("#{:016x}", hasher.finish())
}

/// The options as text, for ranks to compare. Lists appear as fingerprints.
impl fmt::Display for Mask<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sequence = self.sequence;
        write!(f, "{} queries, {} keys", sequence.queries, sequence.keys)?;
        f.write_str(if sequence.causal { ", causal" } else { "" })?;
        let options = [
            ("window_left", sequence.window_left.map(|left| left.to_string())),
            ("window_right", sequence.window_right.map(|right| right.to_string())),
            ("cu_seqlens", sequence.cu_seqlens.as_ref().map(fingerprint)),
            ("cu_seqlens_k", sequence.cu_seqlens_k.as_ref().map(fingerprint)),
            ("key_lengths", sequence.key_lengths.as_ref().map(fingerprint)),
            ("query_offset", sequence.query_offset.as_ref().map(fingerprint)),
            ("key_ranges", sequence.key_ranges.as_ref().map(fingerprint)),
        ];
        let mut given = options.into_iter().filter_map(|(name, value)| Some((name, value?)));
        given.try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}
