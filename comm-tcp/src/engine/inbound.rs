//! Receiving: pairs messages with receives, and asks for payloads when there is a place for them.

use std::collections::{HashMap, VecDeque};

use comm_core::{
    Cause, CommError, CommResult, Descriptor, Landing, Limits, Message,
    transport::{Incoming, Mailbox},
    wire::{Header, Kind},
};

use crate::protocol::{Control, WINDOW, window_cost};

pub(super) struct Inbound {
    /// Knows each message by its number.
    mailbox: Mailbox<u64>,
    sources: HashMap<usize, Source>,
    /// What to tell senders, on the links that their data comes by.
    pub(super) replies: Vec<(usize, Control)>,
}

#[derive(Default)]
struct Source {
    parcels: HashMap<u64, Parcel>,
    next_number: u64,
    /// Payloads that were asked for, in the order in which they will come.
    fetched: VecDeque<u64>,
    /// The message whose payload is being read.
    landing: u64,
    window_used: usize,
    /// The part of the used window that can be given back.
    credit: usize,
    closed: bool,
}

/// A message, from its header until it is delivered.
struct Parcel {
    descriptor: Descriptor,
    payload: Payload,
    receive: Option<Incoming>,
    window_cost: usize,
}

enum Payload {
    Offered,
    Coming,
    Here(Message),
}

fn broken(peer: usize, what: &str) -> CommError {
    CommError::RecvFailed { peer, source: Cause::new(what) }
}

impl Inbound {
    pub(super) fn new(rank: usize, limits: &Limits) -> Self {
        Self { mailbox: Mailbox::new(rank, limits), sources: HashMap::new(), replies: Vec::new() }
    }

    /// Takes one of the caller's receives. Its error must be recorded before anything is cleared.
    pub(super) fn receive(&mut self, receive: Incoming) -> CommResult<()> {
        let peer = receive.peer();
        let paired = self.mailbox.receive(receive);
        self.advance(peer, paired)
    }

    /// Takes a header from `peer`. If a payload follows it, returns the place for that.
    pub(super) fn header(&mut self, peer: usize, header: Header) -> CommResult<Option<Landing>> {
        let Header { kind, stream, descriptor } = header;
        let source = self.sources.entry(peer).or_default();
        if kind == Kind::Fetched {
            let asked_for =
                |n: &u64| source.parcels.get(n).is_some_and(|p| p.descriptor == descriptor);
            let number = source.fetched.pop_front().filter(asked_for);
            let number = number.ok_or_else(|| broken(peer, "it sent a payload unasked"))?;
            return self.begin_landing(peer, number);
        }

        let eager = kind == Kind::Eager;
        let window_cost = if eager { window_cost(descriptor.bytes()) } else { 0 };
        source.window_used = source.window_used.saturating_add(window_cost);
        if source.window_used > WINDOW {
            return Err(broken(peer, "it sent more than its window"));
        }
        let number = source.next_number;
        source.next_number += 1;
        let to_buffer = (kind != Kind::UnbufferedOffer).then(|| descriptor.bytes());
        let payload = if eager { Payload::Coming } else { Payload::Offered };
        source.parcels.insert(number, Parcel { descriptor, payload, receive: None, window_cost });

        let paired = self.mailbox.arrive(peer, stream, to_buffer, number);
        self.advance(peer, paired)?;
        if eager { self.begin_landing(peer, number) } else { Ok(None) }
    }

    /// Takes the payload that was last given a place.
    pub(super) fn payload(&mut self, peer: usize, message: Message) -> CommResult<()> {
        let source = self.sources.entry(peer).or_default();
        let number = source.landing;
        if let Some(parcel) = source.parcels.get_mut(&number) {
            parcel.payload = Payload::Here(message);
        }
        source.deliver(number)
    }

    /// Notes that nothing more will come from `peer`.
    pub(super) fn close(&mut self, peer: usize) -> CommResult<()> {
        self.mailbox.close(peer);
        self.sources.entry(peer).or_default().closed = true;
        self.advance(peer, None)
    }

    pub(super) fn clear(&mut self) {
        self.mailbox.clear();
        self.sources.clear();
        self.replies.clear();
    }

    fn begin_landing(&mut self, peer: usize, number: u64) -> CommResult<Option<Landing>> {
        let source = self.sources.entry(peer).or_default();
        source.landing = number;
        let parcel = source.parcels.get_mut(&number);
        let parcel = parcel.ok_or_else(|| broken(peer, "it sent a payload twice"))?;
        match parcel.receive.as_mut().and_then(Incoming::take_landing) {
            Some(landing) => Ok(Some(landing)),
            None => Landing::allocate(parcel.descriptor.clone())
                .map(Some)
                .map_err(|error| CommError::RecvFailed { peer, source: Cause::new(error) }),
        }
    }

    fn advance(&mut self, peer: usize, paired: Option<(u64, Incoming)>) -> CommResult<()> {
        let source = self.sources.entry(peer).or_default();
        let mut reply = |control| self.replies.push((peer, control));
        if let Some((number, receive)) = paired
            && let Some(parcel) = source.parcels.get_mut(&number)
        {
            parcel.receive.insert(receive).check(&parcel.descriptor)?;
            source.make_room(number, &mut reply);
            source.deliver(number)?;
        }
        while let Some(&mut number) = self.mailbox.admit(peer) {
            source.make_room(number, &mut reply);
        }
        if source.closed && source.parcels.values().any(|parcel| parcel.receive.is_some()) {
            let detail = "left before its send was complete".into();
            return Err(CommError::Disconnected { peer, detail });
        }
        self.mailbox.stranded(peer).map_or(Ok(()), Err)
    }
}

impl Source {
    /// Acts on there being a place for the message: a receive, or room in the buffer.
    fn make_room(&mut self, number: u64, reply: &mut impl FnMut(Control)) {
        let Some(parcel) = self.parcels.get_mut(&number) else { return };
        if matches!(parcel.payload, Payload::Offered) {
            parcel.payload = Payload::Coming;
            self.fetched.push_back(number);
            reply(Control::Fetch(number));
        }
        self.credit += std::mem::take(&mut parcel.window_cost);
        if self.credit >= WINDOW / 4 {
            self.window_used -= self.credit;
            reply(Control::Credit(std::mem::take(&mut self.credit)));
        }
    }

    /// Completes the receive, if both it and the payload are here.
    fn deliver(&mut self, number: u64) -> CommResult<()> {
        let whole = |p: &Parcel| p.receive.is_some() && matches!(p.payload, Payload::Here(_));
        if self.parcels.get(&number).is_some_and(whole)
            && let Some(Parcel { payload: Payload::Here(message), receive: Some(receive), .. }) =
                self.parcels.remove(&number)
        {
            return receive.deliver(message);
        }
        Ok(())
    }
}
