//! The tensor maps through which the copy engine reads tiles.

use comm_core::ElementType;

use super::super::{Cuda, CudaBuffer, TensorLayout, TensorMap, kernels::table::constant};
use crate::{
    device::{HeadRows, KvBlock},
    error::Result,
    spec::Kv,
};

/// The bytes of an element.
const ELEMENT: usize = 2;
/// The columns that one swizzled row of 128 bytes has.
const PANEL: u32 = 64;

/// Heads of rows, and the tiles that they are read in.
#[derive(Clone, Copy)]
pub(super) struct Tiled {
    pub(super) dtype: ElementType,
    pub(super) columns: usize,
    pub(super) tile_rows: usize,
}

/// Evenly spaced heads with the same number of rows. Steps are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Heads {
    pub(super) address: u64,
    pub(super) count: usize,
    pub(super) rows: usize,
    pub(super) row_step: usize,
    pub(super) head_step: usize,
}

impl Tiled {
    pub(super) fn map(self, cuda: &Cuda, heads: Heads) -> Result<TensorMap> {
        let Heads { address, count, rows, row_step, head_step } = heads;
        // An axis may not be empty, and one of length 1 is given the step that it would have if packed.
        let row_step = if rows > 1 { row_step } else { self.columns };
        let head_step = if count > 1 { head_step } else { rows.max(1) * row_step };
        cuda.tensor_map(&TensorLayout {
            address,
            dtype: self.dtype,
            shape: &[self.columns, rows.max(1), count].map(|length| length as u64),
            strides: &[row_step, head_step].map(|step| (step * ELEMENT) as u64),
            tile: &[PANEL, self.tile_rows as u32, 1],
            swizzle: 128,
        })
    }
}

/// As in `code/copies.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct KvMaps {
    maps: u64,
    places: u64,
}

/// The maps of a block's keys and values, on the device.
///
/// A map ends where its heads do. So a ragged tile is filled with zeros, and nothing outside the block is read.
pub(super) struct MappedBlock {
    pub(super) arguments: KvMaps,
    _words: CudaBuffer,
}

impl MappedBlock {
    pub(super) fn new(cuda: &Cuda, block: &KvBlock<CudaBuffer>, tiled: Tiled) -> Result<Self> {
        let (mut words, mut places) = (Vec::<u64>::new(), Vec::new());
        for (number, run) in (0u64..).zip(even_runs(&block.heads)) {
            let steps = run.get(1).and_then(|second| spacing(&run[0], second)).unwrap_or_default();
            for ((array, start), head_step) in block.arrays.as_ref().zip(run[0].starts).zip(steps) {
                let address = array.memory.address() + (start * ELEMENT) as u64;
                let (count, rows, row_step) = (run.len(), run[0].rows.len(), array.stride);
                words.extend(
                    tiled.map(cuda, Heads { address, count, rows, row_step, head_step })?.0,
                );
            }
            places.extend((0..run.len() as u64).map(|head| number | head << 32));
        }
        let bytes = size_of_val(&words[..]) as u64;
        words.append(&mut places);
        let words = constant(cuda, &words)?;
        let arguments = KvMaps { maps: words.address(), places: words.address() + bytes };
        Ok(Self { arguments, _words: words })
    }
}

/// The elements from one head to the `next`, if they can share a map.
fn spacing(head: &HeadRows, next: &HeadRows) -> Option<Kv<usize>> {
    let Kv { k, v } = head.starts.zip(next.starts).map(|(own, next)| next.saturating_sub(own));
    (head.rows.len() == next.rows.len() && k > 0 && v > 0).then_some(Kv { k, v })
}

/// Cuts heads into runs that share a map. Mostly that is all of them, or those of a batch entry.
fn even_runs<'a, 'b>(mut heads: &'a [HeadRows<'b>]) -> impl Iterator<Item = &'a [HeadRows<'b>]> {
    std::iter::from_fn(move || {
        let mut steps = heads.windows(2).map(|pair| spacing(&pair[0], &pair[1])).peekable();
        let first = steps.peek().copied().flatten();
        let more = steps.take_while(|&step| step.is_some() && step == first).count();
        heads.split_off(..1 + more)
    })
}
