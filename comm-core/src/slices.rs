use std::sync::Arc;

use crate::{Batch, CommResult, Communicator, Element, Landing, Message, Request, message::only};

/// Sends and receives of plain numbers, with any peer, in the caller's own buffers.
///
/// A receive must have the element type and the length of its send. The blocking calls borrow
/// slices. The requests own their buffers, because a request may outlive any borrow.
///
/// ```
/// use comm_core::{Group, Slices};
///
/// let comm = Group::solo();
/// let mut received = [0; 2];
/// comm.send_recv_slices(0, &[1u16, 2], 0, &mut received)?;
/// assert_eq!(received, [1, 2]);
///
/// let request = comm.irecv_vec(0, vec![0.0f32; 3]);
/// comm.send_slice(0, &[4.0f32, 5.0, 6.0])?;
/// assert_eq!(request.wait()?, [4.0, 5.0, 6.0]);
/// # Ok::<(), comm_core::CommError>(())
/// ```
pub trait Slices: Communicator {
    /// Sends `values` to `peer`.
    fn send_slice<T: Element>(&self, peer: usize, values: &[T]) -> CommResult<()> {
        self.group().transfer_slices(Batch::send, Some((peer, values)), None)
    }

    /// Fills `buffer` from `peer`.
    fn recv_slice<T: Element>(&self, peer: usize, buffer: &mut [T]) -> CommResult<()> {
        self.group().transfer_slices(Batch::send, None, Some((peer, buffer)))
    }

    /// Sends `values` to `to` while it fills `buffer` from `from`. The send may wait for its
    /// receive, but the two never wait for each other.
    fn send_recv_slices<T: Element>(
        &self,
        to: usize,
        values: &[T],
        from: usize,
        buffer: &mut [T],
    ) -> CommResult<()> {
        self.group().transfer_slices(
            Batch::send_unbuffered,
            Some((to, values)),
            Some((from, buffer)),
        )
    }

    /// Starts to send `values` to `peer`: a `Vec`, or an `Arc` of one that the caller keeps.
    fn isend_vec<T: Element>(&self, peer: usize, values: impl Into<Arc<Vec<T>>>) -> Request<()> {
        let batch = Batch::new().send(peer, Message::from_shared(values.into()));
        self.group().start(batch, |_| Ok(()))
    }

    /// Starts to fill `buffer` from `peer`. The request gives it back.
    fn irecv_vec<T: Element>(&self, peer: usize, buffer: Vec<T>) -> Request<Vec<T>> {
        let batch = Batch::new().recv_into(peer, Landing::from_vec(buffer));
        self.group().start(batch, |received| only(received)?.into_vec())
    }
}

impl<C: Communicator + ?Sized> Slices for C {}
