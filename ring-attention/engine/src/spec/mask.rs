//! Turns a sequence's options into the keys that each query sees.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Range,
};

use twox_hash::XxHash64;

use super::{
    interval::{Global, Interval},
    key_ranges::{KeyRanges, Listed, append},
    mask_checks::BatchSize,
    pattern::Pattern,
    sequence::{Sequence, of_entry},
};
use crate::error::Result;

/// No query is further than this from a key.
const FAR: isize = 2 * Sequence::MAX_TOKENS as isize;

/// A [`Sequence`] whose options have been checked.
pub(crate) struct Mask<'a> {
    sequence: &'a Sequence,
    batch: BatchSize,
}

impl<'a> Mask<'a> {
    pub(crate) fn new(sequence: &'a Sequence) -> Result<Self> {
        Ok(Self { sequence, batch: sequence.check_options()? })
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

    /// The rank of each token, if the user has assigned them.
    pub(crate) fn token_ranks(&self) -> Option<&[usize]> {
        self.sequence.token_ranks.as_deref()
    }

    /// A reader of one of the [variants](BatchSize::variants).
    pub(crate) fn reader(&self, variant: usize) -> MaskReader<'a> {
        let sequence = self.sequence;
        MaskReader {
            sequence,
            variant,
            key_ranges: of_entry(&sequence.key_ranges, variant).map(Vec::as_slice),
            pattern: of_entry(&sequence.patterns, variant),
            spans: of_entry(&sequence.bidirectional, variant).map_or(&[], Vec::as_slice),
            document: Document::default(),
            own_list: Vec::new(),
        }
    }
}

/// Answers for one query after another. It is fastest if they rise.
pub(crate) struct MaskReader<'a> {
    sequence: &'a Sequence,
    variant: usize,
    key_ranges: Option<&'a [Range<usize>]>,
    pattern: Option<&'a Pattern>,
    /// The bidirectional ones.
    spans: &'a [Range<usize>],
    /// That of the latest query.
    document: Document,
    /// The latest query's ranges, if they are in no list of the pattern.
    own_list: Vec<Listed<Global>>,
}

/// Neighbouring queries whose visible keys follow from the same numbers: those of one document, those
/// that are in none, or all the queries if there are no documents.
#[derive(Default)]
struct Document {
    queries: Range<usize>,
    /// How many boundaries lie at or before its first query.
    begun: usize,
    /// What to add to a query's index to get its key position.
    offset: i128,
    /// What to add to a query's index to get the first key of its window, the key just past the last,
    /// and its own position. Each is at most [`FAR`] from 0.
    window_start: isize,
    window_end: isize,
    near_offset: isize,
    /// Its keys, without padding.
    keys: Range<usize>,
}

impl MaskReader<'_> {
    /// The position among the keys at which `query` sits. Causality, windows and ALiBi are measured
    /// from there.
    pub(crate) fn place(&mut self, query: usize) -> i128 {
        self.seek(query);
        query as i128 + self.document.offset
    }

    /// The keys that `query` sees.
    #[inline]
    pub(crate) fn seen(&mut self, query: usize) -> KeyRanges<'_, Global> {
        self.seek(query);
        let (sequence, Document { keys, window_start, window_end, .. }) =
            (self.sequence, &self.document);
        let mut start = query.saturating_add_signed(*window_start);
        let mut end = query.saturating_add_signed(*window_end);
        if sequence.causal {
            end = end.min(self.causal_end(query));
        }
        if let Some(size) = sequence.chunks {
            // With a far offset and a large chunk, only 128 bits hold the chunk's bounds.
            let (first, size) = (keys.start as i128, size as i128);
            let chunk =
                first + (query as i128 + self.document.offset - first).div_euclid(size) * size;
            let [from, to] = [chunk, chunk + size].map(|key| key.clamp(0, FAR as i128) as usize);
            (start, end) = (start.max(from), end.min(to));
        }
        let given = self.key_ranges.map_or(keys, |ranges| &ranges[query]);
        let bounds = Interval::new(keys.start.max(given.start), end.min(keys.end).min(given.end));

        // The first tokens are exempt from `start`, which then only opens a gap after them.
        let firsts = keys.start.saturating_add(sequence.first_tokens).min(bounds.end());
        let early = Interval::new(bounds.start(), firsts);
        let late = Interval::new(start.max(bounds.start()), bounds.end());
        let within = |keys| self.pattern.map_or(KeyRanges::single(keys), |it| it.seen(query, keys));
        if early.is_empty() || late.is_empty() || early.touches(late) {
            return within(early.hull(late));
        }
        self.own_list.clear();
        for range in within(early).iter().chain(within(late).iter()) {
            append(&mut self.own_list, 0, range);
        }
        KeyRanges::listed(&self.own_list, Pattern::MAX_RANGES + query, bounds)
    }

    /// The key just past the last that causality leaves `query`.
    #[inline]
    fn causal_end(&self, query: usize) -> usize {
        let Document { near_offset, keys, .. } = &self.document;
        let Some(place) = query.checked_add_signed(*near_offset) else { return 0 };
        let span = self.spans.get(self.spans.partition_point(|span| span.end <= place));
        let of_span = span.filter(|span| span.start <= place).map_or(0, |span| span.end);
        let prefix = keys.start..keys.start.saturating_add(self.sequence.prefix);
        (place + 1).max(of_span).max(if prefix.contains(&place) { prefix.end } else { 0 })
    }

    #[inline]
    fn seek(&mut self, query: usize) {
        if !self.document.queries.contains(&query) {
            self.document = self.document_of(query);
        }
    }

    fn document_of(&self, query: usize) -> Document {
        let (sequence, variant) = (self.sequence, self.variant);
        let Sequence { queries, keys, .. } = *sequence;
        let known = if query < self.document.queries.start { 0 } else { self.document.begun };
        let q_ends = of_entry(&sequence.cu_seqlens, variant);
        let begun = q_ends.map_or(0, |ends| count_up_to(ends, query, known));
        let (queries, offset, own) = match (q_ends, &sequence.query_offset) {
            (Some(q_ends), _) if begun == 0 => (0..q_ends[0], 0, 0..0),
            (Some(q_ends), _) if begun == q_ends.len() => (q_ends[begun - 1]..queries, 0, 0..0),
            (Some(q_ends), _) => {
                let k_ends = sequence.cu_seqlens_k.as_ref().unwrap_or(q_ends);
                let offset = k_ends[begun] as i128 - q_ends[begun] as i128;
                (q_ends[begun - 1]..q_ends[begun], offset, k_ends[begun - 1]..k_ends[begun])
            }
            (None, Some(offsets)) => (0..queries, offsets[variant].into(), 0..keys),
            (None, None) => (0..queries, keys as i128 - queries as i128, 0..keys),
        };
        let near = |distance: i128| distance.clamp(-FAR as i128, FAR as i128) as isize;
        let padding = sequence.left_padding.as_ref().map_or(0, |counts| counts[variant]);
        let real = sequence.key_lengths.as_ref().map_or(keys, |lengths| lengths[variant]);
        Document {
            queries,
            begun,
            offset,
            window_start: sequence.window_left.map_or(-FAR, |left| near(offset - left as i128)),
            window_end: sequence.window_right.map_or(FAR, |right| near(offset + right as i128 + 1)),
            near_offset: near(offset),
            keys: own.start.max(padding)..own.end.min(real),
        }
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
        let positive = |count: usize| (count > 0).then(|| count.to_string());
        let options = [
            ("window_left", sequence.window_left.map(|left| left.to_string())),
            ("window_right", sequence.window_right.map(|right| right.to_string())),
            ("first_tokens", positive(sequence.first_tokens)),
            ("prefix", positive(sequence.prefix)),
            ("chunks", sequence.chunks.and_then(positive)),
            ("bidirectional", sequence.bidirectional.as_ref().map(fingerprint)),
            ("cu_seqlens", sequence.cu_seqlens.as_ref().map(fingerprint)),
            ("cu_seqlens_k", sequence.cu_seqlens_k.as_ref().map(fingerprint)),
            ("key_lengths", sequence.key_lengths.as_ref().map(fingerprint)),
            ("left_padding", sequence.left_padding.as_ref().map(fingerprint)),
            ("query_offset", sequence.query_offset.as_ref().map(fingerprint)),
            ("key_ranges", sequence.key_ranges.as_ref().map(fingerprint)),
            ("pattern", sequence.patterns.as_ref().map(fingerprint)),
        ];
        let mut given = options.into_iter().filter_map(|(name, value)| Some((name, value?)));
        given.try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}
