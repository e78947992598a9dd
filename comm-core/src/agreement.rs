//! The barrier, which also checks that all ranks mean the same call.
//!
//! Every collective starts with it. Its pattern of messages is the same whatever the call, so ranks
//! in different calls meet here, where ranks in different algorithms could wait for ever.

use std::{fmt::Display, iter};

use crate::{Batch, Call, CommError, CommResult, Communicator, Group, Message, slices::only};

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
    /// one could not, all get an [`InvalidConfig`](CommError::InvalidConfig) with its reason, and the
    /// job goes on.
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

    /// Runs `work` on the stream for collectives, and records it with the algorithm that it names.
    pub(crate) fn call<T>(
        &self,
        operation: &'static str,
        work: impl FnOnce(&Self) -> CommResult<(T, &'static str)>,
    ) -> CommResult<T> {
        let _guard = self.transport().enter();
        let group = self.for_collectives();
        let before = group.meter().read();
        let (outcome, algorithm) = work(&group)?;
        let traffic = group.meter().read().zip(before, u64::wrapping_sub);
        self.log().record(Call { operation, algorithm, transport: self.backend(), traffic });
        Ok(outcome)
    }

    /// After the round at distance d a rank has heard, at first or second hand, from the 2d ranks
    /// that end with itself. So nobody finishes unless all agree.
    pub(crate) fn disseminate(&self, intent: &str, note: &[u8]) -> CommResult<Vec<u8>> {
        self.check()?;
        let longest = intent.len().max(note.len());
        if longest > LIMIT {
            let text = format!("an intent or a note has {longest} bytes; the limit is {LIMIT}");
            return Err(self.fail(CommError::InvalidConfig(text)));
        }
        let (rank, ranks, size) = (self.rank(), self.world_size(), note.len());
        // The intent, a byte that no text holds, and the notes of this rank and those before it.
        let mut known = [intent.as_bytes(), &[u8::MAX], note].concat();
        let preface = intent.len() + 1;
        for distance in distances(ranks) {
            let (to, from) = self.ring(distance);
            let told = &known[..preface + size * distance.min(ranks - distance)];
            let batch = Batch::new().send(to, Message::from_vec(told.to_vec()).tagged(TAG));
            let heard = self.run(batch.recv(from, TAG).about(format!("its part of {intent}")));
            let heard = heard.and_then(only).and_then(Message::into_vec::<u8>);
            let heard = heard.map_err(|error| self.fail(error))?;
            if heard.len() != told.len() || heard[..preface] != told[..preface] {
                return Err(self.fail(self.disagreement(told, from, &heard)));
            }
            known.extend(&heard[preface..]);
        }
        let of = |peer| &known[preface + size * ((rank + ranks - peer) % ranks)..][..size];
        Ok((0..ranks).flat_map(of).copied().collect())
    }

    fn disagreement(&self, told: &[u8], from: usize, heard: &[u8]) -> CommError {
        let intent = |bytes: &[u8]| {
            let text = bytes.split(|&byte| byte == u8::MAX).next().unwrap_or_default();
            String::from_utf8_lossy(&text[..text.len().min(LIMIT)]).into_owned()
        };
        let (expected, mut found) = (intent(told), intent(heard));
        if expected == found {
            found += " with a note of another length";
        }
        let [rank, peer] = [self.rank(), from].map(|rank| self.members()[rank]);
        CommError::Mismatch { rank, expected, peer, found }
    }
}
