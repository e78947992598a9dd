use std::{path::PathBuf, time::Duration};

use comm_core::{CommError, CommResult, Communicator, Group, transport::Side};

use crate::{
    NcclComm,
    on_demand::OnDemand,
    settings::{Installation, Settings},
    transport::Nccl,
};

/// Settings for an [`NcclComm`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NcclBuilder {
    settings: Settings,
}

impl NcclBuilder {
    /// The number of this rank's GPU. By default the ranks of a host take its visible GPUs in turn.
    pub fn device(mut self, ordinal: usize) -> Self {
        self.settings.device = Some(ordinal);
        self
    }

    /// The path of NCCL, 2.18 or later. The default is the variable `COMM_NCCL_LIBRARY`, or else
    /// `libnccl.so.2` wherever the system finds it.
    pub fn library(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.library = Some(path.into().into());
        self
    }

    /// The longest wait for NCCL to start. The default is five minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Says which NCCL and how many GPUs this process sees, or all that is missing and what to do.
    pub fn probe(&self) -> CommResult<String> {
        let Installation { version, gpus, .. } =
            self.settings.load().map_err(CommError::InvalidConfig)?;
        Ok(format!("NCCL {version}; GPUs: {gpus}"))
    }

    /// A group of the ranks of `side`, which all call this together: processes, or threads with a
    /// GPU each.
    ///
    /// If a rank lacks the libraries or a GPU, or NCCL fails to start on it, every rank gets an
    /// [`InvalidConfig`](CommError::InvalidConfig), and `side` is still good. So it does if two
    /// ranks have the same GPU, unless they have NCCL 2.30 or later and
    /// `NCCL_MULTI_RANK_GPU_ENABLE=1`.
    pub fn over(self, side: &dyn Communicator) -> CommResult<NcclComm> {
        let side = Side::new(side.group());
        let worker = self.settings.start(side.group(), &side)?;
        let context = worker.context().clone();
        Ok(NcclComm {
            group: side.cover(Nccl::started(side.clone(), worker)),
            context,
            comm_id: None,
        })
    }

    /// A [duplicate](Group::duplicate) of `side` that loads nothing until it, or a group made from
    /// it, is [prepared](Group::prepare_to_carry) for a [`DeviceBuffer`](crate::DeviceBuffer). NCCL
    /// then starts for that group's ranks, each on the GPU of its buffer. If it cannot, they all go
    /// on without it, and a `tracing` warning says why.
    pub fn on_demand(self, side: &dyn Communicator) -> Group {
        let side = Side::new(side.group());
        side.cover(Nccl::on_demand(side.clone(), OnDemand::new(self.settings)))
    }
}
