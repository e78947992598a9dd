//! The collectives that keep a model's replicas alike. They are ordered among the calls of attention.

use half::{bf16, f16};
use pyo3::prelude::*;
use ring_attention_engine::{
    ElementType, Error, Rank, Result,
    comm_core::{Collectives, Communicator, Reduction},
    support,
};
use twox_hash::XxHash64;

use crate::{errors::raise, tensor::Tensor};

pub(crate) fn lend(tensors: &[Bound<PyAny>]) -> Result<Vec<Tensor>> {
    tensors.iter().map(|tensor| Tensor::new("a tensor", tensor)).collect()
}

/// A hash of the bytes of a contiguous tensor.
#[pyfunction]
pub(crate) fn fingerprint(py: Python, tensor: Bound<PyAny>) -> PyResult<u64> {
    let tensor = Tensor::new("a tensor", &tensor).map_err(raise)?;
    py.detach(|| tensor.values().map(|bytes| XxHash64::oneshot(0, bytes))).map_err(raise)
}

fn signature(intent: &str, tensors: &[Tensor]) -> Result<String> {
    let shapes: Vec<_> = tensors.iter().map(|tensor| (tensor.dtype, &tensor.shape)).collect();
    Ok(format!("{intent} ({} tensors, shapes {})", shapes.len(), support::fingerprint(&shapes)))
}

pub(crate) fn all_gather(rank: &Rank, intent: &str, data: &[u8]) -> Result<Vec<Vec<u8>>> {
    rank.collective(Ok(intent), |_, group| Ok(group.all_gather(data.to_vec())?))
}

pub(crate) fn all_reduce(
    rank: &Rank,
    intent: &str,
    tensors: &mut [Tensor],
    mean: bool,
) -> Result<()> {
    let how = if mean { Reduction::Mean } else { Reduction::Sum };
    rank.collective(signature(intent, tensors), |_, group| {
        for tensor in tensors {
            match tensor.dtype {
                ElementType::F32 => group.all_reduce::<f32>(tensor.values_mut()?, how)?,
                ElementType::F64 => group.all_reduce::<f64>(tensor.values_mut()?, how)?,
                ElementType::F16 => group.all_reduce::<f16>(tensor.values_mut()?, how)?,
                ElementType::BF16 => group.all_reduce::<bf16>(tensor.values_mut()?, how)?,
                dtype => return Err(Error::Unsupported(format!("{intent} cannot be in {dtype}"))),
            }
        }
        Ok(())
    })
}

pub(crate) fn broadcast(rank: &Rank, intent: &str, tensors: &mut [Tensor]) -> Result<()> {
    /// A large tensor goes in pieces, so that no rank holds a second copy of it.
    const PIECE: usize = 16 << 20;
    rank.collective(signature(intent, tensors), |_, group| {
        for tensor in tensors {
            for piece in tensor.values_mut::<u8>()?.chunks_mut(PIECE) {
                let own = if group.rank() == 0 { piece.to_vec() } else { Vec::new() };
                let sent = group.broadcast(own, 0)?;
                support::require!(
                    sent.len() == piece.len(),
                    "rank 0 sent a tensor of another size"
                );
                piece.copy_from_slice(&sent);
            }
        }
        Ok(())
    })
}
