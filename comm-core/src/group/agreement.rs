//! The barrier, which also checks that all ranks mean the same call.
//!
//! Every collective starts with it. Each rank sends its intent, which is the signature of its call
//! as text, and may add a note of bytes that all ranks then get. The pattern of messages is the
//! same whatever the call. So ranks that are in different calls get an error here, whereas in two
//! different algorithms they could wait for ever.

use std::{fmt::Display, iter};

use crate::{
    Batch, Call, CommError, CommResult, Communicator, Group, Message, group::Neighbours,
    message::only,
};

const TAG: u64 = u64::MAX;
/// Bytes in the longest intent, and in the longest note.
const LIMIT: usize = 64 << 10;

pub(crate) const DISSEMINATION: &str = "dissemination";

/// 1, 2, 4, ... below `ranks`.
pub(crate) fn distances(ranks: usize) -> impl Iterator<Item = usize> {
    iter::successors(Some(1), |distance| Some(distance * 2)).take_while(move |&d| d < ranks)
}

impl Group {
    /// An [`agree`](Communicator::agree) that also gives every rank the `note` of every rank, one
    /// after another in rank order. All notes have the same length, of at most 64 KiB.
    pub fn agree_and_share(&self, intent: &str, note: &[u8]) -> CommResult<Vec<u8>> {
        self.call("barrier", |group| Ok((group.disseminate(intent, note)?, DISSEMINATION)))
    }

    /// For a backend that starts over this group: waits until all ranks have tried to do `what`. If
    /// one could not, all get an [`InvalidConfig`](CommError::InvalidConfig) with its reason, and
    /// the job goes on.
    pub fn attempt_together<T>(
        &self,
        what: &str,
        outcome: Result<T, impl Display>,
    ) -> CommResult<T> {
        const REPORT: usize = 512;
        let intent = format!("the call to {what}");
        let failed = self.agree_and_share(&intent, &[outcome.is_err().into()])?;
        let Some(first) = failed.iter().position(|&failed| failed != 0) else {
            return outcome.map_err(|error| CommError::InvalidConfig(error.to_string()));
        };
        let mut report =
            outcome.err().map(|error| error.to_string()).unwrap_or_default().into_bytes();
        report.resize(REPORT, 0);
        let reports = self.agree_and_share(&intent, &report)?;
        let reason =
            String::from_utf8_lossy(&reports[first * REPORT..][..REPORT]).replace('\0', "");
        Err(CommError::InvalidConfig(format!(
            "rank {} cannot {what}: {reason}",
            self.members()[first]
        )))
    }

    /// Runs `work` on the stream for collectives, and records the call in the statistics. `work`
    /// returns its result and the name of the algorithm that it ran.
    pub(crate) fn call<T>(
        &self,
        operation: &'static str,
        work: impl FnOnce(&Self) -> CommResult<(T, &'static str)>,
    ) -> CommResult<T> {
        let _guard = self.transport().enter();
        let group = self.for_collectives();
        let before = group.counters().read();
        let (outcome, algorithm) = work(&group)?;
        let traffic = group.counters().read().zip(before, u64::wrapping_sub);
        self.log().record(Call { operation, algorithm, transport: self.backend(), traffic });
        Ok(outcome)
    }

    /// The dissemination barrier. After the round at distance d, a rank has heard, directly or
    /// through others, from itself and the 2d - 1 ranks before it. So no rank finishes unless all
    /// agree.
    pub(crate) fn disseminate(&self, intent: &str, note: &[u8]) -> CommResult<Vec<u8>> {
        self.check()?;
        let longest = intent.len().max(note.len());
        if longest > LIMIT {
            let text = format!("an intent or a note has {longest} bytes; the limit is {LIMIT}");
            return Err(self.fail(CommError::InvalidConfig(text)));
        }
        let (rank, ranks, size) = (self.rank(), self.world_size(), note.len());
        // A message is the intent, then a byte that UTF-8 never holds, and then the notes of this
        // rank and of those before it.
        let mut known = [intent.as_bytes(), &[u8::MAX], note].concat();
        let preface = intent.len() + 1;
        for distance in distances(ranks) {
            let Neighbours { next: to, previous: from } = self.neighbours(distance);
            let sent = &known[..preface + size * distance.min(ranks - distance)];
            let batch = Batch::new().send(to, Message::from_vec(sent.to_vec()).tagged(TAG));
            let received = self.run(batch.recv(from, TAG).about(format!("its part of {intent}")));
            let received = received.and_then(only).and_then(Message::into_vec::<u8>);
            let received = received.map_err(|error| self.fail(error))?;
            if received.len() != sent.len() || received[..preface] != sent[..preface] {
                return Err(self.fail(self.disagreement(sent, from, &received)));
            }
            known.extend(&received[preface..]);
        }
        let of = |peer| &known[preface + size * ((rank + ranks - peer) % ranks)..][..size];
        Ok((0..ranks).flat_map(of).copied().collect())
    }

    fn disagreement(&self, sent: &[u8], from: usize, received: &[u8]) -> CommError {
        let intent = |bytes: &[u8]| {
            let text = bytes.split(|&byte| byte == u8::MAX).next().unwrap_or_default();
            String::from_utf8_lossy(&text[..text.len().min(LIMIT)]).into_owned()
        };
        let (expected, mut found) = (intent(sent), intent(received));
        if expected == found {
            found += " with a note of another length";
        }
        let [rank, peer] = [self.rank(), from].map(|rank| self.members()[rank]);
        CommError::Mismatch { rank, expected, peer, found }
    }
}
