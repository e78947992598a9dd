use std::{
    collections::HashMap, env, ffi::OsString, path::PathBuf, sync::Arc, thread, time::Duration,
};

use comm_core::{CommError, CommResult, Communicator, Group, transport::Side};
use cudarc::{driver::CudaContext, nccl::sys::ncclUniqueId};

use crate::{
    NcclComm,
    api::Api,
    session::Session,
    transport::Nccl,
    worker::{self, gave_up},
};

/// Settings for an [`NcclComm`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NcclBuilder {
    device: Option<usize>,
    library: Option<OsString>,
    timeout: Duration,
}

impl Default for NcclBuilder {
    fn default() -> Self {
        let library = env::var_os("COMM_NCCL_LIBRARY").filter(|path| !path.is_empty());
        Self { device: None, library, timeout: Duration::from_secs(300) }
    }
}

impl NcclBuilder {
    /// The number of this rank's GPU. By default the ranks of a host take its visible GPUs in turn.
    pub fn device(mut self, ordinal: usize) -> Self {
        self.device = Some(ordinal);
        self
    }

    /// The path of NCCL, 2.18 or later. The default is the variable `COMM_NCCL_LIBRARY`, or else
    /// `libnccl.so.2` wherever the system finds it.
    pub fn library(mut self, path: impl Into<PathBuf>) -> Self {
        self.library = Some(path.into().into());
        self
    }

    /// The longest wait for NCCL to start. The default is five minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Says which NCCL and how many GPUs this process sees, or all that is missing and what to do.
    pub fn probe(&self) -> CommResult<String> {
        let (_, version, gpus) = self.load().map_err(CommError::InvalidConfig)?;
        Ok(format!("NCCL {version}; GPUs: {gpus}"))
    }

    /// A group of the ranks of `side`, which all call this together: processes, or threads with a GPU
    /// each.
    ///
    /// If a rank lacks the libraries or a GPU, every rank gets an
    /// [`InvalidConfig`](CommError::InvalidConfig), and `side` is still good. So it does if two ranks
    /// have the same GPU, unless `NCCL_MULTI_RANK_GPU_ENABLE=1` allows that, as it does from NCCL 2.30.
    pub fn over(self, side: &dyn Communicator) -> CommResult<NcclComm> {
        let group = side.group();
        let (api, context, card) = group.attempt_together("start NCCL", self.prepare(group))?;
        let cards = group.agree_and_share("the start of NCCL", card.as_flattened())?;
        let cards = cards.as_chunks().0.as_chunks().0;
        check_gpus_differ(group, cards)?;
        let id = ncclUniqueId { internal: cards[0][1].map(|byte: u8| byte as _) };

        let side = Side::new(group);
        let ((jobs, queue), (report, started)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::bounded(1));
        let (alive, ended) = crossbeam_channel::bounded::<()>(0);
        let (own_side, own_context) = (side.clone(), context.clone());
        let serve = move || {
            let (_alive, side) = (alive, own_side);
            let mut session =
                Session::new(api, &own_context, side.group()).map_err(|e| gave_up(&side, e));
            let connected =
                session.as_mut().map_err(|e| e.clone()).and_then(|s| s.connect(id, self.timeout));
            report.send(connected.map_err(|error| side.group().fail(error))).ok();
            session
                .into_iter()
                .zip([(side, queue)])
                .for_each(|(s, (side, queue))| worker::serve(s, side, queue));
        };
        let thread =
            thread::Builder::new().name(format!("comm-nccl-{}", group.rank())).spawn(serve);
        let thread = thread.map_err(|error| group.fail(gave_up(&side, error)))?;
        let transport =
            Nccl::new(side.clone(), context.clone(), jobs, (thread.thread().id(), ended));

        let late = |_| Err(group.fail(gave_up(&side, "NCCL hangs as it starts")));
        started
            .recv_timeout(self.timeout.saturating_add(Duration::from_secs(1)))
            .unwrap_or_else(late)?;
        Ok(NcclComm { group: side.cover(transport), context, clique: None })
    }

    fn load(&self) -> Result<(Api, String, usize), String> {
        match (gpus(), Api::load(self.library.as_deref())) {
            (Ok(gpus), Ok((api, version))) => Ok((api, version, gpus)),
            (gpus, api) => {
                Err(gpus.err().into_iter().chain(api.err()).collect::<Vec<_>>().join("; "))
            }
        }
    }

    /// Also returns this rank's card: its GPU's identity, and on rank 0 the id of the job.
    fn prepare(&self, group: &Group) -> Result<(Api, Arc<CudaContext>, Card), String> {
        let ((api, _, gpus), hosts, rank) = (self.load()?, group.hosts(), group.rank());
        let on_host = hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
        let ordinal = self.device.unwrap_or(on_host % gpus);
        if ordinal >= gpus {
            return Err(format!("there is no GPU {ordinal} among the {gpus} that it sees"));
        }
        let unusable = |error| format!("GPU {ordinal} is unusable: {error}");
        let context = CudaContext::new(ordinal).map_err(unusable)?;
        let mut card = [[0; 128]; 2];
        card[0][..16]
            .copy_from_slice(&context.uuid().map_err(unusable)?.bytes.map(|byte| byte as u8));
        card[0][16] =
            env::var_os("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value == "1").into();
        if rank == 0 {
            card[1] = api.unique_id()?.internal.map(|byte| byte as u8);
        }
        Ok((api, context, card))
    }
}

/// A GPU's UUID and then whether it may be shared; and an `ncclUniqueId`.
type Card = [[u8; 128]; 2];

fn check_gpus_differ(group: &Group, cards: &[Card]) -> CommResult<()> {
    let (mut users, may_share) = (HashMap::new(), cards.iter().all(|card| card[0][16] == 1));
    for (&rank, card) in group.members().iter().zip(cards) {
        if let Some(other) = users.insert(&card[0][..16], rank).filter(|_| !may_share) {
            let text =
                format!("ranks {other} and {rank} have the same GPU: NCCL needs one for each rank");
            return Err(CommError::InvalidConfig(text));
        }
    }
    Ok(())
}

#[allow(unsafe_code)]
fn gpus() -> Result<usize, String> {
    // SAFETY: it only tries to load the driver. Without this look, cudarc would panic.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(
            "the CUDA driver (libcuda.so.1) does not load: install NVIDIA's driver, or give \
                    the container its GPUs"
                .into(),
        );
    }
    match CudaContext::device_count() {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) => Err("the CUDA driver sees no GPU: check CUDA_VISIBLE_DEVICES".into()),
        Err(error) => Err(format!("the CUDA driver sees no GPU ({error}): check nvidia-smi")),
    }
}
