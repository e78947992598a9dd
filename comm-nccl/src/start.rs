//! Starting NCCL on all the ranks of a group, or agreeing that it cannot start.

use std::{
    collections::HashMap,
    env,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, atomic::AtomicBool},
    thread,
    time::{Duration, Instant},
};

use comm_core::{CommError, CommResult, Communicator, Group, transport::Side};
use crossbeam_channel::{Receiver, RecvTimeoutError, TryRecvError, bounded, unbounded};
use cudarc::{driver::CudaContext, nccl::sys::ncclUniqueId};

use crate::{
    api::{Api, Version},
    in_flight::InFlight,
    posting::Worker,
    session::Session,
    settings::Settings,
    worker,
};

const START: &str = "start NCCL";
/// How often the ranks compare how their starts are going.
const ROUND: Duration = Duration::from_millis(20);
/// The variable that lets ranks share a GPU, and the first release that reads it.
const SHARING: &str = "NCCL_MULTI_RANK_GPU_ENABLE";
const SHARING_SINCE: Version = Version(23_000);

/// What a rank tells the others before the start.
struct RankInfo {
    gpu: [u8; 16],
    wants_to_share: bool,
    version: Version,
    /// The unique id of the new communicator. Only that of the group's rank 0 is used.
    id: [u8; 128],
}

impl RankInfo {
    const BYTES: usize = 16 + 1 + 4 + 128;

    fn encode(&self) -> Vec<u8> {
        let (wants_to_share, version) =
            ([self.wants_to_share.into()], self.version.0.to_le_bytes());
        [&self.gpu[..], &wants_to_share, &version, &self.id].concat()
    }

    fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        fn part<const N: usize>(bytes: &[u8]) -> [u8; N] {
            std::array::from_fn(|at| bytes[at])
        }
        Self {
            gpu: part(bytes),
            wants_to_share: bytes[16] != 0,
            version: Version(i32::from_le_bytes(part(&bytes[17..]))),
            id: part(&bytes[21..]),
        }
    }
}

/// A rank that has the libraries and a GPU.
struct Ready {
    api: Api,
    context: Arc<CudaContext>,
    info: RankInfo,
}

impl Settings {
    /// Starts NCCL for the ranks of `group`, which all call this together, with `side` as its side
    /// channel. If any cannot, all get an `InvalidConfig`, and the job goes on.
    pub(crate) fn start(&self, group: &Group, side: &Side) -> CommResult<Worker> {
        let Ready { api, context, info } = group.attempt_together(START, self.prepare(group))?;
        let all = group.agree_and_share("the start of NCCL", &info.encode())?;
        let all: Vec<_> = all.as_chunks().0.iter().map(RankInfo::decode).collect();
        check_sharing(group, &all)?;
        let id = ncclUniqueId { internal: all[0].id.map(|byte| byte as _) };

        let ((batches, queue), (report, started)) = (unbounded(), bounded(1));
        let ((go_ahead, until_go_ahead), (alive, ended)) = (bounded::<Side>(1), bounded::<()>(0));
        let (own_context, timeout) = (context.clone(), self.timeout);
        let (members, rank) = (group.members().to_vec(), group.rank());
        let is_busy = Arc::<AtomicBool>::default();
        let in_flight = InFlight::new(is_busy.clone());
        // The thread gets the side channel only once all have started. If it hangs in NCCL before
        // that, it is left behind with nothing that keeps the rank in the job.
        let serve = move || {
            let _alive = alive;
            let mut session = match Session::new(api, &own_context, &members, members[rank]) {
                Ok(session) => session,
                Err(error) => return drop(report.send(Err(error.to_string()))),
            };
            let is_cancelled =
                || matches!(until_go_ahead.try_recv(), Err(TryRecvError::Disconnected));
            report.send(session.connect(id, timeout, is_cancelled).map_err(reason)).ok();
            match until_go_ahead.recv() {
                Ok(side) => worker::serve(session, side, queue, in_flight),
                Err(_) => drop(session.close(false)),
            }
        };
        let thread = thread::Builder::new().name(format!("comm-nccl-{rank}")).spawn(serve);
        let thread = thread.map(|thread| thread.thread().id());
        let worker = thread
            .map(|thread| Worker::new(side.clone(), context, batches, thread, ended, is_busy));

        // This is bound again so that it is dropped before the worker. An early return then cancels
        // the start before it waits for the worker's thread.
        let go_ahead = go_ahead;
        group.attempt_together(START, worker.as_ref().map(drop))?;
        await_all(group, &started, timeout.saturating_add(Duration::from_secs(1)))?;
        go_ahead.send(side.clone()).ok();
        worker.map_err(|error| CommError::InvalidConfig(error.to_string()))
    }

    fn prepare(&self, group: &Group) -> Result<Ready, String> {
        let (found, hosts, rank) = (self.load()?, group.hosts(), group.rank());
        let on_host = hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
        let ordinal = self.device.unwrap_or(on_host % found.gpus);
        if ordinal >= found.gpus {
            return Err(format!("there is no GPU {ordinal} among the {} that it sees", found.gpus));
        }
        let unusable = |error| format!("GPU {ordinal} is unusable: {error}");
        let context = CudaContext::new(ordinal).map_err(unusable)?;
        let id = (rank == 0).then(|| found.api.unique_id()).transpose()?;
        let mut gpu = context.uuid().map_err(unusable)?.bytes.map(|byte| byte as u8);
        // To NCCL, ranks that give different names for their host never share a GPU.
        let host = env::var_os("NCCL_HOSTID").unwrap_or_default();
        let host = BuildHasherDefault::<DefaultHasher>::new().hash_one(host).to_le_bytes();
        gpu.iter_mut().zip(host).for_each(|(byte, mask)| *byte ^= mask);
        let info = RankInfo {
            gpu,
            wants_to_share: env::var_os(SHARING).is_some_and(|value| value == "1"),
            version: found.version,
            id: id.map_or([0; 128], |id| id.internal.map(|byte| byte as u8)),
        };
        Ok(Ready { api: found.api, context, info })
    }
}

fn reason(error: CommError) -> String {
    match error {
        CommError::Aborted { reason, .. } => reason,
        other => other.to_string(),
    }
}

/// Waits until every rank has started, or one has failed. NCCL would keep the others waiting for
/// that one until the timeout, so they ask each other in rounds.
fn await_all(
    group: &Group,
    started: &Receiver<Result<(), String>>,
    longest: Duration,
) -> CommResult<()> {
    let (start, mut outcome) = (Instant::now(), None);
    loop {
        outcome = outcome.or_else(|| match started.recv_timeout(ROUND) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) if start.elapsed() < longest => None,
            Err(RecvTimeoutError::Timeout) => Some(Err("NCCL hangs as it starts".into())),
            Err(RecvTimeoutError::Disconnected) => Some(Err("its thread panicked".into())),
        });
        group.attempt_together(START, outcome.clone().unwrap_or(Ok(())))?;
        let done = group.agree_and_share("the wait for NCCL", &[outcome.is_some().into()])?;
        if done.iter().all(|&done| done != 0) {
            return Ok(());
        }
    }
}

/// Refuses ranks with the same GPU, unless every rank's NCCL can allow that and is told to.
fn check_sharing(group: &Group, all: &[RankInfo]) -> CommResult<()> {
    let (mut users, ranks) = (HashMap::new(), || group.members().iter().zip(all));
    let shared = ranks().find_map(|(rank, own)| Some((users.insert(own.gpu, rank)?, rank)));
    let Some((first, second)) = shared else { return Ok(()) };
    let too_old = ranks().find(|(_, own)| own.version < SHARING_SINCE);
    let why = match too_old {
        _ if !all.iter().all(|own| own.wants_to_share) => "NCCL needs one for each rank".into(),
        Some((rank, RankInfo { version, .. })) => {
            format!("{SHARING} needs NCCL {SHARING_SINCE} or later, and rank {rank} has {version}")
        }
        None => return Ok(()),
    };
    Err(CommError::InvalidConfig(format!("ranks {first} and {second} have the same GPU: {why}")))
}
