//! Payloads that the receiver copies straight out of the sender's memory.
//!
//! The sender offers their addresses in a slot beside the queue, and writes nothing more until the
//! receiver has answered. So the offer has its place in the stream of bytes, after all that is in
//! the queue. A receiver whose copy fails, for whatever reason, says how far it came, and from
//! there on the pair uses the queue. If the copy failed because the sender died, nothing arrives in
//! the queue, and the side channel reports the death.

use std::{
    hash::{BuildHasher, RandomState},
    io::IoSlice,
    iter,
    ops::Range,
    process,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
    time::{Duration, Instant},
};

use super::{
    presence::is_present,
    remote::{self, MAX_RANGES, Token},
};

/// Below this many bytes in all, or in a span on average, the kernel costs more than a second copy.
pub(super) const LEAST_BYTES: usize = 48 << 10;
const LEAST_SPAN: usize = 8 << 10;

/// The states of a slot, which starts as zeros.
const EMPTY: u64 = 0;
const OFFERED: u64 = 1;

/// Words for the bytes in front of a payload: enough for the header of a message of two axes.
const HEADER_WORDS: usize = 7;

/// An offer in shared memory: a few bytes of header, and then the spans. With one span, all that
/// changes from one offer to the next is in two cache lines.
#[repr(C)]
pub(super) struct Slot {
    state: AtomicU64,
    /// The answer: how many bytes the receiver has copied, and how long that took.
    copied: AtomicU64,
    nanos: AtomicU64,
    header_length: AtomicU64,
    span_count: AtomicU64,
    header: [AtomicU64; HEADER_WORDS],
    spans: [Span; MAX_RANGES],
    process: AtomicU64,
    token_address: AtomicU64,
    token: AtomicU64,
}

#[repr(C)]
struct Span {
    address: AtomicU64,
    length: AtomicU64,
}

impl Slot {
    pub(super) fn is_offered(&self) -> bool {
        // Pairs with the release in `Sender::offer`: the offer, and all before it in the queue, is
        // there.
        self.state.load(Acquire) == OFFERED
    }

    /// For a sender that is about to let go of its memory without an answer.
    pub(super) fn withdraw(&self) {
        self.state.store(EMPTY, Relaxed);
        // Pairs with the fence in `Receiver::read_payload`: a copy that saw a later write sees this
        // too.
        fence(SeqCst);
    }

    fn header_length(&self) -> usize {
        self.header_length.load(Relaxed) as usize
    }

    fn token(&self) -> Token {
        Token { address: self.token_address.load(Relaxed), value: self.token.load(Relaxed) }
    }

    /// The addresses of the payload, without its first `skipped` bytes.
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

/// Stores only a value that is new. Offers are often alike, and a line that is not written stays in
/// the receiver's cache.
fn update(word: &AtomicU64, value: u64) {
    if word.load(Relaxed) != value {
        word.store(value, Relaxed);
    }
}

/// What the receiver has taken of an offer.
pub(super) struct Answer {
    pub(super) bytes: usize,
    pub(super) time: Duration,
}

pub(super) struct Sender {
    /// Whether the slot says which process this is.
    introduced: bool,
    token: Box<u64>,
    /// The bytes of the offer that has no answer yet.
    offered: Option<usize>,
    refused: bool,
}

impl Sender {
    pub(super) fn new() -> Self {
        let token = Box::new(RandomState::new().hash_one(process::id()));
        Self { introduced: false, token, offered: None, refused: false }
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
    pub(super) fn is_worth_offering(&self, spans: &[IoSlice]) -> bool {
        let spans = &spans[..spans.len().min(MAX_RANGES)];
        let bytes: usize = spans.iter().map(|span| span.len()).sum();
        !self.refused && bytes >= LEAST_BYTES.max(LEAST_SPAN * spans.len())
    }

    /// Whether an offer has room for this header. A longer one goes through the queue.
    pub(super) fn has_room_for(header: &[u8]) -> bool {
        header.len() <= 8 * HEADER_WORDS
    }

    /// Offers the header and as many of the spans as the slot holds. They must stay as they are
    /// until the [answer](Self::answer), or until the offer is [withdrawn](Slot::withdraw).
    pub(super) fn offer(&mut self, slot: &Slot, header: &[u8], spans: &[IoSlice]) {
        if !std::mem::replace(&mut self.introduced, true) {
            slot.process.store(process::id().into(), Relaxed);
            slot.token_address.store((&raw const *self.token).expose_provenance() as u64, Relaxed);
            slot.token.store(*self.token, Relaxed);
        }
        let mut words = [[0; 8]; HEADER_WORDS];
        words.as_flattened_mut()[..header.len()].copy_from_slice(header);
        for (entry, word) in slot.header.iter().zip(words) {
            update(entry, u64::from_ne_bytes(word));
        }
        update(&slot.header_length, header.len() as u64);
        let spans = &spans[..spans.len().min(MAX_RANGES)];
        for (entry, span) in slot.spans.iter().zip(spans) {
            update(&entry.address, span.as_ptr().expose_provenance() as u64);
            update(&entry.length, span.len() as u64);
        }
        update(&slot.span_count, spans.len() as u64);
        slot.state.store(OFFERED, Release);
        self.offered = Some(spans.iter().fold(header.len(), |sum, span| sum + span.len()));
    }

    /// Gives `None` until the receiver has done with the offer.
    pub(super) fn answer(&mut self, slot: &Slot) -> Option<Answer> {
        let offered = self.offered.take_if(|_| !slot.is_offered())?;
        let copied = offered.min(slot.copied.load(Relaxed) as usize);
        self.refused = copied < offered;
        Some(Answer { bytes: copied, time: Duration::from_nanos(slot.nanos.load(Relaxed)) })
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    /// Bytes of the current offer, and the time spent on them.
    copied: usize,
    time: Duration,
    /// Whether the sender's token has been found in the process that it names.
    identified: bool,
}

impl Receiver {
    /// Copies what is left of the header of the offer in `slot`. Returns how many bytes.
    pub(super) fn read_header(&mut self, slot: &Slot, buffer: &mut [u8]) -> usize {
        let words = slot.header.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        let left = words.as_flattened().get(self.copied..slot.header_length()).unwrap_or_default();
        let bytes = left.len().min(buffer.len());
        buffer[..bytes].copy_from_slice(&left[..bytes]);
        self.copied += bytes;
        bytes
    }

    /// Copies the next bytes of its payload, and answers the offer if they are the last. Returns
    /// how many, which is 0 if the offer has been withdrawn or cannot be read. `presence` is the
    /// sender's.
    pub(super) fn read_payload(
        &mut self,
        slot: &Slot,
        presence: &AtomicU32,
        buffer: &mut [u8],
    ) -> usize {
        let skipped = self.copied.saturating_sub(slot.header_length());
        let left = slot.ranges(skipped).fold(0, |sum: usize, r| sum.saturating_add(r.len()));
        let bytes = left.min(buffer.len());
        let ranges = comm_core::segments(slot.ranges(skipped), iter::once(0..bytes))
            .map(|run| run.from..run.from + run.len);
        // Reading the token costs as much as reading another page. It is not needed again while the
        // sender is present, since during that time no other process can have its id.
        let token = (!(self.identified && is_present(presence))).then(|| slot.token());
        let start = Instant::now();
        let is_read = remote::read(slot.process.load(Relaxed), token, ranges, &mut buffer[..bytes]);
        self.time += start.elapsed();
        fence(SeqCst);
        if !slot.is_offered() {
            return 0;
        }
        self.identified = is_read && (token.is_some() || is_present(presence));
        let bytes = if self.identified { bytes } else { 0 };
        self.copied += bytes;
        if bytes == 0 || bytes == left {
            slot.copied.store(std::mem::take(&mut self.copied) as u64, Relaxed);
            slot.nanos.store(std::mem::take(&mut self.time).as_nanos() as u64, Relaxed);
            slot.state.store(EMPTY, Release);
        }
        bytes
    }
}
