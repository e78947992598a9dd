//! Receiving: pairs messages with receives, and asks for payloads when there is a place for them.

use std::{
    collections::{BTreeMap, VecDeque},
    io::Read,
};

use Destination::{Buffer, Receive};

use super::{
    Fault, WINDOW,
    reader::{Filling, Reader},
    window_cost,
    writer::Writer,
};
use crate::{
    Cause, CommError, CommResult, Descriptor, Landing, Limits, Message,
    transfer::{Incoming, Mailbox, Stream},
    wire::{Header, Kind},
};

pub(super) struct Inbound {
    rank: usize,
    peer: usize,
    limit: u64,
    /// Knows each unreceived message by its number.
    mailbox: Mailbox<u64>,
    unreceived: BTreeMap<u64, Unreceived>,
    next_number: u64,
    /// The eager payload that is being read.
    eager: Option<InFlight>,
    /// Payloads that were asked for, in the order in which they come.
    fetched: VecDeque<InFlight>,
    window_used: usize,
    /// The part of the used window that can be given back.
    credit: usize,
}

/// A message that came before its receive.
struct Unreceived {
    descriptor: Descriptor,
    payload: Payload,
    window_cost: usize,
}

enum Payload {
    Offered,
    /// The payload is being read into a buffer. This holds its receive, if that has been posted
    /// meanwhile.
    InFlight(Option<Incoming>),
    Buffered(Message),
}

/// A payload on its way.
struct InFlight {
    filling: Filling,
    destination: Destination,
}

enum Destination {
    Receive(Incoming),
    /// The buffer of the unreceived message with this number.
    Buffer(u64),
}

impl Inbound {
    pub(super) fn new(rank: usize, peer: usize, limits: &Limits) -> Self {
        Self {
            rank,
            peer,
            limit: limits.message,
            mailbox: Mailbox::new(limits),
            unreceived: BTreeMap::new(),
            next_number: 0,
            eager: None,
            fetched: VecDeque::new(),
            window_used: 0,
            credit: 0,
        }
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.mailbox.has_receives() || self.eager.is_some() || !self.fetched.is_empty()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.mailbox.is_closed()
    }

    /// Whether the next message to come on `stream` would be for the next receive to be posted.
    pub(super) fn is_idle(&self, stream: Stream) -> bool {
        self.mailbox.is_idle(stream) && !self.is_closed()
    }

    /// Counts an eager message that went straight to its receiver.
    pub(super) fn count_taken(&mut self, bytes: usize, writer: &mut Writer) {
        self.next_number += 1;
        self.window_used += window_cost(bytes);
        self.return_credit(window_cost(bytes), writer);
    }

    /// Takes one of the caller's receives.
    pub(super) fn receive(&mut self, receive: Incoming, writer: &mut Writer) -> CommResult<()> {
        let Some((number, receive)) = self.mailbox.receive(receive) else {
            return self.mailbox.check();
        };
        let Some(mut early) = self.unreceived.remove(&number) else { return Ok(()) };
        let receive = receive.checked(&early.descriptor)?;
        self.return_credit(std::mem::take(&mut early.window_cost), writer);
        match early.payload {
            Payload::Buffered(message) => receive.deliver(message)?,
            _ if self.is_closed() => return Err(receive.fail(self.cut_short())),
            Payload::Offered => self.fetch(number, early.descriptor, Receive(receive), writer)?,
            Payload::InFlight(_) => {
                early.payload = Payload::InFlight(Some(receive));
                self.unreceived.insert(number, early);
            }
        }
        self.admit(writer)
    }

    /// Takes the header of a message.
    pub(super) fn arrive(&mut self, header: Header, writer: &mut Writer) -> Result<(), Fault> {
        let is_eager = header.kind == Kind::Eager;
        let window_cost = if is_eager { window_cost(header.descriptor.bytes()) } else { 0 };
        self.window_used = self.window_used.saturating_add(window_cost);
        if self.window_used > WINDOW {
            return Err(Fault::unexpected("more than its window"));
        }
        self.place(header, window_cost, writer).map_err(Fault::Job)
    }

    fn place(&mut self, header: Header, window_cost: usize, writer: &mut Writer) -> CommResult<()> {
        let Header { kind, stream, descriptor } = header;
        let number = self.next_number;
        self.next_number += 1;
        if let Some(receive) = self.mailbox.claim(stream) {
            let receive = receive.checked(&descriptor)?;
            if kind != Kind::Eager {
                return self.fetch(number, descriptor, Receive(receive), writer);
            }
            self.return_credit(window_cost, writer);
            self.eager = Some(self.expect(descriptor, Receive(receive))?);
            return Ok(());
        }
        let mut payload = Payload::Offered;
        if kind == Kind::Eager {
            self.eager = Some(self.expect(descriptor.clone(), Buffer(number))?);
            payload = Payload::InFlight(None);
        }
        let to_buffer = (kind != Kind::UnbufferedOffer).then(|| descriptor.bytes());
        self.mailbox.keep(stream, to_buffer, number);
        self.unreceived.insert(number, Unreceived { descriptor, payload, window_cost });
        self.admit(writer)
    }

    /// Buffers the unreceived messages that there is room for.
    fn admit(&mut self, writer: &mut Writer) -> CommResult<()> {
        while !self.is_closed()
            && let Some(&mut number) = self.mailbox.admit()
            && let Some(early) = self.unreceived.get_mut(&number)
        {
            let window_cost = std::mem::take(&mut early.window_cost);
            if matches!(early.payload, Payload::Offered) {
                early.payload = Payload::InFlight(None);
                let descriptor = early.descriptor.clone();
                self.fetch(number, descriptor, Buffer(number), writer)?;
            }
            self.return_credit(window_cost, writer);
        }
        Ok(())
    }

    fn fetch(
        &mut self,
        number: u64,
        descriptor: Descriptor,
        destination: Destination,
        writer: &mut Writer,
    ) -> CommResult<()> {
        self.fetched.push_back(self.expect(descriptor, destination)?);
        writer.signal(Kind::Fetch, number);
        Ok(())
    }

    fn expect(&self, descriptor: Descriptor, mut destination: Destination) -> CommResult<InFlight> {
        let given = match &mut destination {
            Receive(receive) => receive.take_landing(),
            Buffer(_) => None,
        };
        match given.map_or_else(|| Landing::allocate(descriptor), Ok) {
            Ok(landing) => Ok(InFlight { filling: Filling::new(landing), destination }),
            Err(error) => {
                let error = CommError::RecvFailed { peer: self.peer, source: Cause::new(error) };
                Err(if let Receive(receive) = destination { receive.fail(error) } else { error })
            }
        }
    }

    fn return_credit(&mut self, window_cost: usize, writer: &mut Writer) {
        self.credit += window_cost;
        if self.credit >= WINDOW / 4 && !self.is_closed() {
            self.window_used -= self.credit;
            writer.signal(Kind::Credit, std::mem::take(&mut self.credit) as u64);
        }
    }

    /// Reads the payload of an eager message. Returns false if the stream would block first.
    pub(super) fn eager(
        &mut self,
        reader: &mut Reader,
        stream: &mut impl Read,
    ) -> Result<bool, Fault> {
        if let Some(in_flight) = &mut self.eager
            && !reader.fill_all(stream, &mut in_flight.filling)?
        {
            return Ok(false);
        }
        self.eager.take().map_or(Ok(true), |in_flight| self.finish(in_flight))
    }

    /// Reads the `left` bytes of a chunk. Returns false if the stream would block first.
    pub(super) fn chunk(
        &mut self,
        reader: &mut Reader,
        stream: &mut impl Read,
        left: &mut usize,
    ) -> Result<bool, Fault> {
        let in_flight =
            self.fetched.front_mut().filter(|in_flight| in_flight.filling.left >= *left);
        let in_flight = in_flight.ok_or_else(|| Fault::unexpected("a payload"))?;
        if !reader.fill(stream, left, &mut in_flight.filling)? {
            return Ok(false);
        }
        let whole = self.fetched.pop_front_if(|in_flight| in_flight.filling.left == 0);
        whole.map_or(Ok(true), |in_flight| self.finish(in_flight))
    }

    fn finish(&mut self, InFlight { filling, destination }: InFlight) -> Result<bool, Fault> {
        match destination {
            Receive(receive) => receive.landed(filling.landing),
            Buffer(number) => match self.unreceived.remove(&number) {
                Some(Unreceived { payload: Payload::InFlight(Some(receive)), .. }) => {
                    receive.deliver(filling.landing.filled()).map_err(Fault::Job)?;
                }
                Some(early) => {
                    let payload = Payload::Buffered(filling.landing.filled());
                    self.unreceived.insert(number, Unreceived { payload, ..early });
                }
                None => {}
            },
        }
        Ok(true)
    }

    /// Notes that nothing more will come.
    pub(super) fn close(&mut self) -> CommResult<()> {
        self.mailbox.close();
        let awaited = |early: &Unreceived| matches!(early.payload, Payload::InFlight(Some(_)));
        let mut in_flight = self.eager.iter().chain(&self.fetched);
        if in_flight.any(|in_flight| matches!(in_flight.destination, Receive(_)))
            || self.unreceived.values().any(awaited)
        {
            return Err(self.cut_short());
        }
        (self.eager, self.fetched) = (None, VecDeque::new());
        self.mailbox.check()
    }

    fn cut_short(&self) -> CommError {
        let detail = format!("left before its send to rank {} was complete", self.rank);
        CommError::Disconnected { peer: self.peer, detail }
    }
}
