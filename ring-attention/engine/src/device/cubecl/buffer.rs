//! Memory on a device.

use std::{
    fmt,
    future::poll_fn,
    iter, mem,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use comm_core::{Memory, Segment, segments};

use cubecl::{
    bytes::{Bytes, Reader},
    future::DynFut,
    prelude::*,
    server::Handle,
};

use super::{
    code::{arrays, rows, strides::StridesLaunch},
    dtype::float,
    queue::Queue,
    wait,
};
use crate::{
    device::{Combine, Geometry, ViewMut},
    error::{Error, Result},
    spec::Precision,
};

/// Memory on a [`Gpu`](crate::Gpu). A clone is the same memory.
#[derive(Clone)]
pub struct GpuBuffer {
    pub(super) queue: Queue,
    handle: Handle,
    size: usize,
    /// Host memory that K/V blocks arrive in on their way to this buffer. It is kept for the next
    /// block.
    pub(super) stage: Arc<Vec<u8>>,
    /// Whether the host copy is current, so that a block can be sent on without a read of the
    /// device.
    pub(super) staged: bool,
}

impl Queue {
    /// New memory, which is not cleared.
    pub(super) fn allocate(&self, shape: &[usize], element: usize) -> Result<GpuBuffer> {
        let size = Some(self.fit(shape, element)?).filter(|&size| size > 0).unwrap_or(4);
        Ok(GpuBuffer::new(self, self.client.empty(size), size))
    }

    pub(super) fn zeros(&self, shape: &[usize], precision: Precision) -> Result<GpuBuffer> {
        let mut buffer = self.allocate(shape, precision.element().size())?;
        buffer.clear(buffer.size);
        Ok(buffer)
    }

    pub(super) fn upload<T: bytemuck::Pod>(&self, values: &[T]) -> Result<GpuBuffer> {
        match self.fit(&[values.len()], size_of::<T>())? {
            0 => self.allocate(&[], 4),
            size => {
                let handle = self.client.create_from_slice(bytemuck::cast_slice(values));
                Ok(GpuBuffer::new(self, handle, size))
            }
        }
    }
}

/// A view as the argument of a kernel that reads it in vectors of so many elements.
pub(super) fn strides(geometry: Geometry, vector: usize) -> StridesLaunch {
    let ([entry, head, token], [_, heads, tokens, _]) =
        (geometry.strides.map(|at| at / vector), geometry.shape);
    StridesLaunch::new(geometry.offset / vector, entry, head, token, heads.max(1), tokens.max(1))
}

/// The bytes of a finished read.
pub(super) fn on_host(bytes: &Bytes) -> Option<&[u8]> {
    bytes.read(Reader::new()).ok()
}

impl GpuBuffer {
    /// The handle that CubeCL knows this memory by.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The first `size` bytes at `handle`, or all if there are fewer.
    pub(super) fn new(queue: &Queue, handle: Handle, size: usize) -> Self {
        let size = size.min(handle.size_in_used() as usize);
        Self { queue: queue.clone(), handle, size, stage: Arc::default(), staged: false }
    }

    /// The buffer as the argument of a kernel whose elements have so many bytes.
    #[allow(unsafe_code)]
    pub(super) fn of(&self, element: usize) -> BufferArg {
        // SAFETY: the handle has at least `size` bytes. Every caller gives the size of the type that it
        // launches the kernel with.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.size / element) }
    }

    /// Puts a copy to the host in the device's queue, and returns the [wait](super::wait) for it.
    pub(super) fn read(&self) -> DynFut<Result<Bytes>> {
        let (client, handle) = (self.queue.client.clone(), self.handle.clone());
        let mut copy = Box::pin(async move {
            // A read borrows its client, so it must be made inside this future. The future pauses
            // once, right after the read has joined the queue.
            let (read, mut paused) = (client.read_async(vec![handle]), false);
            poll_fn(
                |_| if mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending },
            )
            .await;
            read.await?.pop().ok_or_else(|| Error::Device("a read gave nothing".into()))
        });
        self.queue.request(|| {
            drop(copy.as_mut().poll(&mut Context::from_waker(Waker::noop())));
            copy
        })
    }

    /// Waits for the device, and returns a copy.
    pub(super) fn download(&self) -> Result<Vec<u8>> {
        let bytes = wait(self.read(), || Ok(()))?;
        let all = on_host(&bytes).and_then(|bytes| bytes.get(..self.size));
        Ok(all.ok_or_else(|| Error::Device("its memory cannot be read".into()))?.to_vec())
    }

    /// Rounds the f32 values at its start into some `rows` of `target`, numbered in the order of the axes.
    pub(super) fn round_into(&self, target: ViewMut<Self>, rows: Range<usize>) -> Result<()> {
        let (columns, precision) = (target.shape()[3], Precision::of("a result", target.dtype())?);
        let (count, client) = (rows.len() * columns, &self.queue.client);
        if count > 0 {
            let ((cubes, threads), to) = (self.queue.spread(count), strides(target.geometry, 1));
            let (source, target) = (self.of(4), target.memory.of(precision.element().size()));
            let element = float(precision);
            arrays::narrow::launch(
                client, cubes, threads, source, target, to, rows.start, columns, count, element,
            );
        }
        Ok(())
    }

    pub(super) fn clear(&mut self, bytes: usize) {
        let (queue, word) = (&self.queue, 1 << (bytes | 4).trailing_zeros());
        let ((cubes, threads), count) = (queue.spread(bytes / word), bytes / word);
        if count > 0 {
            arrays::clear::launch(
                &queue.client,
                cubes,
                threads,
                self.of(word),
                count,
                queue.word(word),
            );
        }
        self.staged = false;
    }

    pub(super) fn combine(
        &mut self,
        how: Combine,
        source: &Self,
        moved: impl Iterator<Item = Segment>,
    ) -> Result<()> {
        let moved: Vec<_> = moved.collect();
        let Combine::Merge { columns } = how else {
            return self.transfer(source, moved, how == Combine::Add);
        };
        // The kernel merges whole buffers, so both sides are packed first.
        let bytes = moved.iter().map(|segment| segment.len).sum();
        if bytes == 0 {
            return Ok(());
        }
        let targets = || moved.iter().map(|segment| segment.to..segment.to + segment.len);
        let sources = moved.iter().map(|segment| segment.from..segment.from + segment.len);
        let (own, other) = (self.packed(targets(), bytes)?, source.packed(sources, bytes)?);
        let merged = self.queue.allocate(&[bytes], 1)?;
        let ((cubes, threads), client) = (self.queue.spread(bytes / 4), &self.queue.client);
        let [own, other, both] = [&own, &other, &merged].map(|buffer| buffer.of(4));
        rows::merge::launch(client, cubes, threads, own, other, both, bytes / 4, columns, 0, 1);
        self.transfer(&merged, segments(iter::once(0..bytes), targets()), false)
    }

    /// Packs the `spans`, which have so many `bytes` in all, into a new buffer.
    pub(super) fn packed(
        &self,
        spans: impl Iterator<Item = Range<usize>>,
        bytes: usize,
    ) -> Result<Self> {
        let mut packed = self.queue.allocate(&[bytes], 1)?;
        packed.transfer(self, segments(spans, iter::once(0..bytes)), false)?;
        Ok(packed)
    }

    /// Copies the segments, or adds them as f32, in one launch.
    fn transfer(
        &mut self,
        source: &Self,
        moved: impl IntoIterator<Item = Segment>,
        add: bool,
    ) -> Result<()> {
        let entry = |end: &mut usize, Segment { from, to, len }| {
            *end += len;
            Some([to, from, *end])
        };
        let runs: Vec<_> = moved.into_iter().scan(0, entry).collect();
        let Some(&[.., bytes]) = runs.last() else { return Ok(()) };
        // The widest word, up to four bytes, that every start and length is a multiple of.
        let word = 1 << runs.as_flattened().iter().fold(4, |bits, at| bits | at).trailing_zeros();
        let table: Vec<u32> = runs.as_flattened().iter().map(|at| (at / word) as u32).collect();
        let (queue, count) = (&self.queue, bytes / word);
        let (cubes, threads) = queue.spread(count);
        arrays::transfer::launch(
            &queue.client,
            cubes,
            threads,
            source.of(word),
            self.of(word),
            queue.upload(&table)?.of(4),
            runs.len(),
            count,
            add,
            if add { float(Precision::F32) } else { queue.word(word) },
        );
        self.staged = false;
        Ok(())
    }
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} bytes)", self.size)
    }
}

impl Memory for GpuBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn host(&self) -> Option<&[u8]> {
        self.staged.then(|| &self.stage[..])
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(Arc::get_mut(&mut self.stage).filter(|_| self.staged)?)
    }
}
