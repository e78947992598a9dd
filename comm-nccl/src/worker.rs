//! The one thread that calls NCCL for a rank. It runs the rank's batches in turn, and never blocks
//! in NCCL, so it sees a failure of the job whatever NCCL is doing.

use std::{any::Any, fmt::Display, thread, time::Duration};

use comm_core::{
    CommError, CommResult, Landing, Memory, Message, Request,
    transport::{Completion, Incoming, Side, Transfer},
    wire::control,
};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use cudarc::driver::{CudaEvent, CudaSlice};

use crate::{
    DeviceBuffer, StreamOrder,
    in_flight::InFlight,
    native::{NativeCall, Task},
    notes::Note,
    packing::Payload,
    session::{SendOrRecv, Session},
};

/// How often an idle worker asks whether the job has failed.
const TICK: Duration = Duration::from_millis(50);
/// How often it looks at transfers that the device has yet to finish.
const BUSY_TICK: Duration = Duration::from_millis(1);

/// The exchange of notes for one transfer, which is under way.
pub(crate) struct Notes {
    pub(crate) own: Note,
    /// The request that sends this end's note.
    pub(crate) sending: Request<Vec<Message>>,
    /// The request that receives the other end's.
    pub(crate) receiving: Request<Vec<Message>>,
}

pub(crate) struct DeviceTransfer {
    pub(crate) transfer: Transfer,
    /// A [`NativeCall`] has no notes.
    pub(crate) notes: Option<Notes>,
}

/// The device transfers of one batch.
#[derive(Default)]
pub(crate) struct DeviceBatch {
    pub(crate) transfers: Vec<DeviceTransfer>,
    /// Events that were recorded on the buffers' streams when the transfers were posted. NCCL's
    /// stream waits for them.
    pub(crate) ready: Vec<CudaEvent>,
}

/// The memory of a transfer, which NCCL may use until it has finished or been aborted.
enum Held {
    Source(Message),
    Target(Landing),
}

impl Held {
    fn order(&self) -> Option<&dyn StreamOrder> {
        let memory = match self {
            Self::Source(message) => message.memory(),
            Self::Target(landing) => landing.memory(),
        };
        DeviceBuffer::of(memory)?.order()
    }
}

/// The handle that completes a transfer's request. It is kept apart from the memory, because a
/// failure must wake the request before NCCL is aborted.
enum Waiting {
    Send(Completion),
    Recv(Box<Incoming>),
}

pub(crate) fn gave_up(side: &Side, reason: impl Display) -> CommError {
    CommError::Aborted { peer: side.transport().rank(), reason: reason.to_string() }
}

/// Serves `batches` until the rank leaves or the job fails.
pub(crate) fn serve(
    mut session: Session,
    side: Side,
    batches: Receiver<DeviceBatch>,
    mut in_flight: InFlight,
) {
    session.watch(side.group());
    let (mut held, mut waiting, mut buffers) = (Vec::new(), Vec::new(), Vec::new());
    let outcome = loop {
        let step = match batches.recv_timeout(if in_flight.is_empty() { TICK } else { BUSY_TICK }) {
            Ok(batch) => run(
                batch,
                &mut session,
                &side,
                &mut held,
                &mut waiting,
                &mut buffers,
                &mut in_flight,
            ),
            Err(RecvTimeoutError::Timeout) => side.group().check(),
            Err(RecvTimeoutError::Disconnected) if in_flight.is_empty() => {
                break side.group().check();
            }
            Err(RecvTimeoutError::Disconnected) => {
                thread::sleep(BUSY_TICK);
                side.group().check()
            }
        };
        let step = step.and_then(|()| in_flight.poll(&session));
        if step.is_err() {
            break step;
        }
    };
    let is_healthy = outcome.map_err(|error| side.group().fail(error)).is_ok();
    drop((waiting, batches, side));
    in_flight.abandon();
    if !session.close(is_healthy) {
        // The device may still be using this memory, so it is leaked rather than freed.
        std::mem::forget((held, buffers));
    }
}

fn run(
    batch: DeviceBatch,
    session: &mut Session,
    side: &Side,
    held: &mut Vec<Held>,
    waiting: &mut Vec<Waiting>,
    buffers: &mut Vec<CudaSlice<u8>>,
    in_flight: &mut InFlight,
) -> CommResult<()> {
    let mut notes = Vec::new();
    for DeviceTransfer { transfer, notes: own } in batch.transfers {
        notes.push((transfer.peer(), own));
        match transfer {
            Transfer::Send(send) => {
                held.push(Held::Source(send.message));
                waiting.push(Waiting::Send(send.done));
            }
            Transfer::Recv(mut receive) => {
                held.extend(receive.take_landing().map(Held::Target));
                waiting.push(Waiting::Recv(receive.into()));
            }
        }
    }
    side.group().check()?;
    check_own_messages(side, &notes, held)?;
    session.after(&batch.ready)?;
    let (stream, failed) = (session.stream().cu_stream(), |reason| gave_up(side, reason));
    held.iter()
        .filter_map(Held::order)
        .try_for_each(|order| order.before(stream))
        .map_err(failed)?;

    let (mut ops, mut landings) = (Vec::new(), Vec::new());
    for ((peer, notes), held) in notes.into_iter().zip(&mut *held) {
        let Some(notes) = notes else {
            issue_native_call(session, held)?;
            continue;
        };
        let sends = matches!(held, Held::Source(_));
        compare_notes(side, peer, sends, notes)?;
        let payload = locate(session, held, buffers)?;
        let op = SendOrRecv { sends, peer, address: payload.start(), bytes: payload.bytes() };
        ops.extend((op.bytes > 0).then_some(op));
        match sends {
            true => payload.pack(session)?,
            false => landings.push(payload),
        }
    }
    session.exchange(&ops)?;
    landings.iter().try_for_each(|payload| payload.unpack(session))?;
    let on_abort = held.iter().filter_map(Held::order).map(|order| order.after(stream));
    let on_abort = on_abort.collect::<Result<Vec<_>, _>>().map_err(failed)?;
    match on_abort.len() == held.len() && buffers.is_empty() {
        true => in_flight.push(session, on_abort)?,
        false => session.finish()?,
    }

    buffers.clear();
    for (held, waiting) in held.drain(..).zip(waiting.drain(..)) {
        match (held, waiting) {
            (Held::Source(message), Waiting::Send(done)) => {
                drop(message);
                done.sent();
            }
            (Held::Target(landing), Waiting::Recv(receive)) => receive.deliver(landing.filled())?,
            _ => {}
        }
    }
    Ok(())
}

/// NCCL pairs a rank's sends to itself with receives of the same group only.
fn check_own_messages(
    side: &Side,
    notes: &[(usize, Option<Notes>)],
    held: &[Held],
) -> CommResult<()> {
    let rank = side.transport().rank();
    let own = notes.iter().zip(held).filter(|((peer, notes), _)| *peer == rank && notes.is_some());
    match own.map(|(_, held)| if matches!(held, Held::Source(_)) { 1 } else { -1 }).sum() {
        0i64 => Ok(()),
        _ => Err(CommError::InvalidConfig(format!(
            "rank {rank} must post a send of device memory to itself in one batch with its receive"
        ))),
    }
}

/// Waits for the other end's note, and checks it.
fn compare_notes(
    side: &Side,
    peer: usize,
    sends: bool,
    Notes { own, sending, receiving }: Notes,
) -> CommResult<()> {
    sending.wait()?;
    let theirs = receiving.wait()?.pop().map_or(Ok(Vec::new()), Message::into_vec)?;
    let (theirs, rank): (Note, _) = (control::decode(&theirs)?, side.transport().rank());
    match sends {
        true => Note::compare(peer, &theirs, rank, &own),
        false => Note::compare(rank, &own, peer, &theirs),
    }
}

/// Finds the payload in the memory as it is now, which nobody else can change any more.
fn locate(
    session: &Session,
    held: &mut Held,
    buffers: &mut Vec<CudaSlice<u8>>,
) -> CommResult<Payload> {
    let stream = session.stream();
    let is_here = |memory: &dyn Memory| {
        let slice = DeviceBuffer::of(memory);
        slice.is_some_and(|slice| {
            slice.cuda_stream().context().cu_ctx() == stream.context().cu_ctx()
        })
    };
    let (address, size, spans) = match held {
        Held::Source(message) if is_here(message.memory()) => {
            let slice = DeviceBuffer::of(message.memory());
            (slice.map(|slice| slice.address(stream)), message.memory().size(), message.spans())
        }
        Held::Target(landing) if is_here(landing.memory()) => {
            let (memory, spans) = landing.target();
            let (size, buffer) = (memory.size(), memory as &mut dyn Any);
            let buffer = buffer.downcast_mut::<DeviceBuffer>();
            (buffer.and_then(|buffer| buffer.address_mut(stream)), size, spans)
        }
        _ => return Err(not_ours()),
    };
    Payload::new(session, address.ok_or_else(not_ours)?, size, spans, buffers)
}

/// Issues the collective or split that the landing in `held` stands for.
fn issue_native_call(session: &mut Session, held: &mut Held) -> CommResult<()> {
    let Held::Target(landing) = held else { return Err(not_ours()) };
    let NativeCall { comm_id, task } =
        (landing.target().0 as &mut dyn Any).downcast_mut().ok_or_else(not_ours)?;
    match task {
        Task::Split { colour, key, comm_id: child } => {
            session.split(*comm_id, *colour, *key, *child)
        }
        Task::Collective { count: 0, .. } => Ok(()),
        Task::Collective { buffer, operation, element, count, block } => {
            let all = buffer.address_mut(session.stream()).ok_or_else(not_ours)?;
            session.collective(*comm_id, *operation, all, all + *block as u64, *count, *element)
        }
    }
}

fn not_ours() -> CommError {
    CommError::InvalidConfig("the nccl backend was given memory that it cannot use alone".into())
}
