//! Blocking transfers of the caller's own slices.

use std::{hint, task::Poll};

use crate::{
    Batch, CommResult, Communicator, Descriptor, Element, Group, Landing, Message,
    group::Transport,
    loan::lend,
    wire::{Header, Kind},
};

/// Messages up to this size may take the transport's shortcuts, `send_now` and `recv_now`.
const SMALL: usize = 1 << 10;
/// How often a receive tries its shortcut before it is posted.
const TRIES: u32 = 100;

impl Group {
    /// A send, a receive or both, by the transport's shortcuts if it takes them.
    pub(crate) fn transfer_slices<T: Element>(
        &self,
        send: impl Fn(Batch, usize, Message) -> Batch,
        mut to: Option<(usize, &[T])>,
        mut from: Option<(usize, &mut [T])>,
    ) -> CommResult<()> {
        let plain = |peer: usize, values: &[T]| {
            peer < self.world_size()
                && size_of_val(values) as u64 <= self.limits().message.min(SMALL as u64)
        };
        if to.is_none_or(|(peer, values)| plain(peer, values))
            && from.as_ref().is_none_or(|(peer, buffer)| plain(*peer, buffer))
        {
            let _guard = self.transport().enter();
            self.check()?;
            let sent = to.take_if(|(peer, values)| self.send_now(*peer, values));
            // If the send was declined, the receive must not spin here, since the peer may be
            // waiting for that send before it sends anything itself.
            let received =
                from.take_if(|(peer, buffer)| to.is_none() && self.recv_now(*peer, buffer));
            let done = to.is_none() && from.is_none();
            self.counters().sent(done.into(), sent.map_or(0, |(_, values)| size_of_val(values)));
            self.counters().received(received.map_or(0, |(_, buffer)| size_of_val(buffer)));
            if done {
                return Ok(());
            }
        }
        self.exchange(Batch::new(), send, to, from)
    }

    fn header<T: Element>(&self, values: &[T]) -> Header {
        Header {
            kind: Kind::Eager,
            stream: self.counted_stream().stream,
            descriptor: Descriptor::of(values),
        }
    }

    fn send_now<T: Element>(&self, peer: usize, values: &[T]) -> bool {
        self.transport().send_now(
            self.members()[peer],
            &self.header(values),
            bytemuck::cast_slice(values),
        )
    }

    fn recv_now<T: Element>(&self, peer: usize, buffer: &mut [T]) -> bool {
        let (peer, header) = (self.members()[peer], self.header(buffer));
        for _ in 0..TRIES {
            match self.transport().recv_now(peer, &header, bytemuck::cast_slice_mut(buffer)) {
                Poll::Ready(taken) => return taken,
                Poll::Pending => hint::spin_loop(),
            }
        }
        false
    }

    /// Adds transfers of the caller's slices to `batch`, and waits for them.
    pub(crate) fn exchange<'a, T: Element>(
        &self,
        mut batch: Batch,
        send: impl Fn(Batch, usize, Message) -> Batch,
        sends: impl IntoIterator<Item = (usize, &'a [T])>,
        receives: impl IntoIterator<Item = (usize, &'a mut [T])>,
    ) -> CommResult<()> {
        if self.transport().may_borrow() {
            return lend(|lender| {
                for (peer, values) in sends {
                    let loan = lender.readable(bytemuck::cast_slice(values));
                    batch = send(batch, peer, Message::lent(Descriptor::of(values), loan));
                }
                for (peer, buffer) in receives {
                    let descriptor = Descriptor::of(buffer);
                    let loan = lender.writable(bytemuck::cast_slice_mut(buffer));
                    batch = batch.recv_into(peer, Landing::lent(descriptor, loan));
                }
                self.complete(batch, drop)
            });
        }
        for (peer, values) in sends {
            batch = send(batch, peer, Message::from_vec(values.to_vec()));
        }
        let mut buffers = Vec::new();
        for (peer, buffer) in receives {
            batch = batch.recv_into(peer, Landing::allocate(Descriptor::of(buffer))?);
            buffers.push(buffer);
        }
        for (buffer, message) in buffers.into_iter().zip(self.run(batch)?) {
            buffer.copy_from_slice(&message.into_vec()?);
        }
        Ok(())
    }
}
