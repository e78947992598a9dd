//! The callers' end of a worker: it sorts their transfers, and starts the exchange of notes.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    thread::{self, ThreadId},
    time::Duration,
};

use comm_core::{
    Batch, CommResult, Descriptor, Memory, Message,
    transport::{Side, Transfer, defer_wakes},
    wire::control,
};
use crossbeam_channel::{Receiver, Sender};
use cudarc::driver::CudaContext;

use crate::{
    DeviceBuffer,
    buffer::Slice,
    native::{Order, Task},
    notes::{Note, replies},
    worker::{Job, gave_up},
};

/// How long a rank that leaves waits for the worker, since even NCCL's abort can hang.
const FAREWELL: Duration = Duration::from_secs(10);

/// Dropping it ends the thread.
pub(crate) struct Worker {
    side: Side,
    context: Arc<CudaContext>,
    posting: Mutex<Posting>,
    thread: ThreadId,
    /// Closes when the thread ends.
    ended: Receiver<()>,
}

/// Under one lock, so that notes and jobs have the same order.
struct Posting {
    jobs: Option<Sender<Job>>,
    /// Device messages so far, by peer and by whether this rank sent them.
    counts: HashMap<(usize, bool), u64>,
}

fn order(memory: &dyn Memory) -> Option<&Order> {
    (memory as &dyn Any).downcast_ref()
}

fn slice(memory: &dyn Memory) -> Option<&dyn Slice> {
    match order(memory) {
        Some(Order { task: Task::Collective { buffer, .. }, .. }) => DeviceBuffer::of(buffer),
        _ => DeviceBuffer::of(memory),
    }
}

impl Worker {
    pub(crate) fn new(
        side: Side,
        context: Arc<CudaContext>,
        jobs: Sender<Job>,
        thread: ThreadId,
        ended: Receiver<()>,
    ) -> Self {
        let posting = Mutex::new(Posting { jobs: Some(jobs), counts: HashMap::new() });
        Self { side, context, posting, thread, ended }
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Whether `memory` is on its GPU, or an order for it.
    pub(crate) fn carries(&self, memory: &dyn Memory) -> bool {
        match slice(memory) {
            Some(slice) => slice.home().context().cu_ctx() == self.context.cu_ctx(),
            None => order(memory).is_some(),
        }
    }

    pub(crate) fn post(&self, batch: Vec<Transfer>) {
        defer_wakes(|| {
            let mut posting = self.posting.lock().unwrap_or_else(PoisonError::into_inner);
            let mut job = Job::default();
            for transfer in batch {
                self.sort(transfer, &mut job, &mut posting)
                    .unwrap_or_else(|error| self.side.transport().abort(error));
            }
            if let Some(jobs) = posting.jobs.as_ref().filter(|_| !job.transfers.is_empty()) {
                // The worker is gone only after a failure, and the dropped job wakes its request.
                jobs.send(job).ok();
            }
        });
    }

    /// Adds `transfer` to `job` and starts its exchange of notes, or passes it to the side channel.
    fn sort(&self, transfer: Transfer, job: &mut Job, posting: &mut Posting) -> CommResult<()> {
        let (stream, sends, contents) = match &transfer {
            Transfer::Send(send) => {
                let message = &send.message;
                (send.stream, true, Some((message.memory(), message.descriptor())))
            }
            Transfer::Recv(receive) => {
                (receive.stream(), false, receive.landing().map(|l| (l.memory(), l.descriptor())))
            }
        };
        let Some((memory, descriptor)) = contents.filter(|(memory, _)| memory.host().is_none())
        else {
            self.side.transport().post(vec![transfer]);
            return Ok(());
        };
        let (peer, failed) = (transfer.peer(), |error| gave_up(&self.side, error));
        let ready = slice(memory).map(|slice| slice.home().record_event(None)).transpose();
        let notes = order(memory).is_none().then(|| {
            let count = posting.counts.entry((peer, sends)).or_default();
            *count += 1;
            let note = Note::new(descriptor, *count - 1);
            let message =
                Message::from_vec(control::encode(&note)?).tagged(Descriptor::DEVICE_NOTE);
            let (out, back) =
                if sends { (stream, replies(stream)) } else { (replies(stream), stream) };
            let about = || Batch::new().about("word of its side of a transfer of device memory");
            let told = self.side.post(out, about().send(peer, message));
            Ok((note, [told, self.side.post(back, about().recv(peer, Descriptor::DEVICE_NOTE))]))
        });
        // The job takes the transfer whatever happens, so that it outlives the record of the error.
        let (notes, outcome) = match notes.transpose() {
            Ok(notes) => (notes, Ok(())),
            Err(error) => (None, Err(error)),
        };
        job.transfers.push((transfer, notes));
        job.ready.extend(ready.map_err(failed)?);
        outcome
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.posting.get_mut().unwrap_or_else(PoisonError::into_inner).jobs = None;
        // A waker that the worker calls may own the last request, and so drop this on its thread.
        if self.thread != thread::current().id()
            && self.ended.recv_timeout(FAREWELL).is_err_and(|e| e.is_timeout())
        {
            tracing::warn!("NCCL has not let go; its thread and buffers are left behind");
        }
    }
}
