//! Starting NCCL only when a group first has GPU memory to move.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use comm_core::{
    CommError, CommResult, Communicator, Group, Memory,
    transport::{Side, Stream},
};

use crate::{DeviceBuffer, posting::Worker, settings::Settings};

pub(crate) struct OnDemand {
    settings: Settings,
    /// The attempt that serves each group which has been prepared, by the group's id.
    starts: Mutex<HashMap<u64, Arc<Start>>>,
}

/// One attempt to start NCCL, which all groups of the same ranks share.
struct Start {
    /// The id of the group that made the attempt.
    id: u64,
    members: Vec<usize>,
    /// `None` if the ranks agreed to go on without.
    worker: Option<Arc<Worker>>,
}

impl OnDemand {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, starts: Mutex::default() }
    }

    fn starts(&self) -> MutexGuard<'_, HashMap<u64, Arc<Start>>> {
        self.starts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The worker for a group's messages.
    pub(crate) fn worker(&self, stream: Stream) -> Option<Arc<Worker>> {
        self.starts().get(&stream.0)?.worker.clone()
    }

    pub(crate) fn carries(&self, memory: &dyn Memory) -> bool {
        self.starts().values().flat_map(|start| &start.worker).any(|worker| worker.carries(memory))
    }

    /// For [`Transport::prepare_to_carry`](comm_core::transport::Transport::prepare_to_carry).
    pub(crate) fn prepare(
        &self,
        group: &Group,
        side: &Side,
        memory: &dyn Memory,
    ) -> CommResult<bool> {
        let Some(slice) = DeviceBuffer::of(memory) else { return Ok(memory.host().is_some()) };
        if !self.starts().contains_key(&group.id()) {
            let start = match self.earlier_start(group)? {
                Some(start) => start,
                None => self.start(group, side, slice.cuda_stream().context().ordinal())?,
            };
            self.starts().insert(group.id(), start);
        }
        Ok(self.worker(Stream(group.id())).is_some_and(|worker| worker.carries(memory)))
    }

    /// The attempt that another group of the same ranks has made, if every rank finds the same one.
    fn earlier_start(&self, group: &Group) -> CommResult<Option<Arc<Start>>> {
        let same_ranks = |start: &&Arc<Start>| start.members == group.members();
        let own = self.starts().values().filter(same_ranks).min_by_key(|start| start.id).cloned();
        let id = own.as_ref().map_or(group.id(), |start| start.id).to_le_bytes();
        let ids = group.agree_and_share("a first call on CUDA memory", &id)?;
        Ok(own.filter(|_| ids.chunks(id.len()).all(|other| other == id)))
    }

    fn start(&self, group: &Group, side: &Side, gpu: usize) -> CommResult<Arc<Start>> {
        let settings = Settings { device: Some(gpu), ..self.settings.clone() };
        let worker = match settings.start(group, side) {
            Err(CommError::InvalidConfig(reason)) if group.check().is_ok() => {
                // All ranks have the same reason, so one warning will do.
                if group.rank() == 0 {
                    tracing::warn!("going on without NCCL, through host memory: {reason}");
                }
                None
            }
            started => Some(Arc::new(started?)),
        };
        Ok(Arc::new(Start { id: group.id(), members: group.members().to_vec(), worker }))
    }
}
