//! Sending to one peer.
//!
//! A small message goes at once, while the window lasts. Any other is offered, and its payload
//! follows when the receiver asks. So the receiver can always read on, and a message that it has no
//! room for holds up no other.

use std::collections::HashMap;

use comm_core::{
    transport::Outgoing,
    wire::{Header, Kind},
};

use crate::{
    link::{Fault, Link},
    protocol::{EAGER, WINDOW, window_cost},
};

#[derive(Default)]
pub(super) struct Outbound {
    /// Sends that wait for the link to open.
    pub(super) backlog: Vec<Outgoing>,
    offered: HashMap<u64, Outgoing>,
    next_number: u64,
    window_used: usize,
}

fn header(kind: Kind, send: &Outgoing) -> Header {
    Header { kind, stream: send.stream, descriptor: send.message.descriptor().clone() }
}

impl Outbound {
    /// Puts the backlog on an open link.
    pub(super) fn announce(&mut self, link: &mut Link) {
        for send in self.backlog.drain(..) {
            let bytes = send.message.descriptor().bytes();
            if bytes <= EAGER && self.window_used + window_cost(bytes) <= WINDOW {
                self.window_used += window_cost(bytes);
                link.queue(&header(Kind::Eager, &send), Some((send.message, send.done)));
            } else {
                let kind = if send.buffered { Kind::Offer } else { Kind::UnbufferedOffer };
                link.queue(&header(kind, &send), None);
                self.offered.insert(self.next_number, send);
            }
            self.next_number += 1;
        }
    }

    pub(super) fn fetch(&mut self, number: u64, link: &mut Link) -> Result<(), Fault> {
        let send = self.offered.remove(&number).ok_or_else(|| Fault::unexpected("a fetch"))?;
        link.queue(&header(Kind::Fetched, &send), Some((send.message, send.done)));
        Ok(())
    }

    pub(super) fn credit(&mut self, bytes: usize) {
        self.window_used = self.window_used.saturating_sub(bytes);
    }

    pub(super) fn holds_a_send(&self) -> bool {
        !self.backlog.is_empty() || !self.offered.is_empty()
    }
}
