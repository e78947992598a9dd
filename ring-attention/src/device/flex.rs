//! The CPU, with the tensors of Burn's Flex backend.

use std::{
    borrow::{Borrow, BorrowMut},
    sync::Arc,
};

use burn::{
    backend::{
        BackendTensor, DispatchKindConversion, DispatchTensor, Flex, TensorMetadata,
        flex::{FlexTensor, Layout},
        ops::FloatTensorOps,
    },
    tensor::{Bytes, DType},
};
use comm_core::Memory;
use half::f16;
use ring_attention_engine::{
    Cpu, ElementType, Error, Result, Strided,
    support::{require, zeroed},
};

use super::{checks::element_type, lender::Lender};

#[derive(Clone)]
pub(crate) struct FlexMemory(Arc<Bytes>);

impl Borrow<[u8]> for FlexMemory {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// Only results are written, and those have no other holder yet.
impl BorrowMut<[u8]> for FlexMemory {
    fn borrow_mut(&mut self) -> &mut [u8] {
        Arc::<Bytes>::make_mut(&mut self.0)
    }
}

impl Lender for Cpu {
    type Shared = FlexMemory;

    fn lend(&self, name: &str, tensor: DispatchTensor) -> Result<Strided<FlexMemory>> {
        let (dtype, shape) = (element_type(name, tensor.dtype())?, tensor.shape().dims::<4>());
        let Ok(BackendTensor::Float(tensor) | BackendTensor::Bool(tensor)) =
            <DispatchTensor as DispatchKindConversion<Flex>>::try_into_backend(tensor)
        else {
            return Err(Error::Unsupported(format!(
                "{name} is on a device that this build has no kernel for: use Flex (the CPU), or a GPU \
                 with the feature `wgpu` or `cuda` of ring-attention"
            )));
        };
        let strides = tensor.layout().strides();
        let in_place =
            strides.iter().all(|&stride| stride >= 0) && (strides[3] == 1 || shape[3] == 1);
        let tensor = if in_place { tensor } else { tensor.to_contiguous() };
        let (memory, layout) = (tensor.data_arc(), tensor.layout());
        require!(memory.host().is_some(), "the memory of {name} cannot be read");
        let strides = std::array::from_fn(|axis| layout.strides()[axis].unsigned_abs());
        Ok(Strided::new(FlexMemory(memory), dtype, shape)
            .with_strides(strides)
            .with_offset(layout.start_offset()))
    }

    fn reserve(&self, dtype: ElementType, shape: [usize; 4]) -> Result<FlexMemory> {
        Ok(FlexMemory(Arc::new(match dtype.size() {
            2 => Bytes::from_elems(zeroed::<f16>(&shape)?),
            _ => Bytes::from_elems(zeroed::<f32>(&shape)?),
        })))
    }

    fn copy_of(&self, values: &[f32]) -> Result<FlexMemory> {
        Ok(FlexMemory(Arc::new(Bytes::from_elems(values.to_vec()))))
    }

    fn adopt(
        &self,
        memory: FlexMemory,
        held: DType,
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor> {
        let tensor =
            FlexTensor::from_arc(memory.0, Layout::contiguous(shape.to_vec().into()), held);
        let tensor = BackendTensor::Float(Flex::float_cast(tensor, dtype.into()));
        Ok(<DispatchTensor as DispatchKindConversion<Flex>>::from_backend(tensor))
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, Tensor};
    use ring_attention_engine::Rank;

    use super::*;

    #[test]
    fn transposed_sliced_and_expanded_tensors_are_not_copied() {
        let (rank, whole) =
            (Rank::builder().build().unwrap(), Tensor::<4>::ones([4, 9, 3, 8], &Device::flex()));
        let lend = |x: Tensor<4>| rank.cpu().lend("x", x.into_dispatch()).unwrap().into_memory().0;
        for view in [
            whole.clone().swap_dims(1, 2),
            whole.clone().narrow(0, 1, 2).narrow(3, 2, 4),
            whole.clone().narrow(2, 1, 1).expand([4, 9, 5, 8]),
        ] {
            assert!(Arc::ptr_eq(&lend(view), &lend(whole.clone())));
        }
        assert!(!Arc::ptr_eq(&lend(whole.clone().swap_dims(2, 3)), &lend(whole)));
    }
}
