//! Which lanes of a tile see each of some neighbouring keys.

use std::{hint::select_unpredictable, ops::Range};

use super::{
    isa::{VECTORS, width},
    simd::{Simd, Vector},
    stored::Stored,
    tile_ranges::TileRanges,
};
use crate::spec::{Interval, Packed};

/// All that hides some `keys` from the lanes of one tile.
pub(super) struct TileMask<'a> {
    pub(super) ranges: &'a TileRanges,
    pub(super) keys: Interval<Packed>,
    /// A word for each of those keys, in which a lane's bit is set if a gap in its ranges, a dense mask
    /// or a bias of -inf hides the key. It is empty if none does.
    pub(super) hidden: &'a [u32],
    /// The bias of those keys, as `[key][lane]`. It is empty if the call has none.
    pub(super) bias: &'a [f32],
}

impl TileMask<'_> {
    /// The keys that may be hidden from some lane, counted from the first.
    #[inline(always)]
    fn maybe_hidden(&self) -> [Range<usize>; 2] {
        let hides = |&lanes: &u32| lanes != 0;
        let edges = self.ranges.edges(self.keys);
        let Some(first) = self.hidden.iter().position(hides) else { return edges };
        let last = self.hidden.iter().rposition(hides).unwrap_or(first);
        match edges.iter().all(Range::is_empty) {
            true => [first..last + 1, 0..0],
            false => [0..self.keys.len(), 0..0],
        }
    }

    /// Sets `tile[key][lane]` to `value` wherever the lane does not see the key.
    #[inline(always)]
    pub(super) fn hide<S: Simd>(&self, simd: S, tile: &mut [f32], value: f32) {
        for index in self.maybe_hidden().into_iter().flatten() {
            self.hide_key(simd, index, &mut tile[index * width::<S>()..][..width::<S>()], value);
        }
    }

    /// Does the same for one `row` of a tile, which is that of the `index`th key.
    #[inline(always)]
    pub(super) fn hide_key<S: Simd>(&self, simd: S, index: usize, row: &mut [f32], value: f32) {
        self.ranges.hide_key(simd, self.keys.start() + index, row, value);
        let Some(&lanes) = self.hidden.get(index) else { return };
        for first in (0..VECTORS).map(|i| i * S::LEN) {
            let row = &mut row[first..first + S::LEN];
            let kept = S::Vector::from_fn(
                simd,
                #[inline(always)]
                |i| select_unpredictable(lanes & (1 << (first + i)) == 0, row[i], value),
            );
            kept.store_slice(row);
        }
    }

    /// Whether a weight of 0 is enough to hide the keys' rows. It is not if they hold a NaN or an
    /// infinity, since zero times either is NaN. `rows` gives the elements of some keys, in any parts.
    #[inline(always)]
    pub(super) fn zero_hides<'r, T: Stored, R: IntoIterator<Item = &'r [T]>>(
        &self,
        rows: impl Fn(Range<usize>) -> R,
    ) -> bool {
        let mut finite = true;
        for keys in self.maybe_hidden() {
            for part in rows(keys) {
                part.iter().for_each(|value| finite &= value.wide().is_finite());
            }
        }
        finite
    }
}
