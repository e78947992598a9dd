//! One round of messages outside the loop.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use comm_core::{Batch, Communicator, Descriptor, ElementType, Group};

use super::{Counters, Depot, Spares};
use crate::{Result, kernel::Storage};

/// Not that of any turn of the loop.
const TAG: u64 = 1 << 32;

/// Ranges of bytes, in rising order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spans(Vec<Range<usize>>);

impl FromIterator<Range<usize>> for Spans {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut spans: Vec<Range<usize>> = Vec::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            match spans.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => spans.push(range),
            }
        }
        Self(spans)
    }
}

impl std::ops::Deref for Spans {
    type Target = [Range<usize>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Spans {
    pub(crate) fn first(bytes: usize) -> Self {
        std::iter::once(0..bytes).collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.iter().map(Range::len).sum()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Link<'a> {
    pub(crate) group: &'a Group,
    pub(crate) counters: &'a Counters,
}

impl Link<'_> {
    /// Sends spans of `source` to some ranks while it receives so many bytes from some, all in one
    /// batch. `arrived` is then given each receive's number and its bytes. Empty messages are left out.
    pub(crate) fn swap<M: Storage>(
        &self,
        (source, element): (&Arc<M>, ElementType),
        sends: impl IntoIterator<Item = (usize, Spans)>,
        receives: impl IntoIterator<Item = (usize, usize)>,
        spares: &mut Spares<M>,
        mut arrived: impl FnMut(usize, &M, &dyn Depot<M>) -> Result<()>,
    ) -> Result<()> {
        let describe = |bytes: usize| {
            Descriptor::new(element, [bytes / element.size()]).map(|plain| plain.tagged(TAG))
        };
        let (mut batch, mut awaited) = (Batch::new().about("rows that change hands"), Vec::new());
        for (number, (peer, bytes)) in receives.into_iter().enumerate() {
            if bytes > 0 {
                batch = batch.recv_into(peer, spares.landing(describe(bytes)?)?);
                awaited.push(number);
            }
        }
        for (peer, spans) in sends.into_iter().filter(|(_, spans)| !spans.is_empty()) {
            self.counters.bytes_sent.fetch_add(spans.bytes() as u64, Relaxed);
            let (descriptor, spans) = (describe(spans.bytes())?, &mut spans.0.into_iter());
            let message = spares.depot.message(descriptor, source.clone(), spans)?;
            batch = batch.send_unbuffered(peer, message);
        }
        spares.depot.settle(self.group)?;
        let request = self.group.post(batch);
        let mut messages = self.counters.waiting(|| request.wait())?.into_iter();
        for number in awaited {
            let memory = spares.landed(&mut messages)?;
            arrived(number, &memory, &*spares.depot)?;
            spares.reclaim(memory);
        }
        Ok(())
    }
}
