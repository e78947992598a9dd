//! A queue of bytes from one process to another, in a ring buffer in shared memory, and the
//! doorbell that wakes a reader or writer who sleeps.
//!
//! The ring buffer holds records, each a length word and its bytes, padded to whole cache lines.
//! The reader polls the word where the next record will be, so a small message costs one transfer
//! of a line between cores. Before the writer publishes a record, it zeroes the word after it, so
//! that the reader cannot take old bytes there for a length.

use std::{
    io::{self, IoSlice},
    sync::atomic::Ordering::{self, Acquire, Relaxed, Release},
    time::Duration,
};

const WORD: usize = 8;

/// The memory of one queue, which starts as zeros: the ring buffer, and then a word that says how
/// far it has been read.
pub(super) trait QueueMemory {
    /// Records start at multiples of this.
    const LINE: usize;

    /// Bytes in the ring buffer: a power of two, and four lines at least.
    fn capacity(&self) -> usize;
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    fn read(&self, at: usize, bytes: &mut [u8]);
    fn write(&self, at: usize, bytes: &[u8]);
}

#[derive(Default)]
pub(super) struct Writer {
    /// Bytes ever written, and ever read as far as this side knows.
    tail: u64,
    head: u64,
}

impl Writer {
    /// Whether so many more bytes of the ring buffer are free.
    pub(super) fn has_room<C: QueueMemory>(&mut self, memory: &C, bytes: usize) -> bool {
        let most_used = (memory.capacity() - bytes - C::LINE) as u64;
        if self.tail.wrapping_sub(self.head) > most_used {
            // Pairs with the release in `Reader::read`: what lay there has been read.
            self.head = memory.load(memory.capacity(), Acquire);
        }
        self.tail.wrapping_sub(self.head) <= most_used
    }

    /// Writes one record from the start of `slices`. Returns its length, or 0 if there is no room.
    pub(super) fn write<C: QueueMemory>(&mut self, memory: &C, slices: &[IoSlice]) -> usize {
        let capacity = memory.capacity();
        let at = self.tail as usize & (capacity - 1);
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        // Records are kept short, so that the reader can start on one while the next is written.
        let longest = (capacity / 8).max(2 * C::LINE).min(capacity - at);
        let size = (WORD + offered).next_multiple_of(C::LINE).min(longest);
        if offered == 0 || !self.has_room(memory, size) {
            return 0;
        }
        memory.store((at + size) & (capacity - 1), 0, Relaxed);
        let mut length = 0;
        for slice in slices {
            let bytes = &slice[..slice.len().min(size - WORD - length)];
            memory.write(at + WORD + length, bytes);
            length += bytes.len();
        }
        memory.store(at, length as u64, Release);
        self.tail += size as u64;
        length
    }
}

#[derive(Default)]
pub(super) struct Reader {
    head: u64,
    /// Bytes of the current record that have been read.
    taken: usize,
}

impl Reader {
    /// Reads from one record. Returns how many bytes, which is 0 if there are none.
    pub(super) fn read<C: QueueMemory>(
        &mut self,
        memory: &C,
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let capacity = memory.capacity();
        let at = self.head as usize & (capacity - 1);
        // Pairs with the release in `Writer::write`: the record and the zero behind it are there.
        let length = memory.load(at, Acquire);
        if length == 0 {
            return Ok(0);
        }
        if length > (capacity - at - WORD) as u64 || length <= self.taken as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its queue is corrupt"));
        }
        let (length, count) = (length as usize, buffer.len().min(length as usize - self.taken));
        memory.read(at + WORD + self.taken, &mut buffer[..count]);
        self.taken += count;
        if self.taken == length {
            self.taken = 0;
            self.head += (WORD + length).next_multiple_of(C::LINE) as u64;
            memory.store(capacity, self.head, Release);
        }
        Ok(count)
    }
}

/// A doorbell: a word that one thread sleeps on. The thread sets it to say that it is about to
/// sleep, and a peer that rings clears it and wakes the thread.
pub(super) trait Bell {
    fn is_set(&self) -> bool;
    /// Returns what it was before.
    fn replace(&self, set: bool) -> bool;
    /// Sequentially consistent.
    fn fence(&self);
    /// Sleeps if the word is still set.
    fn wait(&self, longest: Duration);
    fn wake(&self);

    /// To call before the last look at the queues.
    fn set(&self) {
        self.replace(true);
        // Pairs with the fence in `ring`: either that sees the bell set, or the look sees its news.
        self.fence();
    }

    /// To call after changing a queue.
    fn ring(&self) {
        self.fence();
        if self.is_set() && self.replace(false) {
            self.wake();
        }
    }

    fn sleep(&self, longest: Duration) {
        if self.is_set() {
            self.wait(longest);
            self.replace(false);
        }
    }
}
