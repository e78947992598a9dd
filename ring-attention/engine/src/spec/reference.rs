//! The mask and dropout, stated again plainly and with none of the engine's code. The tests and the
//! program's check both hold the engine to this one definition.

use std::ops::Range;

use super::sequence::Sequence;

/// What one query sees.
#[derive(Clone, Debug)]
pub struct Reach {
    /// All that the sequence's options leave it.
    pub keys: Range<usize>,
    /// Its own position among the keys.
    pub position: i128,
}

impl Reach {
    /// For a `query` of a batch `entry`. The sequence must have passed its [check](Sequence::check).
    pub fn of(sequence: &Sequence, entry: usize, query: usize) -> Self {
        let mut document = 0..sequence.keys;
        let mut offset = match &sequence.query_offset {
            Some(offsets) => offsets[entry].into(),
            None => sequence.keys as i128 - sequence.queries as i128,
        };
        if let Some(q_ends) = &sequence.cu_seqlens {
            let k_ends = sequence.cu_seqlens_k.as_ref().unwrap_or(q_ends);
            let next = q_ends.partition_point(|&end| end <= query);
            if next == 0 || next == q_ends.len() {
                return Self { keys: 0..0, position: 0 };
            }
            document = k_ends[next - 1]..k_ends[next];
            offset = k_ends[next] as i128 - q_ends[next] as i128;
        }
        let position = query as i128 + offset;
        let listed = sequence.key_ranges.as_ref().map(|all| &all[entry % all.len()][query]);
        let starts = [
            sequence.window_left.map(|left| position - left as i128),
            listed.map(|range| range.start as i128),
        ];
        let ends = [
            sequence.causal.then_some(position + 1),
            sequence.window_right.map(|right| position + right as i128 + 1),
            sequence.key_lengths.as_ref().map(|lengths| lengths[entry] as i128),
            listed.map(|range| range.end as i128),
        ];
        let start = starts.into_iter().flatten().fold(document.start as i128, i128::max);
        let end = ends.into_iter().flatten().fold(document.end as i128, i128::min);
        Self { keys: if start < end { start as usize..end as usize } else { 0..0 }, position }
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
