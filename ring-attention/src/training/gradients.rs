//! Summing gradients over the ranks, those of many small parameters in one all-reduce.

use std::{collections::HashSet, ops::Mul};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{DType, Gradients, Tensor, TensorData},
};
use comm_core::{Collectives, Communicator, Element, Group, Reduction};
use ring_attention_engine::Result;

use crate::device::read;

/// A bucket goes once it has so many values. Beyond that, latency no longer counts.
const BUCKET: usize = 1 << 20;

pub(super) fn sum(group: &Group, module: &impl Module, gradients: &mut Gradients) -> Result<()> {
    if group.world_size() == 1 {
        return Ok(());
    }
    sum_and_scale(group, module, gradients, 1.0)
}

/// The `gradients` may be wider than their parameters. The sums are rounded once, after `scale`.
pub(super) fn sum_and_scale(
    group: &Group,
    module: &impl Module,
    gradients: &mut Gradients,
    scale: f64,
) -> Result<()> {
    let (narrow, wide) = (Bucket::new(scale as f32), Bucket::new(scale));
    let mut sum = Sum { group, gradients, seen: HashSet::new(), narrow, wide, outcome: Ok(()) };
    module.visit(&mut sum);
    sum.outcome?;
    sum.narrow.flush(group, sum.gradients)?;
    sum.wide.flush(group, sum.gradients)
}

struct Sum<'a> {
    group: &'a Group,
    gradients: &'a mut Gradients,
    seen: HashSet<ParamId>,
    narrow: Bucket<f32>,
    wide: Bucket<f64>,
    outcome: Result<()>,
}

impl ModuleVisitor for Sum<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.outcome.is_ok() && param.is_require_grad() && self.seen.insert(param.id) {
            let param = param.base();
            self.outcome = match param.dtype() {
                DType::F64 => self.wide.add(param, self.group, self.gradients),
                _ => self.narrow.add(param, self.group, self.gradients),
            };
        }
    }
}

/// Makes these values a parameter's gradient.
type Store<T> = Box<dyn FnOnce(&[T], &mut Gradients)>;

struct Bucket<T> {
    scale: T,
    /// Each gradient, and after it whether there is one: a parameter that no rank used gets none.
    values: Vec<T>,
    /// Each gradient's length, and where its sum goes.
    parts: Vec<(usize, Store<T>)>,
}

impl<T: Element + burn::tensor::Element + Mul<Output = T>> Bucket<T> {
    fn new(scale: T) -> Self {
        Self { scale, values: Vec::new(), parts: Vec::new() }
    }

    fn add<const D: usize>(
        &mut self,
        param: Tensor<D>,
        group: &Group,
        gradients: &mut Gradients,
    ) -> Result<()> {
        let (start, length) = (self.values.len(), param.shape().num_elements());
        self.values.resize(start + length + 1, T::zeroed());
        if let Some(own) = param.grad(gradients) {
            let place = bytemuck::cast_slice_mut(&mut self.values[start..][..length]);
            place.copy_from_slice(read(own)?.convert::<T>().as_bytes());
            self.values[start + length] = T::from_elem(1u8);
        }
        let scale = self.scale;
        let store = move |sum: &[T], gradients: &mut Gradients| {
            let sum =
                TensorData::new(sum.iter().map(|&value| value * scale).collect(), param.shape());
            let device = param.device().without_autodiff();
            param.grad_replace(gradients, Tensor::from_data(sum, (&device, param.dtype())));
        };
        self.parts.push((length, Box::new(store)));
        if self.values.len() < BUCKET { Ok(()) } else { self.flush(group, gradients) }
    }

    fn flush(&mut self, group: &Group, gradients: &mut Gradients) -> Result<()> {
        if self.parts.is_empty() {
            return Ok(());
        }
        group.all_reduce(&mut self.values, Reduction::Sum)?;
        let mut rest = &self.values[..];
        for (length, store) in self.parts.drain(..) {
            if rest[length] != T::zeroed() {
                store(&rest[..length], gradients);
            }
            rest = &rest[length + 1..];
        }
        self.values.clear();
        Ok(())
    }
}
