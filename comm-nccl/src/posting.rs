//! The callers' handle on the worker thread. It separates their device transfers from their host
//! transfers, and starts the exchange of notes.

use std::{
    any::Any,
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, ThreadId},
    time::{Duration, Instant},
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
    native::{NativeCall, Task},
    notes::{Note, replies},
    worker::{DeviceBatch, DeviceTransfer, Notes, gave_up},
};

/// How long a rank that leaves waits for the worker, since even NCCL's abort can hang.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it ends the thread.
pub(crate) struct Worker {
    side: Side,
    context: Arc<CudaContext>,
    posting: Mutex<Posting>,
    thread: ThreadId,
    /// Closes when the thread ends.
    ended: Receiver<()>,
    /// Whether the device has yet to run transfers whose requests are complete.
    is_busy: Arc<AtomicBool>,
}

/// All this is under one lock, so that the notes are sent in the order in which the worker gets the
/// batches.
struct Posting {
    batches: Option<Sender<DeviceBatch>>,
    /// For each peer, how many device messages this rank has sent to it.
    sent: HashMap<usize, u64>,
    /// For each peer, how many receives of device messages from it this rank has posted.
    received: HashMap<usize, u64>,
}

fn native_call(memory: &dyn Memory) -> Option<&NativeCall> {
    (memory as &dyn Any).downcast_ref()
}

fn slice(memory: &dyn Memory) -> Option<&dyn Slice> {
    match native_call(memory) {
        Some(NativeCall { task: Task::Collective { buffer, .. }, .. }) => DeviceBuffer::of(buffer),
        _ => DeviceBuffer::of(memory),
    }
}

impl Worker {
    pub(crate) fn new(
        side: Side,
        context: Arc<CudaContext>,
        batches: Sender<DeviceBatch>,
        thread: ThreadId,
        ended: Receiver<()>,
        is_busy: Arc<AtomicBool>,
    ) -> Self {
        let posting = Mutex::new(Posting {
            batches: Some(batches),
            sent: HashMap::new(),
            received: HashMap::new(),
        });
        Self { side, context, posting, thread, ended, is_busy }
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Whether `memory` is on the worker's GPU, or is a native call that the worker can make.
    pub(crate) fn carries(&self, memory: &dyn Memory) -> bool {
        match slice(memory) {
            Some(slice) => slice.cuda_stream().context().cu_ctx() == self.context.cu_ctx(),
            None => native_call(memory).is_some(),
        }
    }

    pub(crate) fn post(&self, transfers: Vec<Transfer>) {
        defer_wakes(|| {
            let mut posting = self.posting.lock().unwrap_or_else(PoisonError::into_inner);
            let mut batch = DeviceBatch::default();
            for transfer in transfers {
                self.add_transfer(transfer, &mut batch, &mut posting)
                    .unwrap_or_else(|error| self.side.transport().abort(error));
            }
            if let Some(batches) = posting.batches.as_ref().filter(|_| !batch.transfers.is_empty())
            {
                // The worker is gone only after a failure, and dropping the batch then wakes its
                // request.
                batches.send(batch).ok();
            }
        });
    }

    /// Adds `transfer` to `batch` and starts its exchange of notes, or passes it to the side
    /// channel.
    fn add_transfer(
        &self,
        transfer: Transfer,
        batch: &mut DeviceBatch,
        posting: &mut Posting,
    ) -> CommResult<()> {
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
        let unordered = slice(memory).filter(|slice| slice.order().is_none());
        let ready = unordered.map(|slice| slice.cuda_stream().record_event(None)).transpose();
        let notes = native_call(memory).is_none().then(|| {
            let counts = if sends { &mut posting.sent } else { &mut posting.received };
            let count = counts.entry(peer).or_default();
            *count += 1;
            let note = Note::new(descriptor, *count - 1);
            let message =
                Message::from_vec(control::encode(&note)?).tagged(Descriptor::DEVICE_NOTE);
            let (out, back) =
                if sends { (stream, replies(stream)) } else { (replies(stream), stream) };
            let about = || Batch::new().about("word of its side of a transfer of device memory");
            let sending = self.side.post(out, about().send(peer, message));
            let receiving = self.side.post(back, about().recv(peer, Descriptor::DEVICE_NOTE));
            Ok(Notes { own: note, sending, receiving })
        });
        // The batch takes the transfer even after an error. Dropping it here would wake its request
        // before the error has been recorded.
        let (notes, outcome) = match notes.transpose() {
            Ok(notes) => (notes, Ok(())),
            Err(error) => (None, Err(error)),
        };
        batch.transfers.push(DeviceTransfer { transfer, notes });
        batch.ready.extend(ready.map_err(failed)?);
        outcome
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.posting.get_mut().unwrap_or_else(PoisonError::into_inner).batches = None;
        // A waker that the worker calls may own the last request, and so drop this on its thread.
        if self.thread == thread::current().id() {
            return;
        }
        // The peers need what is in flight, which may be behind any amount of compute.
        let (start, longest) = (Instant::now(), self.side.group().limits().deadline);
        while self.is_busy.load(Ordering::Acquire) && start.elapsed() < longest {
            thread::sleep(Duration::from_millis(1));
        }
        if self.ended.recv_timeout(SHUTDOWN_TIMEOUT).is_err_and(|e| e.is_timeout()) {
            tracing::warn!("NCCL has not let go; its thread and buffers are left behind");
        }
    }
}
