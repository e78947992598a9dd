//! The CPU, with the tensors of Burn's Flex backend.

use burn::{
    backend::{
        BackendTensor, DispatchKindConversion, DispatchTensor, Flex,
        flex::{FlexTensor, Layout},
        ops::FloatTensorOps,
    },
    tensor::{Bytes, DType},
};
use comm_core::ElementType;

use super::{Drive, Processor, Reserves};
use crate::{
    Dimensions, Error, Rates, Result,
    error::zeroed,
    executor::{Depot, Spares},
    kernel::{
        Goal, Outputs, Precision, Rows, Task, Upstream, Wanted,
        cpu::{self, Backward, Cpu, Forward},
    },
    tensor,
};

#[derive(Clone, Copy)]
pub(crate) struct Host;

impl Depot<Bytes> for Host {
    fn allocate(&self, bytes: usize) -> Result<Bytes> {
        Ok(Bytes::from_elems(zeroed::<f32>(&[bytes.div_ceil(4).max(1)])?))
    }
}

fn primitive(name: &str, tensor: DispatchTensor) -> Result<FlexTensor> {
    match <DispatchTensor as DispatchKindConversion<Flex>>::try_into_backend(tensor) {
        Ok(BackendTensor::Float(tensor) | BackendTensor::Bool(tensor)) => Ok(tensor),
        _ => Err(Error::Unsupported(format!(
            "{name} is on a device that this build has no kernel for: use Flex (the CPU), or a GPU \
             with the feature `wgpu` or `cuda` of ring-attention"
        ))),
    }
}

/// The tensor's own memory if it is contiguous, else a copy.
fn dense(tensor: FlexTensor) -> Rows<Bytes> {
    let dense = if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() };
    let empty = dense.layout().num_elements() == 0;
    let offset = if empty { 0 } else { dense.layout().start_offset() * dense.dtype().size() };
    Rows { memory: dense.data_arc(), offset }
}

impl Processor for Host {
    type Storage = Bytes;

    fn rates(&self) -> Rates {
        Rates::CPU
    }

    fn words(&self) -> &'static str {
        ""
    }

    fn spares<'a>(&self, reserves: &'a mut Reserves) -> &'a mut Spares<Bytes> {
        &mut reserves.host
    }

    fn precision(&self, name: &str, dtype: DType) -> Result<Precision> {
        tensor::precision(name, dtype)
    }

    fn rows(&self, name: &str, tensor: DispatchTensor, of: Precision) -> Result<Rows<Bytes>> {
        Ok(dense(Flex::float_cast(primitive(name, tensor)?, tensor::dtype(of).into())))
    }

    fn flags(&self, name: &str, tensor: DispatchTensor) -> Result<(Rows<Bytes>, ElementType)> {
        Ok((dense(primitive(name, tensor)?), ElementType::U8))
    }

    fn tensor(
        &self,
        (rows, precision): (Rows<Bytes>, Precision),
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor> {
        let layout = Layout::contiguous(shape.to_vec().into());
        let tensor = FlexTensor::from_arc(rows.memory, layout, tensor::dtype(precision));
        let tensor = Flex::float_cast(tensor, dtype.into());
        Ok(<DispatchTensor as DispatchKindConversion<Flex>>::from_backend(BackendTensor::Float(
            tensor,
        )))
    }

    fn zeros(&self, shape: &[usize], precision: Precision) -> Result<Bytes> {
        cpu::zeros(shape, precision)
    }

    fn forward(
        &self,
        cpu: &mut Cpu,
        Task { dims, precision, q, options }: Task<Bytes>,
        goal: Goal,
        drive: Drive<Bytes>,
    ) -> Result<(Outputs<Bytes>, &'static str)> {
        let (call, name) = (cpu::Call::new(cpu, dims, precision, q, options)?, cpu.isa.name());
        let mut kernel = Forward::new(cpu, call, goal)?;
        drive(&mut kernel)?;
        Ok((kernel.into_outputs(), name))
    }

    fn conclude(
        &self,
        partials: Bytes,
        dims: &Dimensions,
        precision: Precision,
        sinks: Option<&[f32]>,
    ) -> Result<Outputs<Bytes>> {
        cpu::conclude(partials, dims, precision, sinks)
    }

    fn backward(
        &self,
        cpu: &mut Cpu,
        Task { dims, precision, q, options }: Task<Bytes>,
        upstream: Upstream<Bytes>,
        wanted: (Wanted, Precision),
        drive: Drive<Bytes>,
    ) -> Result<[Option<Bytes>; 5]> {
        let call = cpu::Call::new(cpu, dims, precision, q, options)?;
        let mut kernel = Backward::new(cpu, call, &upstream, wanted)?;
        drive(&mut kernel)?;
        kernel.into_results()
    }
}
