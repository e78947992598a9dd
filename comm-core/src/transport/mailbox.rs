use std::collections::{BTreeSet, HashMap, VecDeque};

use super::{Incoming, Stream};
use crate::{CommError, Limits};

/// Even an empty message counts as this many bytes, so that their number is bounded too.
const LEAST_COST: usize = 64;

/// Pairs the messages that reach one rank with its receives, first in, first out, and decides
/// which unreceived ones there is room for. `A` is the backend's record of a message.
#[derive(Debug)]
pub struct Mailbox<A> {
    rank: usize,
    buffering: usize,
    senders: HashMap<usize, Sender<A>>,
}

#[derive(Debug)]
struct Sender<A> {
    /// Unreceived messages, by order of arrival.
    arrivals: HashMap<u64, Arrival<A>>,
    next: u64,
    streams: HashMap<Stream, Queue>,
    /// Arrivals that want to be buffered and wait for room.
    waiting: BTreeSet<u64>,
    buffered: usize,
    left: bool,
}

#[derive(Debug)]
struct Arrival<A> {
    record: A,
    cost: usize,
    admitted: bool,
}

/// At most one of the two holds anything, unless the sender has left.
#[derive(Debug, Default)]
struct Queue {
    arrivals: VecDeque<u64>,
    receives: VecDeque<Incoming>,
}

impl<A> Mailbox<A> {
    /// An empty mailbox for `rank`.
    pub fn new(rank: usize, limits: &Limits) -> Self {
        Self { rank, buffering: limits.buffering, senders: HashMap::new() }
    }

    fn sender(&mut self, peer: usize) -> &mut Sender<A> {
        self.senders.entry(peer).or_insert_with(|| Sender {
            arrivals: HashMap::new(),
            next: 0,
            streams: HashMap::new(),
            waiting: BTreeSet::new(),
            buffered: 0,
            left: false,
        })
    }

    /// Notes a message from `peer`, or returns it with its receive if that is posted. `to_buffer`
    /// is its size, or `None` if it should stay with its sender until then.
    pub fn arrive(
        &mut self,
        peer: usize,
        stream: Stream,
        to_buffer: Option<usize>,
        record: A,
    ) -> Option<(A, Incoming)> {
        let sender = self.sender(peer);
        let queue = sender.streams.entry(stream).or_default();
        if let Some(receive) = queue.receives.pop_front() {
            return Some((record, receive));
        }
        let number = sender.next;
        sender.next += 1;
        queue.arrivals.push_back(number);
        sender.waiting.extend(to_buffer.map(|_| number));
        let cost = to_buffer.unwrap_or(0).max(LEAST_COST);
        sender.arrivals.insert(number, Arrival { record, cost, admitted: false });
        None
    }

    /// Notes a receive, or returns it with its message if that has arrived.
    pub fn receive(&mut self, receive: Incoming) -> Option<(A, Incoming)> {
        let sender = self.sender(receive.peer());
        let queue = sender.streams.entry(receive.stream()).or_default();
        let Some(number) = queue.arrivals.pop_front() else {
            queue.receives.push_back(receive);
            return None;
        };
        sender.waiting.remove(&number);
        let arrival = sender.arrivals.remove(&number)?;
        if arrival.admitted {
            sender.buffered -= arrival.cost;
        }
        Some((arrival.record, receive))
    }

    /// The oldest message from `peer` that waits to be buffered, if there is now room for it. Call
    /// it until it gives `None`, after each arrival and receive.
    pub fn admit(&mut self, peer: usize) -> Option<&mut A> {
        let limit = self.buffering;
        let sender = self.sender(peer);
        let arrival = sender.arrivals.get_mut(sender.waiting.first()?)?;
        sender.buffered = sender.buffered.checked_add(arrival.cost).filter(|&sum| sum <= limit)?;
        sender.waiting.pop_first();
        arrival.admitted = true;
        Some(&mut arrival.record)
    }

    /// Notes that nothing more will come from `peer`. What has arrived can still be received.
    pub fn close(&mut self, peer: usize) {
        self.sender(peer).left = true;
    }

    /// The error to fail with, if `peer` has left and a receive still waits for it.
    pub fn stranded(&self, peer: usize) -> Option<CommError> {
        let sender = self.senders.get(&peer).filter(|sender| sender.left)?;
        sender.streams.values().any(|queue| !queue.receives.is_empty()).then(|| {
            let detail = format!("left while rank {} waited for a message from it", self.rank);
            CommError::Disconnected { peer, detail }
        })
    }

    /// The unreceived messages, with their senders.
    pub fn unreceived(&self) -> impl Iterator<Item = (usize, &A)> {
        (self.senders.iter())
            .flat_map(|(&peer, sender)| sender.arrivals.values().map(move |a| (peer, &a.record)))
    }

    /// Drops every message and receive.
    pub fn clear(&mut self) {
        self.senders.clear();
    }
}
