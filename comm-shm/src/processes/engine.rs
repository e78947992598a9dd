//! A rank's links to the others on its host.

use std::{sync::Arc, time::Duration};

use comm_core::{
    Cause, CommError, Group,
    transport::{Engine, Inbox, Transfer},
    wire::{Fault, Session},
};

use super::{
    link::{Link, Reading},
    queue::Bell,
    segment::Segment,
};

/// How often an idle rank asks the side channel whether the job has failed.
const TICK: Duration = Duration::from_millis(50);

pub(super) struct Links {
    side: Group,
    segment: Arc<Segment>,
    /// The number in the job of each rank on this host, in rising order. An index into this list is
    /// a local rank, and `own` is that of this rank.
    ranks: Vec<usize>,
    own: usize,
    links: Vec<Option<Box<Link>>>,
    /// The local ranks of the peers whose links have unfinished transfers.
    busy: Vec<usize>,
    /// For messages to this rank itself.
    inbox: Inbox,
    failed: bool,
    left: bool,
}

impl Links {
    pub(super) fn new(side: Group, segment: Arc<Segment>, ranks: Vec<usize>, own: usize) -> Self {
        let (links, inbox) =
            (ranks.iter().map(|_| None).collect(), Inbox::new(ranks[own], side.limits()));
        Self {
            side,
            segment,
            ranks,
            own,
            links,
            busy: Vec::new(),
            inbox,
            failed: false,
            left: false,
        }
    }

    pub(super) fn leave(&mut self) {
        self.left = true;
        // After a failure, the peers must wait for its explanation rather than blame this rank.
        if self.side.check().is_ok() {
            self.segment.leave(self.own);
            (0..self.ranks.len()).for_each(|local_rank| self.segment.bell(local_rank).ring());
        }
    }

    /// Works on the link to `peer`, unless that is this rank itself.
    pub(super) fn with_peer<T>(
        &mut self,
        peer: usize,
        work: impl FnOnce(&mut Link) -> Result<T, Fault>,
    ) -> Option<T> {
        let local_rank =
            self.ranks.binary_search(&peer).ok().filter(|&local_rank| local_rank != self.own)?;
        self.with_link(local_rank, work)
    }

    /// Works on the link to `local_rank`, which is made on first use. Gives `None` if the job has
    /// failed.
    fn with_link<T>(
        &mut self,
        local_rank: usize,
        work: impl FnOnce(&mut Link) -> Result<T, Fault>,
    ) -> Option<T> {
        if self.failed {
            return None;
        }
        let peer = self.ranks[local_rank];
        let link = self.links[local_rank].get_or_insert_with(|| {
            let mut session = Session::default();
            session.open(self.ranks[self.own], peer, self.side.limits());
            Box::new(Link::new(self.segment.clone(), self.own, local_rank, session))
        });
        let outcome = work(link);
        match (link.session.is_waiting(), self.busy.iter().position(|&busy| busy == local_rank)) {
            (true, None) => self.busy.push(local_rank),
            (false, Some(index)) => drop(self.busy.swap_remove(index)),
            _ => {}
        }
        let error = match outcome {
            Ok(outcome) => return Some(outcome),
            Err(Fault::Job(error)) => error,
            Err(Fault::Io(error)) => CommError::SendFailed { peer, source: Cause::new(error) },
            Err(Fault::Protocol(text)) => CommError::RecvFailed { peer, source: Cause::new(text) },
        };
        self.fail(error);
        None
    }
}

impl Engine for Links {
    fn post(&mut self, batch: Vec<Transfer>) {
        for transfer in batch {
            let peer = transfer.peer();
            if peer != self.ranks[self.own] {
                self.with_peer(peer, |link| link.post(transfer));
            } else if !self.failed {
                self.inbox.post(peer, transfer).unwrap_or_else(|error| self.fail(error));
            }
        }
    }

    fn is_waiting(&self) -> bool {
        !self.busy.is_empty()
    }

    fn advance(&mut self) -> bool {
        // This goes backwards, because a link that has finished is replaced in the list by the last
        // one.
        (0..self.busy.len()).rev().fold(false, |moved, index| {
            let Some(&local_rank) = self.busy.get(index) else { return moved };
            self.with_link(local_rank, |link| link.serve(Reading::Needed)) == Some(true) || moved
        })
    }

    fn turn(&mut self) -> Option<Duration> {
        if self.left {
            return None;
        }
        self.side.check().unwrap_or_else(|error| self.fail(error));
        let mut moved = false;
        for local_rank in 0..self.ranks.len() {
            if self.links[local_rank].is_some()
                || self.segment.queue(local_rank, self.own).is_some()
            {
                moved |= Some(true)
                    == self.with_link(local_rank, |link| {
                        link.notice_departure()?;
                        link.serve(Reading::All)
                    });
            }
        }
        Some(if moved { Duration::ZERO } else { TICK })
    }

    fn fail(&mut self, error: CommError) {
        self.side.fail(error);
        self.failed = true;
        self.links.fill_with(|| None);
        self.busy.clear();
        self.inbox.clear();
    }
}
