//! Sending: chooses between sending a payload at once and offering it.

use std::collections::BTreeMap;

use super::{EAGER, Fault, WINDOW, window_cost, writer::Writer};
use crate::{CommError, CommResult, transfer::Outgoing, wire::Kind};

pub(super) struct Outbound {
    rank: usize,
    peer: usize,
    offered: BTreeMap<u64, Outgoing>,
    next_number: u64,
    window_used: usize,
}

impl Outbound {
    pub(super) fn new(rank: usize, peer: usize) -> Self {
        Self { rank, peer, offered: BTreeMap::new(), next_number: 0, window_used: 0 }
    }

    /// If a message of this size may be sent eagerly, takes its share of the window and returns
    /// true.
    #[inline]
    pub(super) fn takes_eager(&mut self, bytes: usize) -> bool {
        let fits = bytes <= EAGER && self.window_used + window_cost(bytes) <= WINDOW;
        if fits {
            self.window_used += window_cost(bytes);
            self.next_number += 1;
        }
        fits
    }

    pub(super) fn send(&mut self, send: Outgoing, writer: &mut Writer) -> CommResult<()> {
        if self.takes_eager(send.message.descriptor().bytes()) {
            return writer.eager(send);
        }
        let kind = if send.buffered { Kind::Offer } else { Kind::UnbufferedOffer };
        writer.header(kind, send.stream, send.message.descriptor());
        self.offered.insert(self.next_number, send);
        self.next_number += 1;
        Ok(())
    }

    pub(super) fn fetch(&mut self, number: u64, writer: &mut Writer) -> Result<(), Fault> {
        writer.fetched(self.offered.remove(&number).ok_or_else(|| Fault::unexpected("a fetch"))?);
        Ok(())
    }

    pub(super) fn credit(&mut self, bytes: u64) {
        self.window_used = (self.window_used as u64).saturating_sub(bytes) as usize;
    }

    pub(super) fn has_offers(&self) -> bool {
        !self.offered.is_empty()
    }

    /// The error for a send to a peer that has left.
    pub(super) fn stranded(&self) -> CommError {
        CommError::left_before_receiving(self.peer, self.rank)
    }
}
