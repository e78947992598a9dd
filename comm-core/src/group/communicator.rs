use crate::{Batch, CommError, CommResult, Group, Message, Request, group::Transport};
#[cfg(feature = "burn")]
use crate::{TensorData, group::Neighbours, tensor};

/// One rank's end of a group. The [crate's page](crate) has the contract.
///
/// A backend supplies [`group`](Self::group) and inherits the rest.
pub trait Communicator: Send + Sync {
    /// The group behind this communicator. A clone of it keeps the rank in the job.
    fn group(&self) -> &Group;

    /// This rank's number, from 0.
    fn rank(&self) -> usize {
        self.group().rank()
    }

    /// How many ranks there are.
    fn world_size(&self) -> usize {
        self.group().world_size()
    }

    /// Starts the transfers of `batch`. The request yields the received messages, in the order of
    /// their receives.
    fn post(&self, batch: Batch) -> Request<Vec<Message>> {
        self.group().start(batch, Ok)
    }

    /// Returns when every rank has called it.
    fn barrier(&self) -> CommResult<()> {
        self.agree("a barrier")
    }

    /// A barrier at which every rank says what it is about to do, in at most 64 KiB. Unless all
    /// say the same, all get a [`CommError::Mismatch`] that shows two sides.
    fn agree(&self, intent: &str) -> CommResult<()> {
        self.group().agree_and_share(intent, &[]).map(drop)
    }

    /// Ends the job: every rank gets a [`CommError::Aborted`] with this reason.
    fn abort(&self, reason: &str) {
        let reason = reason.chars().take(4096).collect();
        self.group().fail(CommError::Aborted { peer: self.group().transport().rank(), reason });
    }

    /// Leaves the job now, with all this rank's groups, however many clones of them live on. The
    /// other ranks go on, and get what this one has sent. Every later call here is an error.
    ///
    /// It returns the job's error, if that has failed. Closing while another thread is in a call
    /// ends the job. Closing twice does no harm.
    fn close(&self) -> CommResult<()> {
        self.group().transport().close_all()
    }

    /// Sends a clone of `data` to the next rank of the ring.
    #[cfg(feature = "burn")]
    fn send(&self, data: &TensorData) -> CommResult<()> {
        self.send_to(self.group().neighbours(1).next, data)
    }

    /// Receives from the previous rank of the ring.
    #[cfg(feature = "burn")]
    fn recv(&self) -> CommResult<TensorData> {
        self.recv_from(self.group().neighbours(1).previous)
    }

    /// Does [`send`](Self::send) and [`recv`](Self::recv) at once, which never deadlocks.
    #[cfg(feature = "burn")]
    fn send_recv(&self, data: &TensorData) -> CommResult<TensorData> {
        let Neighbours { next, previous } = self.group().neighbours(1);
        let batch = Batch::new().recv(previous, 0).send(next, data.clone().try_into()?);
        tensor::only(self.group().run(batch)?)
    }

    /// Sends a clone of `data` to `peer`. [`isend`](Self::isend) spares the clone.
    #[cfg(feature = "burn")]
    fn send_to(&self, peer: usize, data: &TensorData) -> CommResult<()> {
        self.group().complete(Batch::new().send(peer, data.clone().try_into()?), drop)
    }

    /// Receives from `peer`.
    #[cfg(feature = "burn")]
    fn recv_from(&self, peer: usize) -> CommResult<TensorData> {
        self.irecv(peer).wait()
    }

    /// Starts to send `data` to `peer`, straight from where it lies.
    #[cfg(feature = "burn")]
    fn isend(&self, peer: usize, data: TensorData) -> Request<()> {
        match data.try_into() {
            Ok(message) => self.group().start(Batch::new().send(peer, message), |_| Ok(())),
            Err(error) => Request::refused(error),
        }
    }

    /// Starts to receive from `peer`.
    #[cfg(feature = "burn")]
    fn irecv(&self, peer: usize) -> Request<TensorData> {
        self.group().start(Batch::new().recv(peer, 0), tensor::only)
    }
}
