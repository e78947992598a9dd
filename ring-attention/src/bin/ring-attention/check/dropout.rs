//! Which weights dropout keeps. The hash that the kernels share is stated again here, so that a kernel
//! that strays from it fails the check.

use crate::flags::JobFlags;

/// The dropout of one query.
pub(super) struct Dropout {
    hash: u64,
    threshold: u32,
    /// What the weights that stay are multiplied by.
    pub(super) boost: f64,
}

impl Dropout {
    /// `place` is the query's entry, head and position.
    pub(super) fn new(flags: &JobFlags, place: [usize; 3]) -> Self {
        let mix = |hash: u64, word: usize| {
            let x = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let x = x.wrapping_add(word as u64 + 1);
            let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ x >> 31
        };
        let rate = f64::from(flags.dropout);
        Self {
            hash: place.into_iter().fold(flags.seed, mix),
            threshold: (rate * 2f64.powi(32)) as u32,
            boost: (1.0 - rate).recip(),
        }
    }

    /// What the weight of the key at this position is multiplied by.
    pub(super) fn factor(&self, key: usize) -> f64 {
        let x = (key as u32).wrapping_mul(0x9e37_79b9);
        let x = (self.hash as u32).wrapping_add(x ^ x >> 15);
        let x = (x ^ x >> 16).wrapping_mul(0x21f0_aaad) ^ (self.hash >> 32) as u32;
        if (x ^ x >> 15).wrapping_mul(0x735a_2d97) < self.threshold { 0.0 } else { self.boost }
    }
}
