//! What a job gives, whether the engine or Burn computes it.

use std::collections::BTreeMap;

use ring_attention_engine::{Attention, Strategy, comm_core::Communicator};

use crate::{
    array::{Array, Scalar},
    device::Processor,
    failure::Result,
    problem::Operand,
};

/// One rank's inputs, on their device. The results may outlive them, for as long as `'a`.
pub(crate) trait Job<'a> {
    /// Allocates the results, and runs the forward pass to its end, and then the backward pass if there
    /// is a `grad_out`.
    fn compute(&self) -> Result<Computed<'a>>;
}

/// Results that are still on their device.
pub(crate) struct Computed<'a> {
    pub(crate) ran: Ran,
    pub(super) download: Box<dyn FnOnce() -> Result<Results> + 'a>,
}

impl Computed<'_> {
    pub(crate) fn into_results(self) -> Result<Results> {
        (self.download)()
    }
}

/// What a call used.
#[derive(Clone, Copy)]
pub(crate) struct Ran {
    pub(crate) strategy: Strategy,
    pub(crate) kernel: &'static str,
}

impl Ran {
    /// What ran where, in words.
    pub(crate) fn describe(self, attention: &Attention, processor: &Processor) -> String {
        let (Self { strategy, kernel }, engine) = (self, attention.rank());
        let count = |n: usize, noun: &str| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
        let processor = match processor.is_cpu() {
            true => format!("{} each", count(engine.cpu().threads(), "CPU thread")),
            false => processor.name(),
        };
        format!(
            "{} over {}, {} layout, {strategy} strategy, {kernel} kernel on {processor}",
            count(engine.world_size(), "rank"),
            engine.group().backend(),
            attention.layout(),
        )
    }
}

/// One rank's part of each result.
pub(crate) struct Results {
    pub(crate) out: Array,
    pub(crate) lse: Option<Array>,
    pub(crate) gradients: BTreeMap<Operand, Array>,
    /// Those of the whole job.
    pub(crate) max_logits: Option<Vec<f32>>,
    /// What the kernel rounded its weights to, if to less than f32.
    pub(crate) weights: Option<Scalar>,
}

pub(crate) struct NamedResult<'a> {
    pub(crate) name: String,
    /// The operand that it is laid out like.
    pub(crate) like: Operand,
    pub(crate) array: &'a Array,
}

impl Results {
    pub(crate) fn named(&self) -> impl Iterator<Item = NamedResult<'_>> {
        let out = NamedResult { name: "out".into(), like: Operand::GradOut, array: &self.out };
        let lse = self.lse.iter().map(|array| NamedResult {
            name: "lse".into(),
            like: Operand::GradLse,
            array,
        });
        let gradients = self.gradients.iter().map(|(&like, array)| NamedResult {
            name: format!("grad_{}", like.name()),
            like,
            array,
        });
        [out].into_iter().chain(lse).chain(gradients)
    }
}
