//! The memory that the ranks of one host share.
//!
//! It is an anonymous file: it has no name to leave behind, and does not count against `/dev/shm`.
//! It cannot shrink, and each part is allocated before anyone touches it, so running out of memory
//! is an error and never a SIGBUS.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io, ptr,
    sync::atomic::{AtomicU32, AtomicU64, Ordering, fence},
    time::Duration,
};

use memmap2::MmapRaw;
use rustix::{
    fs::{FallocateFlags, MemfdFlags, Mode, SealFlags},
    thread::futex,
};

use super::{
    queue::{Bell, QueueMemory},
    single_copy::Slot,
};

/// The most ranks on one host.
pub(super) const MAX_RANKS: usize = 1024;
/// Words that different ranks write lie this far apart, so that they never share a cache line.
const SPACING: usize = 128;

/// The mapped file. It starts with three flags for each rank: its doorbell, whether it has left and
/// whether it is present. Then comes a flag for each pair that says whether its queue is allocated,
/// and then the queues, each with its slot.
pub(super) struct Segment {
    file: File,
    map: MmapRaw,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Layout {
    ranks: usize,
    capacity: usize,
}

impl Layout {
    /// A rank's queues to all the others take 8 MiB, unless that makes them shorter than 32 KiB.
    fn new(ranks: usize) -> Self {
        let capacity = ((8 << 20) / ranks.next_power_of_two()).clamp(32 << 10, 512 << 10);
        Self { ranks, capacity }
    }

    fn queue(self, number: usize) -> usize {
        let Self { ranks, capacity } = self;
        let stride = capacity + SPACING + size_of::<Slot>().next_multiple_of(SPACING);
        (ranks * SPACING + ranks * ranks * 4).next_multiple_of(SPACING) + number * stride
    }

    fn slot(self, number: usize) -> usize {
        self.queue(number) + self.capacity + SPACING
    }

    fn size(self) -> usize {
        self.queue(self.ranks * self.ranks)
    }
}

impl Segment {
    /// A new file for so many ranks, which only this user may open.
    pub(super) fn create(ranks: usize) -> io::Result<File> {
        let (flags, layout) = (MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING, Layout::new(ranks));
        let file = File::from(rustix::fs::memfd_create("comm-shm", flags)?);
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        file.set_len(layout.size() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        allocate(&file, 0, layout.queue(0))?;
        Ok(file)
    }

    pub(super) fn map(file: File, ranks: usize) -> io::Result<Self> {
        let (layout, sealed) = (Layout::new(ranks), rustix::fs::fcntl_get_seals(&file)?);
        let map = MmapRaw::map_raw(&file)?;
        if map.len() != layout.size() || !sealed.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared file is not the one that was agreed on"));
        }
        Ok(Self { file, map, layout })
    }

    /// The address of `length` bytes. It stays valid as long as the segment.
    fn address(&self, at: usize, length: usize) -> *mut u8 {
        assert!(at <= self.map.len() && length <= self.map.len() - at, "outside the segment");
        self.map.as_mut_ptr().wrapping_add(at)
    }

    fn flag(&self, at: usize) -> &AtomicU32 {
        // SAFETY: it is in the mapping, aligned as `at` is, and only ever used as this type.
        unsafe { AtomicU32::from_ptr(self.address(at, 4).cast()) }
    }

    pub(super) fn bell(&self, rank: usize) -> &impl Bell {
        self.flag(rank * SPACING)
    }

    /// Says that `rank` will write no more.
    pub(super) fn leave(&self, rank: usize) {
        self.flag(rank * SPACING + 4).store(1, Ordering::Release);
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        // Pairs with the release in `leave`: all that it wrote can be read.
        self.flag(rank * SPACING + 4).load(Ordering::Acquire) != 0
    }

    /// The word for [`Presence`](super::presence::Presence).
    pub(super) fn presence(&self, rank: usize) -> &AtomicU32 {
        self.flag(rank * SPACING + 8)
    }

    fn opened(&self, number: usize) -> &AtomicU32 {
        self.flag(self.layout.ranks * SPACING + 4 * number)
    }

    fn number_if_open(&self, from: usize, to: usize) -> Option<usize> {
        let number = to * self.layout.ranks + from;
        // Pairs with the release in `open`: its pages exist.
        (self.opened(number).load(Ordering::Acquire) != 0).then_some(number)
    }

    /// The queue from one rank to another, if its writer has [opened](Self::open) it.
    pub(super) fn queue(&self, from: usize, to: usize) -> Option<impl QueueMemory> {
        Some(RingBuffer { segment: self, start: self.layout.queue(self.number_if_open(from, to)?) })
    }

    /// The slot beside that queue.
    pub(super) fn slot(&self, from: usize, to: usize) -> Option<&Slot> {
        let at = self.layout.slot(self.number_if_open(from, to)?);
        // SAFETY: it is in the mapping and starts a line. A slot is all atomic words, for which any
        // bits are valid, and these bytes are never used as anything else.
        Some(unsafe { &*self.address(at, size_of::<Slot>()).cast() })
    }

    pub(super) fn open(&self, from: usize, to: usize) -> io::Result<()> {
        let number = to * self.layout.ranks + from;
        allocate(&self.file, self.layout.queue(number), self.layout.queue(number + 1))?;
        self.opened(number).store(1, Ordering::Release);
        Ok(())
    }
}

fn allocate(file: &File, start: usize, end: usize) -> io::Result<()> {
    let (start, length) = (start as u64, (end - start) as u64);
    let attempt = || rustix::fs::fallocate(file, FallocateFlags::empty(), start, length);
    Ok(rustix::io::retry_on_intr(attempt)?)
}

struct RingBuffer<'a> {
    segment: &'a Segment,
    start: usize,
}

impl RingBuffer<'_> {
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: it is in the mapping and starts a line. The queue orders its use as a word with
        // its use as bytes.
        unsafe { AtomicU64::from_ptr(self.segment.address(self.start + at, 8).cast()) }
    }
}

impl QueueMemory for RingBuffer<'_> {
    const LINE: usize = 64;

    fn capacity(&self) -> usize {
        self.segment.layout.capacity
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn read(&self, at: usize, bytes: &mut [u8]) {
        let source = self.segment.address(self.start + at, bytes.len());
        // SAFETY: the source is in the mapping, to which no slice points, and the writer leaves a
        // record alone until it has been read.
        unsafe { ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), bytes.len()) }
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        let target = self.segment.address(self.start + at, bytes.len());
        // SAFETY: the target is in the mapping, to which no slice points, and the reader leaves a
        // record alone until it has been published.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) }
    }
}

impl Bell for AtomicU32 {
    fn is_set(&self) -> bool {
        self.load(Ordering::Relaxed) != 0
    }

    fn replace(&self, set: bool) -> bool {
        self.swap(set.into(), Ordering::Relaxed) != 0
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn wait(&self, longest: Duration) {
        // However the wait ends, the caller looks at the queues again.
        let Ok(longest) = longest.try_into() else { return };
        futex::wait(self, futex::Flags::empty(), 1, Some(&longest)).ok();
    }

    fn wake(&self) {
        // This fails only for an address that is not mapped.
        futex::wake(self, futex::Flags::empty(), 1).ok();
    }
}
