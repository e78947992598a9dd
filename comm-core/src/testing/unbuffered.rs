use std::{
    any::{Any, TypeId},
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::{
    CommError, CommResult, Group, Landing, Limits, Memory,
    transport::{Incoming, Outgoing, Transfer, Transport},
};

/// Stands for memory on a device: [`Memory::host`] gives `None`. Only the transport of
/// [`unbuffered_groups`] can move it, and only a test's "kernel" should look inside.
#[derive(Debug)]
pub struct DeviceMemory<M>(pub M);

impl<M: Memory> Memory for DeviceMemory<M> {
    fn size(&self) -> usize {
        self.0.size()
    }
}

/// Groups of threads over a transport with NCCL's restrictions, to show that code fits them.
///
/// No send completes before its receive, a rank's batch starts only when its previous one is
/// complete, and device memory is received only into device memory. `M` is the type inside the
/// [`DeviceMemory`] that it carries.
pub fn unbuffered_groups<M: Memory>(ranks: usize, limits: Limits) -> Vec<Group> {
    let queues = (0..ranks).map(|_| VecDeque::new()).collect();
    let fabric = Arc::new(Mutex::new(Fabric { queues, failure: None, copy: copy::<M> }));
    let device_memory = TypeId::of::<DeviceMemory<M>>();
    let transport = |rank| Unbuffered { rank, ranks, device_memory, fabric: fabric.clone() };
    (0..ranks).map(|rank| Group::new(transport(rank), limits)).collect()
}

struct Unbuffered {
    rank: usize,
    ranks: usize,
    device_memory: TypeId,
    fabric: Arc<Mutex<Fabric>>,
}

struct Fabric {
    /// Each rank's batches, of which only the first runs.
    queues: Vec<VecDeque<Vec<Transfer>>>,
    failure: Option<CommError>,
    copy: fn(Outgoing, Incoming) -> CommResult<()>,
}

impl Fabric {
    /// Removes a send and its receive from batches that are running.
    fn take_pair(&mut self) -> Option<(Transfer, Transfer)> {
        let running = |rank: usize| self.queues[rank].front().into_iter().flatten().enumerate();
        let (from, send_at, to, receive_at) = (0..self.queues.len()).find_map(|from| {
            running(from).find_map(|(send_at, transfer)| {
                let Transfer::Send(send) = transfer else { return None };
                let (receive_at, _) = running(send.peer).find(|(_, other)| {
                    matches!(other, Transfer::Recv(r) if (r.peer, r.stream) == (from, send.stream))
                })?;
                Some((from, send_at, send.peer, receive_at))
            })
        })?;
        let send = self.queues[from][0].remove(send_at);
        let shifted = usize::from(from == to && send_at < receive_at);
        let receive = self.queues[to][0].remove(receive_at - shifted);
        for rank in [from, to] {
            self.queues[rank].retain(|batch| !batch.is_empty());
        }
        Some((send, receive))
    }

    fn run(&mut self) {
        while self.failure.is_none()
            && let Some((Transfer::Send(send), Transfer::Recv(receive))) = self.take_pair()
        {
            self.failure = (self.copy)(send, receive).err();
        }
        if self.failure.is_some() {
            self.queues.iter_mut().for_each(VecDeque::clear);
        }
    }
}

fn copy<M: Memory>(send: Outgoing, mut receive: Incoming) -> CommResult<()> {
    let Outgoing { mut message, done, .. } = send;
    receive.check(message.descriptor())?;
    if let Some(source) = (message.memory() as &dyn Any).downcast_ref::<DeviceMemory<M>>() {
        let fill = |mut landing: Landing| {
            let (target, spans) = landing.target();
            let target = (target as &mut dyn Any).downcast_mut::<DeviceMemory<M>>()?;
            message.spans.copy(source.0.host()?, spans, target.0.host_mut()?).ok()?;
            Some(landing.filled())
        };
        message = receive.take_landing().and_then(fill).ok_or_else(|| {
            CommError::InvalidConfig("device memory must be received into device memory".into())
        })?;
    }
    receive.deliver(message)?;
    done.sent();
    Ok(())
}

impl Unbuffered {
    fn fabric(&self) -> MutexGuard<'_, Fabric> {
        self.fabric.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Transport for Unbuffered {
    fn name(&self) -> &'static str {
        "unbuffered"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.ranks
    }

    fn post(&self, batch: Vec<Transfer>) {
        let mut fabric = self.fabric();
        fabric.queues[self.rank].push_back(batch);
        fabric.run();
    }

    fn abort(&self, error: CommError) {
        let mut fabric = self.fabric();
        fabric.failure.get_or_insert(error);
        fabric.run();
    }

    fn failure(&self) -> Option<CommError> {
        self.fabric().failure.clone()
    }

    fn carries(&self, memory: &dyn Memory) -> bool {
        memory.host().is_some() || (memory as &dyn Any).type_id() == self.device_memory
    }
}
