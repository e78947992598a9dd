//! NCCL's own collectives and subgroups.
//!
//! Each is posted as a receive whose "memory" is a [`NativeCall`]. This way it runs in order with
//! the rank's other transfers, and is waited for like them.

use std::sync::Arc;

use comm_core::{
    Batch, Collectives, CommError, CommResult, Communicator, Descriptor, ElementType, Landing,
    Memory, Message, Reduction, Request,
};
use cudarc::{
    driver::CudaSlice,
    nccl::sys::{ncclDataType_t, ncclRedOp_t},
};

use crate::{DeviceBuffer, DeviceElement, NcclComm, calls::not_returned};

pub(crate) struct NativeCall {
    /// Names the NCCL communicator, as in [`NcclComm`].
    pub(crate) comm_id: Option<u64>,
    pub(crate) task: Task,
}

pub(crate) enum Task {
    /// `block` is the byte offset of this rank's block, and `count` what NCCL is to be told.
    Collective {
        buffer: DeviceBuffer,
        operation: Operation,
        element: ncclDataType_t,
        count: usize,
        block: usize,
    },
    Split {
        colour: usize,
        key: usize,
        comm_id: u64,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Broadcast { root: usize },
    AllGather,
    Reduce { op: ncclRedOp_t, root: usize },
    AllReduce(ncclRedOp_t),
    ReduceScatter(ncclRedOp_t),
}

impl Memory for NativeCall {
    fn size(&self) -> usize {
        match &self.task {
            Task::Collective { buffer, .. } => buffer.size(),
            Task::Split { .. } => 0,
        }
    }
}

/// Collectives on device buffers, in place. Every rank of the group makes the same calls in the
/// same order. A call returns once all ranks have made it and it is known to be the same; its
/// request gives the buffer back. Bad arguments end the job.
///
/// The order of NCCL's sums is its own, so their bits may differ from those of [`Collectives`].
impl NcclComm {
    /// Gives every rank the values of `root`.
    pub fn broadcast_device<T: DeviceElement>(
        &self,
        buffer: CudaSlice<T>,
        root: usize,
    ) -> Request<CudaSlice<T>> {
        self.collective(
            buffer,
            format!("a broadcast from rank {root}"),
            Ok(Operation::Broadcast { root }),
        )
    }

    /// The buffer is an equal block for each rank in turn. Each rank fills its own, and gets the
    /// rest.
    pub fn all_gather_device<T: DeviceElement>(
        &self,
        buffer: CudaSlice<T>,
    ) -> Request<CudaSlice<T>> {
        self.collective(buffer, "an all-gather".into(), Ok(Operation::AllGather))
    }

    /// Replaces the values of `root` by the reduction over all ranks.
    pub fn reduce_device<T: DeviceElement>(
        &self,
        buffer: CudaSlice<T>,
        reduction: Reduction,
        root: usize,
    ) -> Request<CudaSlice<T>> {
        let operation = operator(reduction, T::TYPE).map(|op| Operation::Reduce { op, root });
        self.collective(buffer, format!("a reduce ({reduction:?}) to rank {root}"), operation)
    }

    /// Replaces every rank's values by the reduction over all ranks.
    pub fn all_reduce_device<T: DeviceElement>(
        &self,
        buffer: CudaSlice<T>,
        reduction: Reduction,
    ) -> Request<CudaSlice<T>> {
        let operation = operator(reduction, T::TYPE).map(Operation::AllReduce);
        self.collective(buffer, format!("an all-reduce ({reduction:?})"), operation)
    }

    /// The buffer is an equal block for each rank in turn. Replaces this rank's own block by its
    /// reduction over all ranks.
    pub fn reduce_scatter_device<T: DeviceElement>(
        &self,
        buffer: CudaSlice<T>,
        reduction: Reduction,
    ) -> Request<CudaSlice<T>> {
        let operation = operator(reduction, T::TYPE).map(Operation::ReduceScatter);
        self.collective(buffer, format!("a reduce-scatter ({reduction:?})"), operation)
    }

    /// [`split`](Collectives::split), with an NCCL communicator for the subgroup's collectives.
    /// That lasts until the rank leaves the job.
    pub fn subgroup(&self, colour: u64, key: i64) -> CommResult<Self> {
        self.agree("an NCCL subgroup")?;
        let group = self.split(colour, key)?;
        let task =
            Task::Split { colour: group.members()[0], key: group.rank(), comm_id: group.id() };
        self.post_task(task, |_| Ok(())).wait()?;
        Ok(Self { comm_id: Some(group.id()), group, context: self.context.clone() })
    }

    fn collective<T: DeviceElement>(
        &self,
        buffer: CudaSlice<T>,
        name: String,
        operation: CommResult<Operation>,
    ) -> Request<CudaSlice<T>> {
        let (length, ranks) = (buffer.len(), self.world_size());
        let task = || {
            self.check_device(&buffer)?;
            let (operation, refuse) = (operation?, |text| Err(CommError::InvalidConfig(text)));
            let (count, block) = match operation {
                Operation::Broadcast { root } | Operation::Reduce { root, .. } if root >= ranks => {
                    return refuse(format!("there is no rank {root} in a group of {ranks}"));
                }
                Operation::AllGather | Operation::ReduceScatter(_) if length % ranks != 0 => {
                    return refuse(format!("{length} values are not {ranks} equal blocks"));
                }
                Operation::AllGather | Operation::ReduceScatter(_) => {
                    (length / ranks, length / ranks * self.rank() * size_of::<T>())
                }
                _ => (length, 0),
            };
            // Types that NCCL does not know are never reduced, only copied, so they can travel as
            // bytes.
            let bytes = (ncclDataType_t::ncclUint8, count * size_of::<T>());
            let (element, count) = data_type(T::TYPE).map_or(bytes, |element| (element, count));
            self.agree(&format!("{name} of {length} {} in device memory", T::TYPE))?;
            Ok(Task::Collective {
                buffer: DeviceBuffer::new(buffer),
                operation,
                element,
                count,
                block,
            })
        };
        let finish = |mut received: Vec<Message>| {
            match received.pop().and_then(Message::into_memory).and_then(Arc::into_inner) {
                Some(NativeCall { task: Task::Collective { buffer, .. }, .. }) => {
                    buffer.into_slice()
                }
                _ => None,
            }
            .ok_or_else(not_returned)
        };
        task().map_or_else(
            |error| Request::refused(self.group.fail(error)),
            |task| self.post_task(task, finish),
        )
    }

    fn post_task<R>(&self, task: Task, finish: fn(Vec<Message>) -> CommResult<R>) -> Request<R> {
        let call = NativeCall { comm_id: self.comm_id, task };
        let nothing = Descriptor::new(ElementType::U8, [0]);
        match nothing.and_then(|descriptor| Landing::new(descriptor, call, [])) {
            Ok(landing) => {
                let batch = Batch::new().about("its part of an NCCL collective");
                self.group.start(batch.recv_into(self.rank(), landing), finish)
            }
            Err(error) => Request::refused(self.group.fail(error)),
        }
    }
}

fn data_type(element: ElementType) -> Option<ncclDataType_t> {
    use ncclDataType_t::*;
    Some(match element {
        ElementType::I8 => ncclInt8,
        ElementType::U8 => ncclUint8,
        ElementType::I32 => ncclInt32,
        ElementType::U32 => ncclUint32,
        ElementType::I64 => ncclInt64,
        ElementType::U64 => ncclUint64,
        ElementType::F16 => ncclFloat16,
        ElementType::BF16 => ncclBfloat16,
        ElementType::F32 => ncclFloat32,
        ElementType::F64 => ncclFloat64,
        _ => return None,
    })
}

fn operator(reduction: Reduction, element: ElementType) -> CommResult<ncclRedOp_t> {
    use ElementType::{BF16, F16, F32, F64};
    let operator = match reduction {
        Reduction::Sum => Some(ncclRedOp_t::ncclSum),
        Reduction::Product => Some(ncclRedOp_t::ncclProd),
        Reduction::Min => Some(ncclRedOp_t::ncclMin),
        Reduction::Max => Some(ncclRedOp_t::ncclMax),
        // NCCL's average of integers divides a sum that may have wrapped.
        Reduction::Mean if matches!(element, F16 | BF16 | F32 | F64) => Some(ncclRedOp_t::ncclAvg),
        _ => None,
    };
    let refusal =
        || CommError::InvalidConfig(format!("the nccl backend has no {reduction:?} of {element}"));
    data_type(element).and(operator).ok_or_else(refusal)
}
