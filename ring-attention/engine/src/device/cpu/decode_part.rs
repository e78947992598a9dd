//! One task of the [decode kernel](super::decode): a tile of queries, and some neighbouring keys.

#[cfg(target_arch = "x86_64")]
use {
    super::{
        decode_integers::InIntegers,
        simd::{IntegerSimd, Vnni},
    },
    fearless_simd::Avx2,
};

use super::{
    decode_products::{self, DecodeProducts, InF32, KeyRows, Weights},
    floats::Floats,
    head_array::{Elements, HeadArray},
    isa::{MAX_WIDTH, VECTORS, Vectorised, width},
    mask::TileMask,
    mask_builder::MaskBuilder,
    math::Blend,
    params::{CpuParams, HeadBlock},
    prefetch::StreamPrefetcher,
    score_options::ScoreTile,
    simd::Simd,
    softmax::{self, STATISTICS},
    stored::Stored,
    tile_ranges::{Cuts, KeyChunks, TileRanges},
    workers::WithScratch,
};
use crate::{
    error::Result,
    spec::{Dimensions, Interval, Kv, PAGE_ROWS, Packed},
};

/// The keys in one of this kernel's key chunks. Two pages of the next are fetched during each product.
pub(super) const KEYS_PER_CHUNK: usize = 4 * PAGE_ROWS;
/// About how many bytes a product could read in the time that the softmax takes for one vector.
const SOFTMAX_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub(super) head: HeadBlock<'a>,
    pub(super) tile: usize,
    pub(super) span: Interval<Packed>,
}

pub(super) struct PartTask<'a> {
    pub(super) part: &'a Part<'a>,
    /// The part that is likely to follow on this thread, whose start is prefetched.
    pub(super) next: &'a Part<'a>,
    /// Receives a row for each query: its running state over the part's keys.
    pub(super) states: &'a mut [f32],
}

/// The parts of a task's scratch memory: queries, scores, statistics, means, masked values and masks.
fn scratch_lens(params: &CpuParams) -> [usize; 6] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (params.dims, params.tiling.width);
    [
        width * head_dim,
        KEYS_PER_CHUNK * width,
        STATISTICS * width,
        width * value_dim,
        KEYS_PER_CHUNK * value_dim,
        MaskBuilder::scratch_len(params, KEYS_PER_CHUNK),
    ]
}

impl Vectorised for WithScratch<'_, PartTask<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Result<()> {
        use {self::Floats::*, Elements::*};
        let WithScratch { task, scratch } = self;
        let (arrays, params) = (task.part.head.arrays, task.part.head.params);
        let scratch = scratch.parts(scratch_lens(params))?;
        match (arrays.k.elements, arrays.v.elements) {
            (Floats(F16(k)), Floats(F16(v))) => task.attend(simd, InF32, Kv { k, v }, scratch),
            (Floats(BF16(k)), Floats(BF16(v))) => task.attend(simd, InF32, Kv { k, v }, scratch),
            (Floats(F32(k)), Floats(F32(v))) => task.attend(simd, InF32, Kv { k, v }, scratch),
            #[cfg(target_arch = "x86_64")]
            (Int8(k), Int8(v))
                if const { S::LEN == Avx2::LANES }
                    && let Some(integers) = InIntegers::<Avx2>::new(simd, params) =>
            {
                task.attend(simd, integers, Kv { k, v }, scratch);
            }
            #[cfg(target_arch = "x86_64")]
            (Int8(k), Int8(v))
                if const { S::LEN == Vnni::LANES }
                    && let Some(integers) = InIntegers::<Vnni>::new(simd, params) =>
            {
                task.attend(simd, integers, Kv { k, v }, scratch);
            }
            (Int8(k), Int8(v)) => task.attend(simd, InF32, Kv { k, v }, scratch),
            (Fp8(k), Fp8(v)) => task.attend(simd, InF32, Kv { k, v }, scratch),
            _ => unreachable!("a block with rows has one dtype"),
        }
        Ok(())
    }
}

impl PartTask<'_> {
    #[inline(always)]
    fn attend<S: Simd, T: Stored>(
        self,
        simd: S,
        mut products: impl DecodeProducts<S, T>,
        elements: Kv<&[T]>,
        [queries, scores, statistics, means, masked, masks]: [&mut [f32]; 6],
    ) {
        let Self { part: &Part { head, tile, span }, next, states } = self;
        let HeadBlock { params, kv_head, head_rows, arrays } = head;
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (params.dims, &params.tiling);
        let (width, count) = (width::<S>(), tiling.count(tile..tile + 1));
        let (queries, means) = (&mut queries[..count * head_dim], &mut means[..count * value_dim]);
        for (query, row) in queries.chunks_exact_mut(head_dim).zip(tiling.queries(kv_head, tile)) {
            params.q.scale(simd, row, params.options.scale, query);
        }
        products.prepare(queries, head_dim);
        let ranges = TileRanges::new(tiling, tile, head_rows.ranges, span);
        let mut masks = MaskBuilder::new(masks);
        softmax::reset(statistics, width);
        scores[..span.len().min(KEYS_PER_CHUNK) * width].fill(0.0);
        means.fill(0.0);
        // The prefetcher is paced by the bytes that the products read. Memory should stay busy
        // during the softmax too, so the softmax counts as a read of `SOFTMAX_BYTES` for each vector.
        let read = |columns| count.div_ceil(decode_products::QUERIES) * columns * size_of::<T>();
        let of_scores = read(head_dim) + count.div_ceil(S::LEN) * SOFTMAX_BYTES;
        let mut starts = Kv { k: [0; KEYS_PER_CHUNK], v: [0; KEYS_PER_CHUNK] };

        for piece in KeyChunks::new(std::slice::from_ref(&ranges), KEYS_PER_CHUNK, Cuts::FromPage) {
            let Some(mask) = masks.build(simd, head, tile, &ranges, piece) else { continue };
            let seen = mask.keys;
            let scores = &mut scores[..seen.len() * width];
            let keys = locate(elements.k, arrays.k, seen, &mut starts.k);
            let values = locate(elements.v, arrays.v, seen, &mut starts.v);
            let score_tile = ScoreTile::new(head, tile, seen);
            let (of, coming) = match piece.end() < span.end() {
                true => (head, Interval::new(piece.end(), span.end())),
                false => (next.head, next.span),
            };

            let prefetcher = &mut two_pages(of, coming, 0, of_scores * seen.len());
            products.scores(simd, keys, queries, scores, prefetcher);
            score_tile.adjust(simd, scores, mask.bias, &mut []);
            mask.hide(simd, scores, f32::NEG_INFINITY);
            let blend = match count <= S::LEN {
                true => weigh::<S, 1>(simd, scores, statistics, prefetcher),
                false => weigh::<S, VECTORS>(simd, scores, statistics, prefetcher),
            };
            score_tile.drop_out(simd, scores);
            if T::IS_SCALED {
                values.apply_scales(simd, scores, count);
                mask.hide(simd, scores, 0.0);
            }

            // A weight of 0 does not hide a NaN or an infinity. If a masked value may hold one,
            // each query works on its own copy of the values, without those that it does not see.
            let together = T::IS_SCALED
                || mask.zero_hides(
                    #[inline(always)]
                    |keys| keys.map(move |key| values.row(key)),
                );
            let lanes = if together { count } else { 1 };
            let prefetcher = &mut two_pages(of, coming, 2, read(value_dim) * seen.len());
            for (lane, means) in means.chunks_exact_mut(lanes * value_dim).enumerate() {
                let values = match together {
                    true => values,
                    false => seen_by(simd, &mask, lane, values, masked, &mut starts.k),
                };
                products.weighted(
                    simd,
                    values,
                    Weights { tile: scores, lane },
                    means,
                    blend,
                    prefetcher,
                );
            }
        }

        let rows = states.chunks_exact_mut(STATISTICS + value_dim);
        for (lane, (state, means)) in rows.zip(means.chunks_exact(value_dim)).enumerate() {
            state[..STATISTICS].copy_from_slice(&[statistics[lane], statistics[width + lane]]);
            state[STATISTICS..].copy_from_slice(means);
        }
    }
}

/// Finds where each of some `keys` of an `array` starts among its `elements`.
#[inline(always)]
fn locate<'a, T>(
    elements: &'a [T],
    HeadArray { columns, stride, pages, .. }: HeadArray,
    keys: Interval<Packed>,
    starts: &'a mut [usize],
) -> KeyRows<'a, T> {
    let mut count = 0;
    for run in pages.runs(keys.start()..keys.end()) {
        let mut next = run.start * stride;
        for start in &mut starts[count..][..run.len()] {
            (*start, next) = (next, next + stride);
        }
        count += run.len();
    }
    KeyRows { elements, starts: &starts[..count], columns }
}

/// Fetches two of the pages that some `keys` lie in, from the one of this `number` on, while products read
/// so many `bytes`.
#[inline(always)]
fn two_pages(
    head: HeadBlock,
    keys: Interval<Packed>,
    number: usize,
    bytes: usize,
) -> StreamPrefetcher {
    // The last page stands in for those past it, as to fetch it again costs no bandwidth.
    let last = keys.end().saturating_sub(1) / PAGE_ROWS;
    let first = (keys.start() / PAGE_ROWS + number).min(last) * PAGE_ROWS;
    let second = (first + PAGE_ROWS).min(last * PAGE_ROWS);
    StreamPrefetcher::new(
        head.regions(Interval::new(first, first + PAGE_ROWS)),
        head.regions(Interval::new(second, second + PAGE_ROWS)),
        bytes,
    )
}

/// The softmax of the first `USED` vectors of lanes, which keeps the prefetcher going.
#[inline(always)]
fn weigh<S: Simd, const USED: usize>(
    simd: S,
    scores: &mut [f32],
    statistics: &mut [f32],
    prefetcher: &mut StreamPrefetcher,
) -> Blend<S> {
    softmax::weigh::<S, USED>(
        simd,
        scores,
        statistics,
        #[inline(always)]
        |rows| prefetcher.follow(simd, rows * USED * SOFTMAX_BYTES),
    )
}

/// A copy of the values in `scratch`, with zeros for those that a lane does not see.
#[inline(always)]
fn seen_by<'a, S: Simd, T: Stored>(
    simd: S,
    mask: &TileMask,
    lane: usize,
    values: KeyRows<T>,
    scratch: &'a mut [f32],
    starts: &'a mut [usize],
) -> KeyRows<'a, T> {
    let (columns, count) = (values.columns, mask.keys.len());
    let elements = &mut bytemuck::cast_slice_mut(scratch)[..count * columns];
    for (index, copy) in elements.chunks_exact_mut(columns).enumerate() {
        let mut seen = [1.0; MAX_WIDTH];
        mask.hide_key(simd, index, &mut seen, 0.0);
        if seen[lane] == 0.0 {
            copy.fill(T::zeroed())
        } else {
            copy.copy_from_slice(values.row(index))
        }
        starts[index] = index * columns;
    }
    KeyRows { elements, starts: &starts[..count], columns }
}
