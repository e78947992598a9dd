//! Works out a piece's [`TileMask`] before its scores, so that keys which no lane sees are skipped.

use super::{
    blocking::MAX_KEY_CHUNK,
    floats::Floats,
    isa::{MAX_WIDTH, width},
    mask::TileMask,
    params::{CpuParams, HeadBlock},
    simd::Simd,
    tile_ranges::TileRanges,
    transpose::transpose,
};
use crate::{
    device::Dense,
    spec::{Interval, Packed},
};

/// Room for one [`TileMask`] at a time.
pub(super) struct MaskBuilder<'a> {
    hidden: [u32; MAX_KEY_CHUNK],
    /// The bias as it is read, `[lane][key]`, and then transposed.
    bias_rows: &'a mut [f32],
    bias_lanes: &'a mut [f32],
}

impl<'a> MaskBuilder<'a> {
    /// The scratch memory that it needs for pieces of up to so many `keys`.
    pub(super) fn scratch_len(params: &CpuParams, keys: usize) -> usize {
        params.bias.map_or(0, |_| 2 * keys * params.tiling.width)
    }

    #[inline(always)]
    pub(super) fn new(scratch: &'a mut [f32]) -> Self {
        let (bias_rows, bias_lanes) = scratch.split_at_mut(scratch.len() / 2);
        Self { hidden: [0; MAX_KEY_CHUNK], bias_rows, bias_lanes }
    }

    /// The mask of a tile's piece, without the keys at either end that are hidden from every lane.
    /// It is `None` if that leaves no key.
    #[inline(always)]
    pub(super) fn build<'m, S: Simd>(
        &'m mut self,
        simd: S,
        HeadBlock { params, kv_head, head_rows, .. }: HeadBlock,
        tile: usize,
        ranges: &'m TileRanges,
        keys: Interval<Packed>,
    ) -> Option<TileMask<'m>> {
        let (given, tiling) = (&params.given, &params.tiling);
        if !ranges.has_gaps && given.bias.is_none() && given.visible.is_none() {
            return Some(TileMask { ranges, keys, hidden: &[], bias: &[] });
        }
        let hidden = &mut self.hidden[..keys.len()];
        hidden.fill(0);
        if ranges.has_gaps {
            let each = tiling.lanes(tile..tile + 1).map(|(_, row)| head_rows.ranges.get(row));
            for (seen, lanes) in
                alike(each, |seen| seen.list()).filter(|(seen, _)| seen.list().is_some())
            {
                seen.for_each_gap(keys, |gap| {
                    let gap = gap.start().saturating_sub(keys.start())
                        ..gap.end().saturating_sub(keys.start());
                    hidden[gap].iter_mut().for_each(|word| *word |= lanes);
                });
            }
        }

        let positions = head_rows.positions.get(keys.start()..keys.end()).unwrap_or_default();
        let starts = |dense: &Dense<[u8]>| {
            let mut starts = [0; MAX_WIDTH];
            starts
                .iter_mut()
                .zip(tiling.queries(kv_head, tile))
                .for_each(|(at, query)| *at = dense.start(query));
            starts
        };
        let count = tiling.count(tile..tile + 1);
        if let Some(dense) = &given.visible {
            let columns = Columns::new(dense, positions);
            for (start, lanes) in alike(starts(dense).into_iter().take(count), |&start| start) {
                columns.hide_zeros(&dense.view.memory[start..], lanes, hidden);
            }
        }
        let mut bias: &[f32] = &[];
        if let (Some(dense), Some(elements)) = (&given.bias, params.bias) {
            let (columns, len) = (Columns::new(dense, positions), keys.len() * width::<S>());
            let (rows, unused) = self.bias_rows[..len].split_at_mut(count * keys.len());
            unused.fill(0.0);
            for (lane, (row, start)) in
                rows.chunks_exact_mut(keys.len()).zip(starts(dense)).enumerate()
            {
                columns.read(simd, elements.skip(start), row);
                for (word, &term) in hidden.iter_mut().zip(&*row) {
                    *word |= u32::from(term == f32::NEG_INFINITY) << lane;
                }
            }
            transpose(simd, &self.bias_rows[..len], width::<S>(), keys.len(), self.bias_lanes);
            bias = &self.bias_lanes[..len];
        }

        let every_lane = u32::MAX >> (u32::BITS as usize - count);
        let (any, all) =
            hidden.iter().fold((0, every_lane), |(any, all), word| (any | word, all & word));
        if any == 0 || all == every_lane {
            return (any == 0).then_some(TileMask { ranges, keys, hidden: &[], bias });
        }
        let first = hidden.iter().position(|&word| word != every_lane)?;
        let end = hidden.iter().rposition(|&word| word != every_lane)? + 1;
        Some(TileMask {
            ranges,
            keys: Interval::new(keys.start() + first, keys.start() + end),
            hidden: &hidden[first..end],
            bias: bias.get(first * width::<S>()..end * width::<S>()).unwrap_or_default(),
        })
    }
}

/// Groups neighbouring `lanes` that have the same `identity`. It gives the first of each group, and a
/// word with a bit for each member.
#[inline(always)]
fn alike<T, I: PartialEq>(
    lanes: impl Iterator<Item = T>,
    identity: impl Fn(&T) -> I,
) -> impl Iterator<Item = (T, u32)> {
    let mut lanes = lanes.enumerate().peekable();
    std::iter::from_fn(move || {
        let (lane, first) = lanes.next()?;
        let mut bits = 1 << lane;
        while let Some((lane, _)) = lanes.next_if(|(_, next)| identity(next) == identity(&first)) {
            bits |= 1 << lane;
        }
        Some((first, bits))
    })
}

/// Where a piece's keys lie in a row of a dense array.
#[derive(Clone, Copy)]
enum Columns<'a> {
    /// Side by side from this one, so that they are read a vector at a time.
    From(usize),
    /// At their positions, times a step that is 0 if all keys share one element.
    Scattered(&'a [u32], usize),
}

impl<'a> Columns<'a> {
    #[inline(always)]
    fn new(dense: &Dense<[u8]>, positions: &'a [u32]) -> Self {
        let in_order =
            || positions.iter().zip(positions[0]..).fold(true, |all, (&a, b)| all & (a == b));
        match !dense.is_flat() && in_order() {
            true => Self::From(positions[0] as usize),
            false => Self::Scattered(positions, dense.key_step()),
        }
    }

    /// Sets the bits `lanes` of each key whose flag in `row` is 0.
    #[inline(always)]
    fn hide_zeros(self, row: &[u8], lanes: u32, hidden: &mut [u32]) {
        match self {
            Self::From(first) => {
                for (word, &flag) in hidden.iter_mut().zip(&row[first..]) {
                    *word |= if flag == 0 { lanes } else { 0 };
                }
            }
            Self::Scattered(positions, step) => {
                for (word, &key) in hidden.iter_mut().zip(positions) {
                    *word |= if row[key as usize * step] == 0 { lanes } else { 0 };
                }
            }
        }
    }

    #[inline(always)]
    fn read<S: Simd>(self, simd: S, row: Floats, out: &mut [f32]) {
        match self {
            Self::From(first) => row.scale(simd, first, 1.0, out),
            Self::Scattered(positions, step) => {
                for (term, &key) in out.iter_mut().zip(positions) {
                    *term = row.get(key as usize * step);
                }
            }
        }
    }
}
