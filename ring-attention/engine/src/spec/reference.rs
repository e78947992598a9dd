//! The mask and dropout, stated again plainly. Of the engine's code they use only a pattern's
//! own list of ranges.
//! The tests and the program's check both hold the engine to this one definition.

use std::ops::Range;

use super::{
    interval::Interval,
    sequence::{Sequence, of_entry},
};

/// What one query sees.
#[derive(Clone, Debug)]
pub struct Reach {
    /// No key outside these.
    pub keys: Range<usize>,
    /// Its own position among the keys.
    pub position: i128,
    /// The keys that lie between the first tokens and the window or chunk.
    forgotten: Range<i128>,
    /// Those of the pattern, if there is one.
    listed: Option<Vec<Range<usize>>>,
}

impl Reach {
    /// For a `query` of a batch `entry`. The sequence must have passed its [check](Sequence::check).
    pub fn of(sequence: &Sequence, entry: usize, query: usize) -> Self {
        let mut document = 0..sequence.keys;
        let mut offset = match &sequence.query_offset {
            Some(offsets) => offsets[entry].into(),
            None => sequence.keys as i128 - sequence.queries as i128,
        };
        if let Some(q_ends) = of_entry(&sequence.cu_seqlens, entry) {
            let k_ends = sequence.cu_seqlens_k.as_ref().unwrap_or(q_ends);
            let next = q_ends.partition_point(|&end| end <= query);
            if next == 0 || next == q_ends.len() {
                return Self { keys: 0..0, position: 0, forgotten: 0..0, listed: None };
            }
            document = k_ends[next - 1]..k_ends[next];
            offset = k_ends[next] as i128 - q_ends[next] as i128;
        }
        let position = query as i128 + offset;
        let padding = sequence.left_padding.as_ref().map_or(0, |counts| counts[entry]);
        let first = document.start.max(padding) as i128;

        let spans = of_entry(&sequence.bidirectional, entry).into_iter().flatten();
        let spans = spans.map(|span| span.start as i128..span.end as i128);
        let prefix = first..first + sequence.prefix as i128;
        let own_spans = spans.chain([prefix]).filter(|span| span.contains(&position));
        let causal_end = own_spans.map(|span| span.end).fold(position + 1, i128::max);
        let chunk = sequence.chunks.map(|size| {
            let start = position - (position - first).rem_euclid(size as i128);
            start..start + size as i128
        });
        let given = of_entry(&sequence.key_ranges, entry).map(|all| &all[query]);
        let ends = [
            sequence.causal.then_some(causal_end),
            sequence.window_right.map(|right| position + right as i128 + 1),
            chunk.as_ref().map(|chunk| chunk.end),
            sequence.key_lengths.as_ref().map(|lengths| lengths[entry] as i128),
            given.map(|range| range.end as i128),
        ];
        let end = ends.into_iter().flatten().fold(document.end as i128, i128::min);
        let starts =
            [sequence.window_left.map(|left| position - left as i128), chunk.map(|it| it.start)];
        let recent = starts.into_iter().flatten().fold(first, i128::max);
        let start = if sequence.first_tokens > 0 { first } else { recent };
        let start = start.max(given.map_or(0, |range| range.start as i128));

        let listed = of_entry(&sequence.patterns, entry).map(|pattern| {
            let ranges = pattern.seen(query, Interval::new(0, sequence.keys)).iter();
            ranges.map(|range| range.start()..range.end()).collect()
        });
        Self {
            keys: if start < end { start as usize..end as usize } else { 0..0 },
            position,
            forgotten: first + sequence.first_tokens as i128..recent,
            listed,
        }
    }

    /// Whether it sees `key`.
    pub fn sees(&self, key: usize) -> bool {
        let has_key = |ranges: &Vec<Range<usize>>| ranges.iter().any(|range| range.contains(&key));
        self.keys.contains(&key)
            && !self.forgotten.contains(&(key as i128))
            && self.listed.as_ref().is_none_or(has_key)
    }
}

/// The dropout of one query.
#[derive(Clone, Copy, Debug)]
pub struct QueryDropout {
    hash: u64,
    threshold: u32,
    /// What the weights that stay are multiplied by.
    pub boost: f64,
}

impl QueryDropout {
    /// For the query at `[entry, head, global position]`.
    pub fn new(rate: f32, seed: u64, query: [usize; 3]) -> Self {
        let mix = |hash: u64, word: usize| {
            let x = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let x = x.wrapping_add(word as u64 + 1);
            let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ x >> 31
        };
        let rate = f64::from(rate);
        Self {
            hash: query.into_iter().fold(seed, mix),
            threshold: (rate * 2f64.powi(32)) as u32,
            boost: (1.0 - rate).recip(),
        }
    }

    /// What the weight of the key at this global position is multiplied by.
    pub fn factor(&self, key: usize) -> f64 {
        let x = (key as u32).wrapping_mul(0x9e37_79b9);
        let x = (self.hash as u32).wrapping_add(x ^ x >> 15);
        let x = (x ^ x >> 16).wrapping_mul(0x21f0_aaad) ^ (self.hash >> 32) as u32;
        if (x ^ x >> 15).wrapping_mul(0x735a_2d97) < self.threshold { 0.0 } else { self.boost }
    }
}
