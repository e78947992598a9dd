//! Moving, adding, merging and rounding arrays.
#![allow(unsafe_code)]

use std::ops::Range;

use comm_core::{ElementType, Segment};

use super::{
    super::{Cuda, CudaBuffer, Launch},
    arguments::{Array, Convert, Dtype, Queries, Segments},
    sources::{ARRAYS, source, without_options},
    states::launch_on_rows,
    table::constant,
};
use crate::{
    device::{Combine, Geometry, View, ViewMut},
    error::{Result, require},
    spec::{Precision, Quantization, STATE_HEADER},
};

const THREADS: usize = 256;

/// # Safety
///
/// The `arguments` must be those of `entry`, and must describe memory that is there for all `threads`.
unsafe fn launch(
    cuda: &Cuda,
    precision: Precision,
    entry: &'static str,
    threads: usize,
    arguments: &impl Copy,
) -> Result<()> {
    let function = cuda.function(&source(ARRAYS, without_options(precision), &[]), entry)?;
    let launch = Launch { grid: [threads.div_ceil(THREADS), 1, 1], threads: THREADS, shared: 0 };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(function, launch, arguments) }
}

/// Segments of one length that are evenly spaced on both sides. A step may be negative, and then wraps.
struct Series {
    first: Segment,
    count: usize,
    steps: [usize; 2],
}

impl Series {
    /// Takes the segment if it is the next of the series.
    fn take(&mut self, next: Segment) -> bool {
        let gaps = [next.from.wrapping_sub(self.first.from), next.to.wrapping_sub(self.first.to)];
        let fits = self.count == 1 || gaps == self.steps.map(|step| step.wrapping_mul(self.count));
        if !fits || next.len != self.first.len {
            return false;
        }
        self.steps = if self.count == 1 { gaps } else { self.steps };
        self.count += 1;
        true
    }
}

pub(crate) fn combine(
    cuda: &Cuda,
    how: Combine,
    target: &mut CudaBuffer,
    source: &CudaBuffer,
    segments: &mut dyn Iterator<Item = Segment>,
) -> Result<()> {
    let (mut all, mut bits) = (Vec::<Series>::new(), 16);
    for segment @ Segment { from, to, len } in segments {
        source.span(from, len)?;
        target.span(to, len)?;
        bits |= from | to | len;
        if !all.last_mut().is_some_and(|series| series.take(segment)) {
            all.push(Series { first: segment, count: 1, steps: [0; 2] });
        }
    }
    // The widest word that every start and length is a multiple of.
    let widest = 1 << bits.trailing_zeros();
    require!(how == Combine::Replace || widest >= 4, "segments of f32 values are not aligned");
    let word = match (how, &all[..]) {
        (_, []) => return Ok(()),
        (Combine::Replace, &[Series { first, count: 1, .. }]) => {
            return cuda.copy(target, source, first);
        }
        (Combine::Merge { columns }, _) => columns * size_of::<f32>(),
        _ => widest,
    };
    let mut words = 0;
    let describe = |&Series { first: Segment { from, to, len }, count, steps }: &Series| {
        let before = words;
        words += len / word * count;
        [before, len / word, from, to, steps[0], steps[1]].map(|field| field as u64)
    };
    let series = constant(cuda, &all.iter().map(describe).collect::<Vec<_>>())?;
    let arguments = Segments {
        series: series.address(),
        source: source.address(),
        target: target.address(),
        count: all.len() as u64,
        words: words as u64,
        word: word as u64,
    };
    // SAFETY: every segment has been checked against both buffers, and the words lie within them.
    unsafe {
        match how {
            Combine::Replace => launch(cuda, Precision::F32, "copy_segments", words, &arguments),
            Combine::Add => launch(cuda, Precision::F32, "add_segments", words, &arguments),
            Combine::Merge { columns } => {
                let sizes = [words, 1, columns - STATE_HEADER];
                launch_on_rows(cuda, Precision::F32, "merge_segments", sizes, &arguments)
            }
        }
    }
}

pub(crate) fn round(
    cuda: &Cuda,
    target: ViewMut<CudaBuffer>,
    heads: Range<usize>,
    source: &CudaBuffer,
) -> Result<()> {
    let shape @ [.., rows, columns] = target.shape();
    let (count, precision) = (heads.len() * rows, Precision::of("a result", target.dtype())?);
    source.span(0, count * columns * size_of::<f32>())?;
    let arguments = Convert {
        source: Array::packed(source, shape, heads.start),
        target: Array::of(&target),
        shape: Queries::in_shape(shape),
        count: count as u64,
        first_head: heads.start as u32,
        columns: columns as u32,
        storage: 0,
        row_bytes: 0,
    };
    // SAFETY: the target has been checked against its memory, and the source just now.
    unsafe { launch(cuda, precision, "round_rows", 32 * count, &arguments) }
}

pub(crate) fn quantize(
    cuda: &Cuda,
    format: Quantization,
    source: View<CudaBuffer>,
    target: &mut CudaBuffer,
    row_bytes: usize,
) -> Result<()> {
    let shape @ [batch, heads, rows, columns] = source.shape();
    let count = batch * heads * rows;
    target.span(0, count * row_bytes)?;
    let packed = Geometry::contiguous(ElementType::U8, [batch, heads, rows, row_bytes]);
    let arguments = Convert {
        source: Array::of(&source),
        target: Array::new(target, packed),
        shape: Queries::in_shape(shape),
        count: count as u64,
        first_head: 0,
        columns: columns as u32,
        storage: Dtype::from(format) as u32,
        row_bytes: row_bytes as u32,
    };
    let precision = Precision::of("keys or values", source.dtype())?;
    // SAFETY: the source has been checked against its memory, and the target just now.
    unsafe { launch(cuda, precision, "quantize_rows", 32 * count, &arguments) }
}
