//! One call of attention: its checked arguments, and its two passes.

mod passes;
mod trades;

use std::{fmt, sync::Arc};

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Tensor},
};
use trades::DenseLayout;

use crate::{
    Attention, Dimensions, Result, Scores,
    cost::Demand,
    error::require,
    kernel::{Options, Precision, Rows, Saved, Wanted},
    plan::Plan,
    processor::Processor,
    strategy::Share,
    tensor,
};

pub(crate) struct Call<P: Processor> {
    pub(crate) processor: P,
    pub(crate) plan: Arc<Plan>,
    /// Of the tensors that were given.
    pub(crate) dims: Dimensions,
    /// The heads that this rank computes.
    share: Share,
    pub(crate) precision: Precision,
    q: Rows<P::Storage>,
    /// For each of the plan's tours.
    pub(crate) keys_and_values: Vec<[Rows<P::Storage>; 2]>,
    pub(crate) options: Options<P::Storage>,
    /// The options and the split.
    words: String,
    pub(crate) wanted: Wanted,
    /// What the forward pass leaves for the backward pass.
    saved: Option<Saved<P::Storage>>,
    bias_layout: Option<DenseLayout>,
}

impl<P: Processor> Call<P> {
    pub(crate) fn new(
        (attention, processor): (&Attention, P),
        [q, k, v]: [&Tensor<4>; 3],
        scores: &Scores,
    ) -> Result<Self> {
        use comm_core::Communicator;
        processor.check()?;
        let precision = processor.precision("q", q.dtype())?;
        for (name, dtype) in [("k", k.dtype()), ("v", v.dtype())] {
            require!(
                dtype == q.dtype(),
                "{name} is {}, but q is {}",
                dtype.name(),
                q.dtype().name()
            );
        }
        let inputs = [("q", q), ("k", k), ("v", v)].map(|(name, x)| (name, x.device()));
        tensor::check_devices(inputs.into_iter().chain(scores.devices()))?;
        let dims = Dimensions::new(q.dims(), k.dims(), v.dims())?;
        let (split, rank) = (&attention.split, attention.ring.group.rank());
        split.batch.check(dims.batch)?;
        let sides = [("q", dims.queries), ("k", dims.keys)].into_iter().zip(&split.shards);
        for (((name, given), shard), all) in sides.zip(split.lengths()) {
            let own = shard.len();
            require!(
                given == own,
                "{name} has {given} tokens on axis 2, but rank {rank} holds {own} of the {all}: \
                 pass its shard, as [batch, heads, tokens, head size]"
            );
        }
        let (sinks, bias) = (scores.sinks.as_ref(), scores.bias.as_ref());
        let wanted = Wanted {
            q: q.is_tracked(),
            k: k.is_tracked(),
            v: v.is_tracked(),
            sinks: sinks.is_some_and(Tensor::is_tracked),
            bias: bias.is_some_and(Tensor::is_tracked),
        };
        let backward = wanted != Wanted::default();
        require!(
            !backward || attention.step.is_none(),
            "a cache is for inference and has no gradients: use model.valid()"
        );

        let plan = split.plan(
            Demand::new(dims, precision, backward, scores.dense_bytes()),
            processor.rates(),
        )?;
        let share = plan.method.share(&dims, rank % plan.method.team);
        let (options, words) =
            scores.check((attention, &processor), &dims, (&plan.queries, &share.heads))?;
        let rows = |name, tensor| processor.rows(name, tensor::detached(tensor), precision);
        Ok(Self {
            words: format!("{words} ({}, {}){}", split.summary, plan.method, processor.words()),
            plan,
            dims,
            share,
            precision,
            q: rows("q", q)?,
            keys_and_values: vec![[rows("k", k)?, rows("v", v)?]],
            options,
            wanted,
            saved: None,
            bias_layout: None,
            processor,
        })
    }

    /// The output, in `dtype`, and the log-sum-exp.
    pub(crate) fn tensors(
        &self,
        [out, lse]: [Rows<P::Storage>; 2],
        dtype: DType,
    ) -> Result<[DispatchTensor; 2]> {
        let Dimensions { batch, heads, queries, value_dim, .. } = self.dims;
        let shape = [batch, heads, queries, value_dim];
        Ok([
            self.processor.tensor((out, self.precision), &shape, dtype)?,
            self.processor.tensor((lse, Precision::F32), &shape[..3], DType::F32)?,
        ])
    }
}

/// What all ranks must have in common.
impl<P: Processor> fmt::Display for Call<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Dimensions { batch, heads, kv_heads, head_dim, value_dim, .. } = self.dims;
        let (dtype, words) = (self.precision.element(), &self.words);
        let Wanted { q, k, v, sinks, bias } = self.wanted;
        let wanted = [("q", q), ("k", k), ("v", v), ("sinks", sinks), ("bias", bias)];
        let wanted: Vec<_> =
            wanted.into_iter().filter_map(|(name, wanted)| wanted.then_some(name)).collect();
        write!(
            f,
            "attention in {dtype} with batch {batch}, {heads} heads of {head_dim}, {kv_heads} K/V \
             heads with values of {value_dim}, gradients for [{}], {words}",
            wanted.join(", ")
        )
    }
}
