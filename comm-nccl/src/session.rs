//! A rank's NCCL communicators, and their stream.
//!
//! They do not block: a call may return while it is still in progress, and the communicator then
//! takes no other until its state says so. NCCL notices no dead peer on the same host, so every
//! wait also watches the side channel and the deadline.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    collections::HashMap,
    ffi::c_int,
    fmt::Display,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use comm_core::{CommError, CommResult, Group, transport::Deadline};
use cudarc::{
    driver::{
        CudaContext, CudaEvent, CudaSlice, CudaStream, DriverError, result,
        sys::{self, CUdeviceptr, CUresult},
    },
    nccl::sys::{ncclComm, ncclComm_t, ncclDataType_t, ncclUniqueId},
};

use crate::{
    api::{Api, Config, SUCCESS},
    native::Operation,
};

/// A wait polls without sleeping for `SPIN`, and after that sleeps for `PAUSE` between polls.
const SPIN: Duration = Duration::from_micros(500);
const PAUSE: Duration = Duration::from_micros(50);
/// How long NCCL gets to finish cleanly, and the device to stop after an abort.
const CLOSING: Duration = Duration::from_secs(4);

/// One send or receive of bytes. Its memory must stay valid until [`Session::finish`] has succeeded
/// or [`Session::close`] has returned true; so must that of a collective.
pub(crate) struct SendOrRecv {
    pub(crate) sends: bool,
    /// By its number in the job.
    pub(crate) peer: usize,
    pub(crate) address: CUdeviceptr,
    pub(crate) bytes: usize,
}

/// Where NCCL writes a new communicator, which it may do late and from a thread of its own.
type Slot = &'static AtomicPtr<ncclComm>;

/// One NCCL communicator.
#[derive(Clone, Copy)]
struct Comm {
    /// The id of the subgroup that it was made for, or `None` for the first communicator.
    id: Option<u64>,
    slot: Slot,
}

pub(crate) struct Session {
    api: Api,
    stream: Arc<CudaStream>,
    event: CudaEvent,
    /// The side channel, from when NCCL has started on all ranks until the session is closed.
    side: Option<Group>,
    rank: usize,
    /// NCCL's number for each rank of the job that it knows.
    numbers: HashMap<usize, c_int>,
    /// The communicators, in the order in which they were made.
    comms: Vec<Comm>,
    /// The id of the communicator that was last given work.
    active: Cell<Option<u64>>,
}

impl Session {
    /// To call on the thread that will use it. The `members` and `rank` are numbers in the job.
    pub(crate) fn new(
        api: Api,
        context: &Arc<CudaContext>,
        members: &[usize],
        rank: usize,
    ) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // With any less, NCCL's blocks would wait behind a kernel that fills the device.
        let (_, highest) = result::stream::get_priority_range()?;
        Ok(Self {
            api,
            stream: context.new_stream_with_priority(highest)?,
            event: context.new_event(None)?,
            side: None,
            rank,
            numbers: members.iter().copied().zip(0..).collect(),
            comms: Vec::new(),
            active: Cell::new(None),
        })
    }

    /// Has every wait from now on end when the job fails.
    pub(crate) fn watch(&mut self, side: &Group) {
        self.side = Some(side.clone());
    }

    pub(crate) fn stream(&self) -> &CudaStream {
        &self.stream
    }

    /// Makes the first communicator, with all the other ranks, within `timeout`.
    pub(crate) fn connect(
        &mut self,
        id: ncclUniqueId,
        timeout: Duration,
        is_cancelled: impl Fn() -> bool,
    ) -> CommResult<()> {
        let (ranks, own, slot) =
            (self.numbers.len() as c_int, self.numbers[&self.rank], self.slot(None));
        // SAFETY: the slot is never freed, and NCCL copies the configuration.
        let result = unsafe {
            (self.api.init)(slot.as_ptr(), ranks, id, own, &mut Config::without_blocking())
        };
        self.check(result)?;
        self.wait("start", Some(timeout), || match is_cancelled() {
            true => Err(self.gave_up("another rank cannot start")),
            false => self.is_settled(None),
        })
    }

    pub(crate) fn split(
        &mut self,
        parent: Option<u64>,
        colour: usize,
        key: usize,
        comm_id: u64,
    ) -> CommResult<()> {
        let (comm, slot) = (self.comm(parent), self.slot(Some(comm_id)));
        // SAFETY: the slot is never freed. The configuration may be null, and the child then
        // inherits that of its parent.
        self.check(unsafe {
            (self.api.split)(comm, colour as c_int, key as c_int, slot.as_ptr(), ptr::null_mut())
        })?;
        self.wait("make a subgroup", None, || {
            Ok(self.is_settled(parent)? && self.is_settled(Some(comm_id))?)
        })
    }

    /// Makes what is issued from now on wait for `events`.
    pub(crate) fn after(&self, events: &[CudaEvent]) -> CommResult<()> {
        events
            .iter()
            .try_for_each(|event| self.stream.wait(event))
            .map_err(|error| self.gave_up(error))
    }

    /// Device memory for use on the session's stream.
    pub(crate) fn allocate(&self, bytes: usize) -> CommResult<CudaSlice<u8>> {
        // SAFETY: the host never reads it, and the device only what has been copied or received.
        unsafe { self.stream.alloc(bytes) }.map_err(|error| {
            self.gave_up(format!("no {bytes} bytes to pack a message in: {error}"))
        })
    }

    /// Issues a copy within the device, whose memory must stay valid as that of a [`SendOrRecv`].
    pub(crate) fn copy(&self, to: CUdeviceptr, from: CUdeviceptr, bytes: usize) -> CommResult<()> {
        // SAFETY: the worker has checked both ranges, and holds their memory for long enough.
        let issued = unsafe { sys::cuMemcpyAsync(to, from, bytes, self.stream.cu_stream()) };
        issued.result().map_err(|error| self.gave_up(error))
    }

    /// Issues the pieces as one group, so that none waits for another.
    pub(crate) fn exchange(&self, ops: &[SendOrRecv]) -> CommResult<()> {
        if ops.is_empty() {
            return Ok(());
        }
        let (api, comm, stream) = (self.api, self.activate_comm(None), self.stream.cu_stream());
        // SAFETY: it takes no arguments.
        self.check(unsafe { (api.group_start)() })?;
        let issued = ops.iter().try_for_each(|&SendOrRecv { sends, peer, address, bytes }| {
            let call = if sends { api.send } else { api.recv };
            let peer = self
                .numbers
                .get(&peer)
                .ok_or_else(|| self.gave_up(format!("NCCL has no rank {peer}")))?;
            // SAFETY: the communicator is settled, and the worker holds the memory for long enough.
            self.check(unsafe {
                call(address, bytes, ncclDataType_t::ncclUint8, *peer, comm, stream)
            })
        });
        // SAFETY: this thread has opened the group, and must close it also after an error.
        issued.and(self.check(unsafe { (api.group_end)() }))?;
        self.wait("launch a group", None, || self.is_settled(None))
    }

    /// Issues a collective in place, on a buffer at `all` whose block of this rank is at `own`.
    pub(crate) fn collective(
        &self,
        comm_id: Option<u64>,
        operation: Operation,
        all: CUdeviceptr,
        own: CUdeviceptr,
        count: usize,
        element: ncclDataType_t,
    ) -> CommResult<()> {
        let (api, comm, stream) = (self.api, self.activate_comm(comm_id), self.stream.cu_stream());
        // SAFETY: the communicator is settled, and the worker holds the memory for long enough.
        // These are the addresses that NCCL documents for a call in place.
        self.check(unsafe {
            match operation {
                Operation::Broadcast { root } => {
                    (api.broadcast)(all, all, count, element, root as c_int, comm, stream)
                }
                Operation::AllGather => (api.all_gather)(own, all, count, element, comm, stream),
                Operation::Reduce { op, root } => {
                    (api.reduce)(all, all, count, element, op, root as c_int, comm, stream)
                }
                Operation::AllReduce(op) => {
                    (api.all_reduce)(all, all, count, element, op, comm, stream)
                }
                Operation::ReduceScatter(op) => {
                    (api.reduce_scatter)(all, own, count, element, op, comm, stream)
                }
            }
        })?;
        self.wait("launch a collective", None, || self.is_settled(comm_id))
    }

    /// Waits until the device has done all that was issued.
    pub(crate) fn finish(&self) -> CommResult<()> {
        self.wait_for_the_device(None)
    }

    /// An event for the end of all that was issued.
    pub(crate) fn mark(&self) -> CommResult<CudaEvent> {
        self.stream.record_event(None).map_err(|error| self.gave_up(error))
    }

    /// Whether the device has come to `event`. Until then, it reports NCCL's asynchronous errors.
    pub(crate) fn has_reached(&self, event: &CudaEvent) -> CommResult<bool> {
        // SAFETY: the event is alive.
        match unsafe { result::event::query(event.cu_event()) } {
            Ok(()) => Ok(true),
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => {
                let check = |comm: &Comm| self.is_settled(comm.id).map(drop);
                self.comms.iter().try_for_each(check).map(|()| false)
            }
            Err(error) => Err(self.gave_up(error)),
        }
    }

    pub(crate) fn report_progress(&self) {
        self.side.iter().for_each(Group::report_progress);
    }

    /// Fails once a wait for NCCL to do `what` has used up the group's `deadline`.
    pub(crate) fn check_deadline(&self, what: &str, deadline: &mut Deadline) -> CommResult<()> {
        // A peer may not have joined in yet because its batch waits for any other rank.
        let peers = || self.numbers.keys().copied().filter(|&peer| peer != self.rank);
        match &self.side {
            Some(side) if deadline.next_sleep(side, peers).is_none() => {
                Err(self.overdue(what, side.limits().deadline))
            }
            _ => Ok(()),
        }
    }

    /// Ends every communicator: cleanly if the job `is_healthy` and that can be done soon, else by
    /// force. Returns whether the device has stopped.
    pub(crate) fn close(mut self, is_healthy: bool) -> bool {
        self.side = None;
        let mut clean = is_healthy;
        if !is_healthy {
            // An abort may wait for the device. So the communicator whose kernel may be stuck is
            // sorted to the end, which is where the loop below starts.
            self.comms.sort_by_key(|comm| comm.id == self.active.get());
        }
        while let Some(&Comm { id: comm_id, .. }) = self.comms.last() {
            let comm = self.comm(comm_id);
            // SAFETY: no call is in progress on the communicator, since the job has not failed.
            clean = clean && self.check(unsafe { (self.api.finalize)(comm) }).is_ok();
            clean =
                clean && self.wait("finish", Some(CLOSING), || self.is_settled(comm_id)).is_ok();
            self.comms.pop();
            if !comm.is_null() {
                // SAFETY: the communicator has been taken off the list, and is not used again.
                let result = unsafe {
                    if clean { (self.api.destroy)(comm) } else { (self.api.abort)(comm) }
                };
                self.api
                    .check(result)
                    .unwrap_or_else(|error| tracing::warn!(error, "while closing"));
            }
        }
        self.wait_for_the_device(Some(CLOSING)).is_ok()
    }

    fn wait_for_the_device(&self, longest: Option<Duration>) -> CommResult<()> {
        self.event.record(&self.stream).map_err(|error| self.gave_up(error))?;
        self.wait("finish a transfer", longest, || self.has_reached(&self.event))
    }

    fn slot(&mut self, comm_id: Option<u64>) -> Slot {
        let slot = Box::leak(Box::default());
        self.comms.push(Comm { id: comm_id, slot });
        slot
    }

    fn activate_comm(&self, comm_id: Option<u64>) -> ncclComm_t {
        self.active.set(comm_id);
        self.comm(comm_id)
    }

    /// Null while it has not been made.
    fn comm(&self, comm_id: Option<u64>) -> ncclComm_t {
        let found = self.comms.iter().find(|comm| comm.id == comm_id);
        found.map_or(ptr::null_mut(), |comm| comm.slot.load(Ordering::Acquire))
    }

    /// Whether the communicator exists and has no call in progress. Reports its asynchronous
    /// errors.
    fn is_settled(&self, comm_id: Option<u64>) -> CommResult<bool> {
        let (comm, mut state) = (self.comm(comm_id), SUCCESS);
        if comm.is_null() {
            return Ok(false);
        }
        // SAFETY: the communicator is alive, and this may be asked at any time.
        self.check(unsafe { (self.api.get_async_error)(comm, &mut state) })?;
        self.check(state).map(|()| state == SUCCESS)
    }

    /// Polls until NCCL has done `what`, for the `longest` time or else the group's deadline.
    fn wait(
        &self,
        what: &str,
        longest: Option<Duration>,
        done: impl Fn() -> CommResult<bool>,
    ) -> CommResult<()> {
        let (start, mut deadline) = (Instant::now(), Deadline::default());
        let longest = longest.or(self.side.is_none().then_some(CLOSING));
        while !done()? {
            self.side.iter().try_for_each(Group::check)?;
            match longest {
                Some(limit) if start.elapsed() >= limit => return Err(self.overdue(what, limit)),
                Some(_) => {}
                None => self.check_deadline(what, &mut deadline)?,
            }
            match start.elapsed() {
                spent if spent < SPIN => thread::yield_now(),
                _ => thread::sleep(PAUSE),
            }
        }
        Ok(())
    }

    fn overdue(&self, what: &str, limit: Duration) -> CommError {
        let (peer, seconds) = (self.rank, limit.as_secs_f64());
        CommError::Timeout {
            peer,
            detail: format!("rank {peer} waited {seconds} s for NCCL to {what}"),
        }
    }

    fn check(&self, result: c_int) -> CommResult<()> {
        self.api.check(result).map_err(|reason| self.gave_up(reason))
    }

    /// The error for a failure of NCCL or the driver. NCCL may notice a dead peer before the side
    /// channel does, but only the side channel can say which rank died. So this first gives it 300
    /// ms to record its own error.
    fn gave_up(&self, reason: impl Display) -> CommError {
        let start = Instant::now();
        while self.side.as_ref().is_some_and(|side| side.check().is_ok())
            && start.elapsed() < Duration::from_millis(300)
        {
            thread::sleep(PAUSE);
        }
        CommError::Aborted { peer: self.rank, reason: reason.to_string() }
    }
}
