//! Payloads that the receiver copies straight out of the sender's memory.
//!
//! The sender offers their addresses in a slot beside the queue, and writes nothing more until the
//! receiver has answered. So the offer has its place in the stream of bytes, after all that is in the
//! queue. A receiver whose copy fails, for whatever reason, says how far it came, and from there on
//! the pair uses the queue. If the sender has died, nothing comes there, and the side channel says why.

use std::{
    hash::{BuildHasher, RandomState},
    io::IoSlice,
    ops::Range,
    process,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

use super::remote::{MAX_RANGES, Process};

/// Below this many bytes in all, or in a span on average, the system call costs more than a copy.
const LEAST_BYTES: usize = 16 << 10;
const LEAST_SPAN: usize = 8 << 10;

/// The states of a slot, which starts as zeros.
const EMPTY: u64 = 0;
const OFFERED: u64 = 1;

/// An offer in shared memory. With one span, it is one cache line.
#[repr(C)]
pub(super) struct Slot {
    state: AtomicU64,
    /// The answer: how many bytes the receiver has copied.
    copied: AtomicU64,
    process: AtomicU64,
    token_address: AtomicU64,
    token: AtomicU64,
    span_count: AtomicU64,
    spans: [Span; MAX_RANGES],
}

#[repr(C)]
struct Span {
    address: AtomicU64,
    length: AtomicU64,
}

impl Slot {
    pub(super) fn is_offered(&self) -> bool {
        // Pairs with the release in `Sender::offer`: the offer, and all before it in the queue, is there.
        self.state.load(Acquire) == OFFERED
    }

    /// For a sender that is about to let go of its memory without an answer.
    pub(super) fn withdraw(&self) {
        self.state.store(EMPTY, Relaxed);
        // Pairs with the fence in `Receiver::read`: a copy that saw a later write sees this too.
        fence(SeqCst);
    }

    fn sender(&self) -> Process {
        Process {
            id: self.process.load(Relaxed),
            token_address: self.token_address.load(Relaxed),
            token: self.token.load(Relaxed),
        }
    }

    /// The addresses of what is on offer, without its first `skipped` bytes.
    fn ranges(&self, mut skipped: usize) -> impl Iterator<Item = Range<usize>> {
        let spans = self.spans.iter().take(self.span_count.load(Relaxed) as usize);
        spans.filter_map(move |Span { address, length }| {
            let [address, length] = [address, length].map(|word| word.load(Relaxed) as usize);
            let past = skipped.min(length);
            skipped -= past;
            (past < length).then(|| address.saturating_add(past)..address.saturating_add(length))
        })
    }
}

pub(super) struct Sender {
    process: u32,
    token: Box<u64>,
    /// The bytes of the offer that has no answer yet.
    offered: Option<usize>,
    refused: bool,
}

impl Sender {
    pub(super) fn new() -> Self {
        let token = Box::new(RandomState::new().hash_one(process::id()));
        Self { process: process::id(), token, offered: None, refused: false }
    }

    /// Makes this look like another process that has the same number.
    #[cfg(test)]
    pub(super) fn lose_token(&mut self) {
        *self.token = !*self.token;
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.offered.is_some()
    }

    /// Whether it is worth offering these spans of a payload.
    pub(super) fn suits(&self, spans: &[IoSlice]) -> bool {
        let spans = &spans[..spans.len().min(MAX_RANGES)];
        let bytes: usize = spans.iter().map(|span| span.len()).sum();
        !self.refused && bytes >= LEAST_BYTES.max(LEAST_SPAN * spans.len())
    }

    /// Offers as many of the spans as the slot holds. They must stay as they are until the
    /// [answer](Self::answer), or until the offer is [withdrawn](Slot::withdraw).
    pub(super) fn offer(&mut self, slot: &Slot, spans: &[IoSlice]) {
        let spans = &spans[..spans.len().min(MAX_RANGES)];
        for (entry, span) in slot.spans.iter().zip(spans) {
            entry.address.store(span.as_ptr().expose_provenance() as u64, Relaxed);
            entry.length.store(span.len() as u64, Relaxed);
        }
        slot.span_count.store(spans.len() as u64, Relaxed);
        slot.process.store(self.process.into(), Relaxed);
        slot.token_address.store((&raw const *self.token).expose_provenance() as u64, Relaxed);
        slot.token.store(*self.token, Relaxed);
        slot.state.store(OFFERED, Release);
        self.offered = Some(spans.iter().map(|span| span.len()).sum());
    }

    /// How many bytes of the offer the receiver has taken, once it has done with it.
    pub(super) fn answer(&mut self, slot: &Slot) -> Option<usize> {
        let offered = self.offered.take_if(|_| !slot.is_offered())?;
        let copied = offered.min(slot.copied.load(Relaxed) as usize);
        self.refused = copied < offered;
        Some(copied)
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    /// Bytes of the current offer.
    copied: usize,
}

impl Receiver {
    /// Copies the next bytes of the offer in `slot`, and answers it if they are the last. Returns how
    /// many, which is 0 if the offer has been withdrawn or cannot be read.
    pub(super) fn read(&mut self, slot: &Slot, buffer: &mut [u8]) -> usize {
        let left = slot.ranges(self.copied).fold(0, |sum: usize, r| sum.saturating_add(r.len()));
        let bytes = left.min(buffer.len());
        let mut room = bytes;
        let ranges = slot.ranges(self.copied).map_while(|range| {
            let length = range.len().min(room);
            room -= length;
            (length > 0).then_some(range.start..range.start + length)
        });
        let outcome = slot.sender().read(ranges, &mut buffer[..bytes]);
        fence(SeqCst);
        if !slot.is_offered() {
            return 0;
        }
        let bytes = outcome.map_or(0, |()| bytes);
        self.copied += bytes;
        if bytes == 0 || bytes == left {
            slot.copied.store(std::mem::take(&mut self.copied) as u64, Relaxed);
            slot.state.store(EMPTY, Release);
        }
        bytes
    }
}
