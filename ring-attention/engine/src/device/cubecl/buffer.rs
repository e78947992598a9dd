//! Memory on a device.

use std::{
    future::poll_fn,
    mem,
    ops::Range,
    params::{Context, Poll, Waker},
    sync::Arc,
};

use comm_core::Memory;
use cubecl::{bytes::Bytes, future::DynFut, prelude::*, server::Handle};

use super::{
    Gpu,
    code::{arrays, rows},
    float,
};
use crate::{
    error::{Error, Result},
    spec::Precision,
};

pub(crate) struct GpuBuffer {
    pub(crate) gpu: Gpu,
    pub(crate) handle: Handle,
    size: usize,
    /// Host memory that blocks arrive in on their way here. It is kept for the next.
    pub(crate) stage: Arc<Vec<u8>>,
    /// Whether the stage stands for the buffer, so that a block can travel on without the device.
    pub(crate) staged: bool,
}

impl GpuBuffer {
    /// The first `size` bytes at `handle`, or all if there are fewer.
    pub(crate) fn new(gpu: &Gpu, handle: Handle, size: usize) -> Self {
        let size = size.min(handle.size_in_used() as usize);
        Self { gpu: gpu.clone(), handle, size, stage: Arc::default(), staged: false }
    }

    /// As an argument of a kernel that takes it in elements of so many bytes.
    #[allow(unsafe_code)]
    pub(super) fn of(&self, element: usize) -> BufferArg {
        // SAFETY: the handle has at least `size` bytes. Every caller gives the size of the type that it
        // launches the kernel with.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.size / element) }
    }

    /// Puts a copy to the host in the device's queue, and returns the [wait](super::wait) for it.
    pub(crate) fn read(&self) -> DynFut<Result<Bytes>> {
        let (client, handle) = (self.gpu.client.clone(), self.handle.clone());
        let mut copy = Box::pin(async move {
            // A read borrows its client, so it has to be made in here, which then pauses once.
            let (read, mut paused) = (client.read_async(vec![handle]), false);
            poll_fn(
                |_| if mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending },
            )
            .await;
            read.await?.pop().ok_or_else(|| Error::Device("a read gave nothing".into()))
        });
        drop(copy.as_mut().poll(&mut Context::from_waker(Waker::noop())));
        copy
    }

    /// Rounds the first so many f32 values of `source` into this buffer, from element `first`.
    pub(super) fn narrow(&mut self, (first, count): (usize, usize), source: &Self, to: Precision) {
        let ((cubes, threads), target) = (self.gpu.spread(count), self.of(to.element().size()));
        let client = &self.gpu.client;
        arrays::narrow::launch(
            client,
            cubes,
            threads,
            source.of(4),
            target,
            first,
            count,
            float(to),
        );
    }

    /// Copies, or adds as f32, the bytes of `source` in `from` to as many in `to`.
    fn transfer(&mut self, to: &[Range<usize>], source: &Self, from: &[Range<usize>], add: bool) {
        let runs = runs(to, from);
        let Some(&[.., bytes]) = runs.last() else { return };
        let word = 1 << runs.as_flattened().iter().fold(4, |bits, at| bits | at).trailing_zeros();
        let table: Vec<u32> = runs.as_flattened().iter().map(|at| (at / word) as u32).collect();
        let (gpu, count) = (&self.gpu, bytes / word);
        let table = gpu.client.create_from_slice(bytemuck::cast_slice(&table));
        let (cubes, threads) = gpu.spread(count);
        arrays::transfer::launch(
            &gpu.client,
            cubes,
            threads,
            source.of(word),
            self.of(word),
            Self::new(gpu, table, usize::MAX).of(4),
            runs.len(),
            count,
            add,
            if add { float(Precision::F32) } else { gpu.word(word) },
        );
        self.staged = false;
    }

    /// Room for some of what this buffer holds, which is therefore within the limit.
    fn scratch(&self, bytes: usize) -> Self {
        Self::new(&self.gpu, self.gpu.client.empty(bytes), bytes)
    }
}

/// The stretches that are whole on both sides: where each starts in `to` and in `from`, and the bytes
/// up to its end.
fn runs(to: &[Range<usize>], from: &[Range<usize>]) -> Vec<[usize; 3]> {
    let (mut parts, mut part) = (from.iter().filter(|part| !part.is_empty()), 0..0);
    let (mut runs, mut total) = (Vec::new(), 0);
    for mut room in to.iter().cloned() {
        while !room.is_empty() {
            if part.is_empty() {
                let Some(next) = parts.next() else { return runs };
                part = next.clone();
            }
            let bytes = part.len().min(room.len());
            total += bytes;
            runs.push([room.start, part.start, total]);
            (room.start, part.start) = (room.start + bytes, part.start + bytes);
        }
    }
    runs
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

impl Storage for GpuBuffer {
    fn clear(&mut self, bytes: usize) {
        let (gpu, word) = (&self.gpu, 1 << (bytes | 4).trailing_zeros());
        let ((cubes, threads), count) = (gpu.spread(bytes / word), bytes / word);
        if count > 0 {
            arrays::clear::launch(
                &gpu.client,
                cubes,
                threads,
                self.of(word),
                count,
                gpu.word(word),
            );
        }
        self.staged = false;
    }

    fn add(&mut self, spans: impl Iterator<Item = Range<usize>>, source: &Self) {
        let spans: Spans = spans.collect();
        self.transfer(&spans, source, &Spans::first(spans.bytes()), true);
    }

    fn merge(&mut self, spans: &[Range<usize>], source: &Self, columns: usize) {
        let bytes = spans.iter().map(Range::len).sum();
        if bytes == 0 {
            return;
        }
        let (mut own, merged, all) =
            (self.scratch(bytes), self.scratch(bytes), Spans::first(bytes));
        own.copy(&all, self, spans);
        let ((cubes, threads), client) = (self.gpu.spread(bytes / 4), &self.gpu.client);
        let [own, other, both] = [&own, source, &merged].map(|buffer| buffer.of(4));
        rows::merge::launch(client, cubes, threads, own, other, both, bytes / 4, columns, 0, 1);
        self.copy(spans, &merged, &all);
    }

    fn copy(&mut self, to: &[Range<usize>], source: &Self, from: &[Range<usize>]) {
        self.transfer(to, source, from, false);
    }
}
