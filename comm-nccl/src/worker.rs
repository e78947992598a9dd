//! The one thread that calls NCCL for a rank. It runs the rank's batches in turn, and never blocks
//! in NCCL, so it sees a failure of the job whatever NCCL is doing.

use std::{any::Any, fmt::Display, time::Duration};

use comm_core::{
    CommError, CommResult, Landing, Memory, Message, Request,
    transport::{Completion, Incoming, Side, Transfer},
    wire::control,
};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use cudarc::driver::{CudaEvent, CudaSlice};

use crate::{
    DeviceBuffer,
    native::{Order, Task},
    notes::Note,
    packing::Payload,
    session::{Piece, Session},
};

/// How often an idle worker asks whether the job has failed.
const TICK: Duration = Duration::from_millis(50);

/// This end's note, the request that sends it, and the one for the other end's.
type Notes = (Note, [Request<Vec<Message>>; 2]);

/// The device transfers of one batch.
#[derive(Default)]
pub(crate) struct Job {
    /// An [`Order`] has no notes.
    pub(crate) transfers: Vec<(Transfer, Option<Notes>)>,
    /// Where the streams of their buffers stood when they were posted.
    pub(crate) ready: Vec<CudaEvent>,
}

/// The memory of a transfer, which NCCL may use until it has finished or been aborted.
enum Held {
    Source(Message),
    Target(Landing),
}

/// The way to a transfer's request, which a failure must wake before NCCL is aborted.
enum Waiting {
    Send(Completion),
    Recv(Box<Incoming>),
}

pub(crate) fn gave_up(side: &Side, reason: impl Display) -> CommError {
    CommError::Aborted { peer: side.transport().rank(), reason: reason.to_string() }
}

/// Serves `jobs` until the rank leaves or the job fails.
pub(crate) fn serve(mut session: Session, side: Side, jobs: Receiver<Job>) {
    session.watch(side.group());
    let (mut held, mut waiting, mut buffers) = (Vec::new(), Vec::new(), Vec::new());
    let outcome = loop {
        let step = match jobs.recv_timeout(TICK) {
            Ok(job) => run(job, &mut session, &side, &mut held, &mut waiting, &mut buffers),
            Err(RecvTimeoutError::Timeout) => side.group().check(),
            Err(RecvTimeoutError::Disconnected) => break side.group().check(),
        };
        if step.is_err() {
            break step;
        }
    };
    let is_sound = outcome.map_err(|error| side.group().fail(error)).is_ok();
    drop((waiting, jobs, side));
    if !session.close(is_sound) {
        // The device may still be using them.
        std::mem::forget((held, buffers));
    }
}

fn run(
    job: Job,
    session: &mut Session,
    side: &Side,
    held: &mut Vec<Held>,
    waiting: &mut Vec<Waiting>,
    buffers: &mut Vec<CudaSlice<u8>>,
) -> CommResult<()> {
    let mut notes = Vec::new();
    for (transfer, own) in job.transfers {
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
    session.after(&job.ready)?;

    let (mut pieces, mut landings) = (Vec::new(), Vec::new());
    for ((peer, notes), held) in notes.into_iter().zip(&mut *held) {
        let Some(notes) = notes else {
            obey(session, held)?;
            continue;
        };
        let sends = matches!(held, Held::Source(_));
        compare_notes(side, peer, sends, notes)?;
        let payload = locate(session, held, buffers)?;
        let piece = Piece { sends, peer, address: payload.start(), bytes: payload.bytes() };
        pieces.extend((piece.bytes > 0).then_some(piece));
        match sends {
            true => payload.pack(session)?,
            false => landings.push(payload),
        }
    }
    session.exchange(&pieces)?;
    landings.iter().try_for_each(|payload| payload.unpack(session))?;
    session.finish()?;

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
    (own, [told, heard]): Notes,
) -> CommResult<()> {
    told.wait()?;
    let theirs = heard.wait()?.pop().map_or(Ok(Vec::new()), Message::into_vec)?;
    let (theirs, rank): (Note, _) = (control::decode(&theirs)?, side.transport().rank());
    match sends {
        true => Note::compare([(peer, &theirs), (rank, &own)]),
        false => Note::compare([(rank, &own), (peer, &theirs)]),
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
        slice.is_some_and(|slice| slice.home().context().cu_ctx() == stream.context().cu_ctx())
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

fn obey(session: &mut Session, held: &mut Held) -> CommResult<()> {
    let Held::Target(landing) = held else { return Err(not_ours()) };
    let Order { clique, task } =
        (landing.target().0 as &mut dyn Any).downcast_mut().ok_or_else(not_ours)?;
    match task {
        Task::Split { colour, key, name } => session.split(*clique, *colour, *key, *name),
        Task::Collective { count: 0, .. } => Ok(()),
        Task::Collective { buffer, operation, element, count, block } => {
            let all = buffer.address_mut(session.stream()).ok_or_else(not_ours)?;
            session.collective(*clique, *operation, [all, all + *block as u64], *count, *element)
        }
    }
}

fn not_ours() -> CommError {
    CommError::InvalidConfig("the nccl backend was given memory that it cannot use alone".into())
}
