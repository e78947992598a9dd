use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Incoming, Stream};
use crate::{CommError, CommResult, Limits};

/// Even an empty message counts as this many bytes, so that their number is bounded too.
const LEAST_COST: usize = 64;
/// Idle streams keep their queues until there are this many streams, which saves an allocation for
/// each message.
const KEPT_STREAMS: usize = 16;

/// Pairs the messages from one sender with their receives, first in, first out, and decides which
/// unreceived ones there is room for. `A` is the transport's record of a message.
#[derive(Debug)]
pub(crate) struct Mailbox<A> {
    room: usize,
    /// Unreceived messages, by order of arrival.
    arrivals: BTreeMap<u64, Arrival<A>>,
    next: u64,
    streams: BTreeMap<Stream, Queue>,
    receives: usize,
    /// Arrivals that want to be buffered and wait for room.
    waiting: BTreeSet<u64>,
    closed: bool,
}

#[derive(Debug)]
struct Arrival<A> {
    record: A,
    cost: usize,
    admitted: bool,
}

/// The unmatched messages or the unmatched receives of one stream. At most one of the two lists
/// holds anything.
#[derive(Debug, Default)]
struct Queue {
    arrivals: VecDeque<u64>,
    receives: VecDeque<Incoming>,
}

impl Queue {
    fn is_empty(&self) -> bool {
        self.arrivals.is_empty() && self.receives.is_empty()
    }
}

impl<A> Mailbox<A> {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            room: limits.buffering,
            arrivals: BTreeMap::new(),
            next: 0,
            streams: BTreeMap::new(),
            receives: 0,
            waiting: BTreeSet::new(),
            closed: false,
        }
    }

    fn queue(&mut self, stream: Stream) -> &mut Queue {
        if self.streams.len() >= KEPT_STREAMS && !self.streams.contains_key(&stream) {
            self.streams.retain(|_, queue| !queue.is_empty());
        }
        self.streams.entry(stream).or_default()
    }

    /// The receive for a message that has just come, if it is posted.
    pub(crate) fn claim(&mut self, stream: Stream) -> Option<Incoming> {
        let receive = self.streams.get_mut(&stream)?.receives.pop_front()?;
        self.receives -= 1;
        Some(receive)
    }

    /// Keeps a message that no receive claims. `to_buffer` is its size, or `None` if it should stay
    /// with its sender until one does.
    pub(crate) fn keep(&mut self, stream: Stream, to_buffer: Option<usize>, record: A) {
        let number = self.next;
        self.next += 1;
        self.queue(stream).arrivals.push_back(number);
        self.waiting.extend(to_buffer.map(|_| number));
        let cost = to_buffer.unwrap_or(0).max(LEAST_COST);
        self.arrivals.insert(number, Arrival { record, cost, admitted: false });
    }

    /// Notes a receive, or returns it with its message if that has arrived.
    pub(crate) fn receive(&mut self, receive: Incoming) -> Option<(A, Incoming)> {
        let queue = self.queue(receive.stream());
        let Some(number) = queue.arrivals.pop_front() else {
            queue.receives.push_back(receive);
            self.receives += 1;
            return None;
        };
        self.waiting.remove(&number);
        let arrival = self.arrivals.remove(&number)?;
        if arrival.admitted {
            self.room += arrival.cost;
        }
        Some((arrival.record, receive))
    }

    /// The oldest message that waits to be buffered, if there is now room for it. Call it until it
    /// gives `None`, after each arrival and receive.
    pub(crate) fn admit(&mut self) -> Option<&mut A> {
        let arrival = self.arrivals.get_mut(self.waiting.first()?)?;
        self.room = self.room.checked_sub(arrival.cost)?;
        self.waiting.pop_first();
        arrival.admitted = true;
        Some(&mut arrival.record)
    }

    pub(crate) fn is_idle(&self, stream: Stream) -> bool {
        (self.receives == 0 && self.arrivals.is_empty())
            || self.streams.get(&stream).is_none_or(Queue::is_empty)
    }

    pub(crate) fn has_receives(&self) -> bool {
        self.receives > 0
    }

    /// Notes that nothing more will come. What has arrived can still be received.
    pub(crate) fn close(&mut self) {
        self.closed = true;
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Fails if the sender has left and a receive still waits for it.
    pub(crate) fn check(&self) -> CommResult<()> {
        if !self.closed {
            return Ok(());
        }
        let stranded = self.streams.values().find_map(|queue| queue.receives.front());
        stranded.map_or(Ok(()), |r| Err(CommError::left_before_sending(r.peer, r.rank)))
    }

    pub(crate) fn unreceived(&self) -> impl Iterator<Item = &A> {
        self.arrivals.values().map(|arrival| &arrival.record)
    }
}
