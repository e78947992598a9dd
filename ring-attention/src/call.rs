//! One call of attention: its checked arguments, and its two passes.

use std::{fmt, sync::Arc};

use burn::tensor::{Bytes, Tensor};

use crate::{
    Attention, Dimensions, Result, Scores,
    error::require,
    executor::Executor,
    kernel::{
        Options, Precision, Rows,
        cpu::{self, Backward, Forward, Upstream, Wanted},
    },
    plan::Plan,
    ring::{Ring, Workspace},
    tensor,
};

pub(crate) struct Call {
    pub(crate) plan: Arc<Plan>,
    pub(crate) dims: Dimensions,
    pub(crate) precision: Precision,
    pub(crate) q: Rows<Bytes>,
    pub(crate) keys_and_values: [Rows<Bytes>; 2],
    pub(crate) options: Options,
    options_in_words: String,
    pub(crate) wanted: Wanted,
}

impl Call {
    pub(crate) fn new(
        attention: &Attention,
        [q, k, v]: [&Tensor<4>; 3],
        scores: &Scores,
    ) -> Result<Self> {
        use comm_core::Communicator;
        let precision = tensor::precision("q", q.dtype())?;
        for (name, dtype) in [("k", k.dtype()), ("v", v.dtype())] {
            require!(
                dtype == q.dtype(),
                "{name} is {}, but q is {}",
                dtype.name(),
                q.dtype().name()
            );
        }
        let dims = Dimensions::new(q.dims(), k.dims(), v.dims())?;
        let (plan, rank) = (attention.plan.clone(), attention.ring.group.rank());
        plan.batch.check(dims.batch)?;
        let sides = [("q", dims.queries, plan.queries.len()), ("k", dims.keys, plan.keys.len())];
        for ((name, given, own), all) in sides.into_iter().zip(plan.lengths) {
            require!(
                given == own,
                "{name} has {given} tokens on axis 2, but rank {rank} holds {own} of the {all}: \
                 pass its shard, as [batch, heads, tokens, head size]"
            );
        }
        let (sinks, bias) = (scores.sinks.as_ref(), scores.bias.as_ref());
        let floats = [q, k, v].into_iter().chain(bias).map(Tensor::gradient_checkpointing_strategy);
        let strategies: Vec<_> =
            floats.chain(sinks.map(Tensor::gradient_checkpointing_strategy)).flatten().collect();
        require!(
            strategies.windows(2).all(|pair| pair[0] == pair[1]),
            "some inputs use gradient checkpointing and some do not: make them on one device"
        );

        let (options, options_in_words) = scores.check(attention, &dims)?;
        Ok(Self {
            plan,
            dims,
            precision,
            q: tensor::rows("q", q.clone())?,
            keys_and_values: [tensor::rows("k", k.clone())?, tensor::rows("v", v.clone())?],
            options,
            options_in_words,
            wanted: Wanted {
                q: q.is_tracked(),
                k: k.is_tracked(),
                v: v.is_tracked(),
                sinks: sinks.is_some_and(Tensor::is_tracked),
                bias: bias.is_some_and(Tensor::is_tracked),
            },
        })
    }

    pub(crate) fn executor<'a>(&'a self, ring: &'a Ring) -> Executor<'a> {
        let Ring { group, counters, piece_bytes, .. } = ring;
        let (plan, dims, precision) = (&*self.plan, self.dims, self.precision);
        Executor { group, plan, dims, precision, piece_bytes: *piece_bytes, counters }
    }

    pub(crate) fn on(&self, cpu: &cpu::Cpu) -> Result<cpu::Call<'_>> {
        cpu::Call::new(cpu, self.dims, self.precision, &self.q, &self.options)
    }

    /// The output and the log-sum-exp.
    pub(crate) fn forward(
        &self,
        ring: &Ring,
        Workspace { cpu, spares }: &mut Workspace,
    ) -> Result<[Bytes; 2]> {
        let call = self.on(cpu)?;
        let mut kernel = Forward::new(cpu, call)?;
        self.executor(ring).run(&mut kernel, &self.keys_and_values, spares)?;
        Ok(kernel.into_results())
    }

    /// The gradients of q, k, v, the sinks and the bias, where they are wanted.
    pub(crate) fn backward(
        &self,
        ring: &Ring,
        Workspace { cpu, spares }: &mut Workspace,
        upstream: &Upstream,
    ) -> Result<[Option<Bytes>; 5]> {
        let call = self.on(cpu)?;
        let mut kernel = Backward::new(cpu, call, upstream, self.wanted)?;
        self.executor(ring).run(&mut kernel, &self.keys_and_values, spares)?;
        Ok(kernel.into_results())
    }
}

/// What all ranks must have in common.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Dimensions { batch, heads, kv_heads, head_dim, value_dim, .. } = self.dims;
        let (dtype, options, plan) =
            (self.precision.element(), &self.options_in_words, &self.plan.summary);
        let Wanted { q, k, v, sinks, bias } = self.wanted;
        let wanted = [("q", q), ("k", k), ("v", v), ("sinks", sinks), ("bias", bias)];
        let wanted: Vec<_> =
            wanted.into_iter().filter_map(|(name, wanted)| wanted.then_some(name)).collect();
        write!(
            f,
            "attention in {dtype} with batch {batch}, {heads} heads of {head_dim}, {kv_heads} K/V \
             heads with values of {value_dim}, {options}, gradients for [{}] ({plan})",
            wanted.join(", ")
        )
    }
}
