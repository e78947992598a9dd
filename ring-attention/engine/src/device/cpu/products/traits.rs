//! What the kernels ask of an arithmetic.

use std::ops::Range;

use crate::device::cpu::{
    blocking::Blocking,
    head_array::HeadArray,
    mask::TileMask,
    math::{Blend, Lanes},
    prefetch::BlockPrefetcher,
    simd::Simd,
    tile::{TileBuffers, TileRows},
};
use crate::spec::{Interval, Packed};

/// A way to pack operands and multiply them. Packed operands live in f32 scratch memory, whatever
/// they hold, and the functions that end in `_len` say how much of it they need.
pub(in crate::device::cpu) trait Products<S: Simd>: Copy {
    /// A key chunk of K or V, for a product that sums over the columns of a head.
    type Rows<'a>;
    /// The same, for a product that sums over its keys.
    type Columns<'a>;
    type KvGradient<'a>: KvGradient<'a, S>;

    /// The rows of scores that [`multiply`](Self::multiply) makes for each step of its prefetcher.
    const ROWS: usize;

    /// Of either of the [`TileBuffers`].
    fn tile_len(columns: usize) -> usize;
    fn rows_len(keys: usize, columns: usize) -> usize;
    fn columns_len(keys: usize, columns: usize) -> usize;
    fn kv_gradient_len(blocking: Blocking, columns: usize) -> usize;

    /// Readies the thread for products, until the result is dropped. No code of the user's may run
    /// in that time.
    fn enter(self) -> impl Sized;

    /// Packs a tile of Q or dO.
    fn load(self, simd: S, tile: &TileRows, buffers: TileBuffers);

    fn rows<'a>(
        self,
        simd: S,
        array: HeadArray<'a>,
        chunk: Interval<Packed>,
        scratch: &'a mut [f32],
    ) -> Self::Rows<'a>;

    fn columns<'a>(
        self,
        simd: S,
        array: HeadArray<'a>,
        chunk: Interval<Packed>,
        scratch: &'a mut [f32],
    ) -> Self::Columns<'a>;

    fn kv_gradient<'a>(
        self,
        blocking: Blocking,
        columns: usize,
        scratch: &'a mut [f32],
    ) -> Self::KvGradient<'a>;

    /// `out[key][lane] = chunk[key] · tile[lane]`, for some `keys` of the chunk.
    fn multiply(
        self,
        simd: S,
        chunk: &Self::Rows<'_>,
        keys: Interval<Packed>,
        tile: &[f32],
        out: &mut [f32],
        prefetcher: &mut BlockPrefetcher,
    );

    /// Blends `Σ_key weights[key][lane] · chunk[key][column]` into `sums[column][lane]`, over the
    /// keys of `mask`. A hidden key's weight is 0, and a NaN or an infinity in its row changes no bit.
    fn add_weighted(
        self,
        simd: S,
        mask: &TileMask,
        chunk: &mut Self::Columns<'_>,
        weights: &[f32],
        blend: Blend<S>,
        sums: &mut [f32],
    );

    /// `rows[lane] · tile[lane]`, rounded as [`multiply`](Self::multiply) would round it if the row
    /// were one of a key chunk. The factors of `rows` must be 1.
    fn dots(self, simd: S, rows: &TileRows, tile: &[f32], scratch: TileBuffers) -> Lanes<S>;
}

/// Accumulates dK from dS and Q, or dV from P and dO, for one Q block and one key chunk at a time.
///
/// Tiles are counted from the Q block's first, and `keys` from the key chunk's first. `sums` is the
/// gradient's `[key][column]` for the key chunk.
pub(in crate::device::cpu) trait KvGradient<'a, S: Simd> {
    /// Takes a tile of Q or dO, just as [`Products::load`] has left it.
    fn load(&mut self, simd: S, tile: usize, buffers: TileBuffers);

    /// Room to compute a tile's dS or P in, as `[key][lane]`.
    fn weights(&mut self, tile: usize, keys: Range<usize>) -> &mut [f32];

    /// Keeps what has been computed there, until the tile's group has been multiplied.
    fn keep(&mut self, simd: S, tile: usize, keys: Range<usize>);

    /// Keeps zeros instead.
    fn clear(&mut self, tile: usize, keys: Range<usize>);

    /// Adds the terms of some `tiles` of one group. They may not reach `sums` before the flush.
    fn multiply(&mut self, simd: S, tiles: Range<usize>, keys: Range<usize>, sums: &mut [f32]);

    /// Ends the key chunk.
    fn flush(&mut self, simd: S, sums: &mut [f32]);
}
