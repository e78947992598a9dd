//! One layer's keys and values, on its device.

use std::{
    any::Any,
    borrow::{Borrow, BorrowMut},
    ops::Range,
    sync::Arc,
};

use comm_core::{ElementType, Memory, Segment};

use super::pool::{Moves, RowCopy};
use crate::{
    device::{Combine, Device, Geometry, Strided, View},
    error::Result,
    spec::{Kv, PAGE_ROWS, Quantization, RowType},
};

/// What a layer's keys or its values are like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Rows {
    pub(super) heads: usize,
    /// As they are read out. A quantized layer takes any dtype, and gives f32.
    pub(super) plain: RowType,
    pub(super) stored: RowType,
}

impl Rows {
    pub(super) fn new<D: Device>(given: Geometry, format: Option<Quantization>) -> Self {
        let ([_, heads, _, columns], plain) = (given.shape, given.row_type());
        let bytes = Quantization::row_bytes(columns, D::QUANTIZED_ALIGNMENT);
        match format {
            Some(_) => {
                let stored = RowType { dtype: ElementType::U8, columns: bytes };
                Self { heads, plain: RowType::f32(columns), stored }
            }
            None => Self { heads, plain, stored: plain },
        }
    }

    pub(super) fn page_bytes(self) -> usize {
        self.stored.bytes(self.heads * PAGE_ROWS)
    }

    fn array<D: Device>(self, device: &D, rows: usize) -> Result<Strided<D::Buffer>> {
        device.array(self.stored.dtype, [1, self.heads, rows, self.stored.columns])
    }
}

pub(super) struct Layer<D: Device> {
    /// That of its latest call.
    pub(super) device: D,
    rows: Kv<Rows>,
    /// Each is `[1, K/V heads, the pool's rows, columns]`. An empty pool has none.
    arrays: Option<Kv<Strided<D::Buffer>>>,
    /// What is still to be done to those, in order.
    moves: Vec<Arc<Moves>>,
}

/// A [`Layer`] on whichever device.
pub(super) trait AnyLayer: Any + Send {
    /// In words.
    fn device(&self) -> String;

    fn rows(&self) -> Kv<Rows>;

    fn reserved_bytes(&self) -> usize;

    fn queue(&mut self, moves: Arc<Moves>);

    /// Frees its arrays.
    fn clear(&mut self);

    /// Copies some `runs` of rows to the host, head after head.
    fn download(&mut self, runs: &[Range<usize>]) -> Result<Kv<Vec<u8>>>;
}

impl<D: Device> AnyLayer for Layer<D> {
    fn device(&self) -> String {
        format!("{:?}", self.device)
    }

    fn rows(&self) -> Kv<Rows> {
        self.rows
    }

    fn reserved_bytes(&self) -> usize {
        self.arrays.iter().flat_map(Kv::as_ref).map(|array| array.memory.size()).sum()
    }

    fn queue(&mut self, moves: Arc<Moves>) {
        self.moves.extend(self.arrays.is_some().then_some(moves));
    }

    fn clear(&mut self) {
        (self.arrays, self.moves) = (None, Vec::new());
    }

    fn download(&mut self, runs: &[Range<usize>]) -> Result<Kv<Vec<u8>>> {
        let device = &self.device.clone();
        device.on_stream(|| {
            self.catch_up()?;
            let Some(arrays) = &self.arrays else { return Ok(Kv::default()) };
            arrays.as_ref().zip(self.rows).try_map(|(array, rows)| {
                let packed = gather(device, array, rows, runs.iter().cloned())?;
                let mut bytes = device.download(packed.memory.borrow())?;
                bytes.truncate(packed.geometry.bytes()?);
                Ok(bytes)
            })
        })
    }
}

impl<D: Device> Layer<D> {
    pub(super) fn new(device: &D, rows: Kv<Rows>) -> Self {
        Self { device: device.clone(), rows, arrays: None, moves: Vec::new() }
    }

    /// Whether its arrays have yet to shrink to the pool's `capacity`.
    pub(super) fn is_oversized(&self, capacity: usize) -> bool {
        self.arrays.as_ref().is_some_and(|arrays| arrays.k.shape()[2] > capacity * PAGE_ROWS)
    }

    /// Makes the copies that have been queued.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let (device, Some(arrays)) = (&self.device, &mut self.arrays) else { return Ok(()) };
        for moves in self.moves.drain(..) {
            for (array, rows) in arrays.as_mut().zip(self.rows) {
                let copies = moves.copies.iter().copied();
                if let Some(resize) = &moves.resize {
                    let old =
                        std::mem::replace(array, rows.array(device, resize.pages * PAGE_ROWS)?);
                    copy(device, array, old.view(), resize.carried.iter().map(|&run| (0, run)))?;
                    copy(device, array, old.view(), copies.map(|run| (0, run)))?;
                    continue;
                }
                let packed = gather(
                    device,
                    array,
                    rows,
                    copies.clone().map(|it| it.from..it.from + it.rows),
                )?;
                let back = copies.scan(0, |from, run| {
                    Some((0, RowCopy { from: std::mem::replace(from, *from + run.rows), ..run }))
                });
                copy(device, array, packed.view(), back)?;
            }
        }
        Ok(())
    }

    /// Its arrays, up to date, for a pool of this `capacity`.
    pub(super) fn arrays(&mut self, capacity: usize) -> Result<&mut Kv<Strided<D::Buffer>>> {
        self.catch_up()?;
        let new = || self.rows.try_map(|rows| rows.array(&self.device, capacity * PAGE_ROWS));
        let arrays = self.arrays.take().map_or_else(new, Ok)?;
        Ok(self.arrays.insert(arrays))
    }
}

/// Some `runs` of a pool's `array`, one after another in a new one.
fn gather<D: Device>(
    device: &D,
    array: &Strided<D::Buffer>,
    rows: Rows,
    runs: impl Iterator<Item = Range<usize>> + Clone,
) -> Result<Strided<D::Buffer>> {
    let mut packed = rows.array(device, runs.clone().map(|run| run.len()).sum())?;
    let copies = runs.scan(0, |to, run| {
        let to = std::mem::replace(to, *to + run.len());
        Some((0, RowCopy { from: run.start, to, rows: run.len() }))
    });
    copy(device, &mut packed, array.view(), copies)?;
    Ok(packed)
}

/// Copies rows into an array of one entry. Each of the `copies` has the entry of `source` that it reads.
pub(super) fn copy<D: Device>(
    device: &D,
    target: &mut Strided<D::Buffer>,
    source: View<D::Memory>,
    copies: impl Iterator<Item = (usize, RowCopy)>,
) -> Result<()> {
    let (from, to, size) = (source.geometry, target.geometry, source.dtype().size());
    let [_, heads, _, columns] = to.shape;
    let mut segments = copies.flat_map(|(entry, run)| {
        // Rows with no gaps are copied as one.
        let together = if from.strides[2] == columns { run.rows.max(1) } else { 1 };
        let parts = run.rows / together;
        (0..heads * parts).map(move |number| {
            let (head, row) = (number / parts, number % parts);
            Segment {
                from: from.start([entry, head, run.from + row]) * size,
                to: to.start([0, head, run.to + row]) * size,
                len: together * columns * size,
            }
        })
    });
    device.combine(Combine::Replace, target.memory.borrow_mut(), source.memory, &mut segments)
}

/// `given` rows in 8 bits, if there is a `format`.
pub(super) fn quantized<D: Device>(
    device: &D,
    given: View<D::Memory>,
    format: Option<Quantization>,
) -> Result<Option<Strided<D::Buffer>>> {
    let Some(format) = format else { return Ok(None) };
    let ([batch, heads, tokens, _], RowType { dtype, columns }) =
        (given.shape(), Rows::new::<D>(given.geometry, Some(format)).stored);
    let mut array = device.array(dtype, [batch, heads, tokens, columns])?;
    if !given.geometry.is_empty() {
        device.quantize(format, given, array.memory.borrow_mut(), columns)?;
    }
    Ok(Some(array))
}
