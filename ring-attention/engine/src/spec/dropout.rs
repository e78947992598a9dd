//! Which weights dropout drops.

/// Whether a weight is dropped is a hash of the seed and of its entry, head, query and key, in
/// global positions. Every kernel must use this one: with `[a, b]` from [`query`](Self::query) and
/// `c` from [`key`](Self::key), in wrapping 32-bit arithmetic,
///
/// ```text
/// x = a + c;  x = (x ^ x >> 16) * FACTORS[0];  x = x ^ b;  x = (x ^ x >> 15) * FACTORS[1]
/// ```
///
/// and the weight is dropped if `x < threshold`.
pub(crate) struct Dropout {
    pub(crate) seed: u64,
    pub(crate) threshold: u32,
    /// What the weights that stay are multiplied by.
    pub(crate) boost: f32,
    /// The global number of the first head that this rank computes.
    pub(crate) first_head: usize,
    /// The global position of each query that it computes.
    pub(crate) queries: Vec<u32>,
}

impl Dropout {
    pub(crate) const SPREAD: u32 = 0x9e37_79b9;
    pub(crate) const FACTORS: [u32; 2] = [0x21f0_aaad, 0x735a_2d97];

    /// The part of the hash that depends only on the query at `[entry, head, row]`, so that it can
    /// be worked out once for all keys.
    pub(crate) fn query(&self, [entry, head, row]: [usize; 3]) -> [u32; 2] {
        let head = self.first_head + head;
        let hash =
            [entry as u64, head as u64, self.queries[row].into()].into_iter().fold(self.seed, mix);
        [hash as u32, (hash >> 32) as u32]
    }

    /// The part of the hash that depends only on the key's global position.
    #[inline(always)]
    pub(crate) fn key(position: u32) -> u32 {
        let x = position.wrapping_mul(Self::SPREAD);
        x ^ x >> 15
    }

    /// Whether the weight of a [`query`](Self::query) on the key at `position` is dropped.
    #[inline(always)]
    pub(crate) fn drops(&self, [a, b]: [u32; 2], position: u32) -> bool {
        let x = a.wrapping_add(Self::key(position));
        let x = (x ^ x >> 16).wrapping_mul(Self::FACTORS[0]) ^ b;
        (x ^ x >> 15).wrapping_mul(Self::FACTORS[1]) < self.threshold
    }
}

/// Folds a word into a hash.
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let x =
        (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(word).wrapping_add(1);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
