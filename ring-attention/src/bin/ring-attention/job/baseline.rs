//! A job that Burn's own attention computes, to compare with.

use std::{collections::BTreeMap, fmt};

use burn::{
    backend::{Backend, DTypeUsage, Dispatch},
    tensor::{DType, Device, Tensor, TensorData, module::attention, ops::AttentionModuleOptions},
};
use ring_attention_engine::{Attention, Dimensions, Strategy, comm_core::Memory};

use super::results::{Computed, Job, Ran, Results};
use crate::{
    array::{Array, Scalar},
    device::Processor,
    failure::{Failure, Result, require},
    flags::JobFlags,
    order::Order,
    problem::{Operand, Positions, Problem, Source, Spec},
};

/// With gradients Burn holds about so many f32 arrays of all the scores at once.
const SCORE_ARRAYS: f64 = 6.0;
/// The loss and its gradient take about so many f32 arrays like the output.
const LOSS_ARRAYS: f64 = 3.0;

pub(crate) struct Baseline<'a> {
    problem: &'a Problem,
    device: Device,
    tensors: BTreeMap<Operand, Tensor<4>>,
}

impl<'a> Baseline<'a> {
    /// Refuses what Burn's attention cannot do.
    pub(crate) fn admit(problem: &Problem, ranks: usize) -> Result<()> {
        let flags = &problem.flags;
        for (given, what) in [
            (ranks > 1, "more than one rank"),
            (flags.window_left.or(flags.window_right).is_some(), "a window"),
            (problem.masks.cu_seqlens.is_some(), "documents"),
            (flags.chunks.is_some(), "--chunks"),
            (flags.prefix_lm.is_some(), "--prefix-lm"),
            (problem.masks.bidirectional.is_some(), "--bidirectional"),
            (problem.masks.patterns.is_some(), "a shared prefix or a random mask"),
            (problem.has(Operand::AlibiSlopes), "--alibi"),
            (problem.has(Operand::Sinks), "--sinks"),
            (flags.dropout > 0.0, "--dropout"),
        ] {
            require!(!given, "--baseline is Burn's own attention, which does not take {what}");
        }
        Ok(())
    }

    /// The memory that Burn's attention takes besides the job's tensors.
    pub(crate) fn bytes(problem: &Problem) -> f64 {
        let in_f32 = |shape| Spec { shape, dtype: Scalar::F32 }.bytes();
        let Dimensions { batch, heads, keys, head_dim, value_dim, .. } = problem.dims;
        let repeated = in_f32([batch, heads, keys, head_dim + value_dim]);
        let (scores, out) =
            (problem.full_shape(Operand::Bias), problem.full_shape(Operand::GradOut));
        match problem.has(Operand::GradOut) {
            true => 2.0 * repeated + SCORE_ARRAYS * in_f32(scores) + LOSS_ARRAYS * in_f32(out),
            false => repeated,
        }
    }

    /// The problem must have been [admitted](Self::admit).
    pub(crate) fn load(
        problem: &'a Problem,
        source: &dyn Source,
        attention: &Attention,
        processor: &Processor,
    ) -> Result<Self> {
        let (positions, mut tensors) = (Positions::new(attention), BTreeMap::new());
        let device = processor.burn()?;
        for &operand in problem.operands.keys() {
            let array = source.rows(operand, &positions.all_rows(problem, operand))?;
            tensors.insert(operand, upload(array, &device)?);
        }
        Ok(Self { problem, device, tensors })
    }

    /// Waits for the device. Burn's own wait has no deadline, so on a GPU another thread makes it.
    fn finish(&self) -> Result<()> {
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        if self.device != Device::flex() {
            use ring_attention_engine::support::{gpu_failure, wait_for_gpu};
            let device = self.device.clone();
            return Ok(wait_for_gpu(async move { device.sync().map_err(gpu_failure) }, || Ok(()))?);
        }
        self.device.flush().map_err(|error| Failure::other(format!("the device failed: {error}")))
    }
}

impl<'a> Job<'a> for Baseline<'a> {
    fn compute(&self) -> Result<Computed<'a>> {
        let (problem, grad_out) = (self.problem, self.tensors.get(&Operand::GradOut));
        let operands = [Operand::Q, Operand::K, Operand::V];
        let inputs = operands.map(|operand| {
            let input = self.tensors[&operand].clone();
            if grad_out.is_some() { input.autodiff().require_grad() } else { input }
        });
        let out = attend(inputs.clone(), &problem.flags);
        let mut gradients = BTreeMap::new();
        if let Some(grad_out) = grad_out {
            // A loss whose gradient by the output is `grad_out`. Its value does not matter.
            let mut all = (out.clone() * grad_out.clone()).sum().cast(DType::F32).backward();
            for (operand, input) in operands.into_iter().zip(inputs) {
                gradients.extend(input.grad_remove(&mut all).map(|gradient| (operand, gradient)));
            }
        }
        self.finish()?;

        let download = move || {
            let array = |(operand, tensor)| Ok((operand, download(tensor, problem.dtype)?));
            Ok(Results {
                out: download(out, problem.dtype)?,
                lse: None,
                gradients: gradients.into_iter().map(array).collect::<Result<_>>()?,
                max_logits: None,
                weights: None,
            })
        };
        let ran = Ran { strategy: Strategy::Ring, kernel: "burn" };
        Ok(Computed { ran, download: Box::new(download) })
    }
}

fn attend([q, k, v]: [Tensor<4>; 3], flags: &JobFlags) -> Tensor<4> {
    let heads = q.dims()[1];
    let [k, v] = [k, v].map(|shared| match shared.dims() {
        [_, own, ..] if own == heads => shared,
        [batch, own, keys, columns] => {
            let copies = shared.unsqueeze_dim::<5>(2).repeat_dim(2, heads / own);
            copies.reshape([batch, heads, keys, columns])
        }
    });
    let options = AttentionModuleOptions {
        scale: flags.scale.map(f64::from),
        softcap: flags.softcap.map(f64::from),
        is_causal: flags.causal,
    };
    attention(q, k, v, None, None, options)
}

fn burn_dtype(dtype: Scalar) -> DType {
    match dtype {
        Scalar::F16 => DType::F16,
        Scalar::BF16 => DType::BF16,
        _ => DType::F32,
    }
}

/// A dtype that the device cannot compute in is widened.
fn upload(array: Array, device: &Device) -> Result<Tensor<4>> {
    let usage = Dispatch::dtype_usage(device.as_dispatch(), burn_dtype(array.dtype));
    let held = if usage.contains(DTypeUsage::Arithmetic) { array.dtype } else { Scalar::F32 };
    let (Array { shape, order, bytes, .. }, dtype) = (array.convert(held)?, burn_dtype(held));
    let data = TensorData::from_bytes_vec(bytes.to_vec(), order.in_memory(shape), dtype);
    drop(bytes);
    let tensor = Tensor::from_data(data, (device, dtype));
    Ok(if order == Order::Bhsd { tensor } else { tensor.swap_dims(1, 2) })
}

/// A tensor that was widened is rounded to `dtype`.
fn download(tensor: Tensor<4>, dtype: Scalar) -> Result<Array> {
    let shape = tensor.dims();
    if shape.contains(&0) {
        return Array::zeros(dtype, shape, Order::Bhsd);
    }
    let unread =
        |error: &dyn fmt::Debug| Failure::other(format!("cannot read a result: {error:?}"));
    let data = tensor.try_into_data().map_err(|error| unread(&error))?;
    let held = if data.dtype() == DType::F32 { Scalar::F32 } else { dtype };
    let bytes = data.bytes().host().ok_or_else(|| unread(&"the device has failed"))?;
    Array::copy_of(bytes, held, shape, Order::Bhsd)?.convert(dtype)
}
