//! The two passes: the loop, and the team's reshuffles before and after it.

use burn::tensor::Bytes;
use comm_core::ElementType;

use super::{Call, trades::Trades};
use crate::{
    Dimensions, Result, Strategy,
    executor::{Executor, Format, Pool, Spares, Stack},
    kernel::{
        PARTIAL, Precision, Rows,
        cpu::{self, Backward, Forward, Upstream},
    },
    ring::{Ring, Workspace},
};

/// The gradients of q, k, v, the sinks and the bias, where they are wanted.
pub(crate) type Gradients = [Option<(Bytes, Precision)>; 5];

impl Call {
    /// The sizes of what this rank computes.
    fn work(&self) -> Dimensions {
        let keys = self.plan.tours[0].home().shard.len();
        self.share.dims(&self.dims, [self.plan.queries.len(), keys])
    }

    pub(crate) fn executor<'a>(&'a self, ring: &'a Ring) -> Executor<'a> {
        let Ring { group, counters, piece_bytes, .. } = ring;
        let (plan, dims, precision) = (&*self.plan, self.work(), self.precision);
        Executor { group, plan, dims, precision, piece_bytes: *piece_bytes, counters }
    }

    pub(crate) fn on(&self, cpu: &cpu::Cpu) -> Result<cpu::Call<'_>> {
        cpu::Call::new(cpu, self.work(), self.precision, &self.q, &self.options)
    }

    /// The output and the log-sum-exp. The call is left with the inputs that its team pooled, in place
    /// of those that it was given, so the backward pass need not pool them again.
    pub(crate) fn forward(&mut self, ring: &Ring, workspace: &mut Workspace) -> Result<[Bytes; 2]> {
        let (plan, Workspace { cpu, spares }) = (self.plan.clone(), workspace);
        let Some(team) = &plan.team else { return self.attend(ring, cpu, spares) };
        let trades = Trades::new(self, team);
        let mut pool = Pool { link: ring.link(), team, spares };
        if let Some((bias, precision)) = &mut self.options.bias {
            self.bias_layout = Some(trades.pool_dense(&mut pool, bias, precision.element())?);
        }
        if let Some(visible) = &mut self.options.visible {
            trades.pool_dense(&mut pool, visible, ElementType::U8)?;
        }
        if plan.method.strategy == Strategy::PassQ {
            return self.pass_queries(ring, cpu, pool);
        }

        let inputs = trades.inputs(self.precision);
        let [k, v] = &mut self.keys_and_values[0];
        for (input, trade) in [&mut self.q, k, v].into_iter().zip(&inputs) {
            *input = pool.spread(trade, input)?;
        }
        let pooled = self.attend(ring, cpu, pool.spares)?.map(Rows::from);
        let ([out, lse], [of_out, of_lse]) = (&pooled, trades.outputs());
        let results = [
            trades.take_back(&mut pool, &of_out, (out, self.precision), false)?,
            trades.take_back(&mut pool, &of_lse, (lse, Precision::F32), false)?,
        ];
        self.pooled_results = Some(pooled);
        Ok(results)
    }

    fn attend(
        &self,
        ring: &Ring,
        cpu: &mut cpu::Cpu,
        spares: &mut Spares<Bytes>,
    ) -> Result<[Bytes; 2]> {
        let call = self.on(cpu)?;
        let mut kernel = Forward::new(cpu, call)?;
        self.executor(ring).run(&mut kernel, &self.keys_and_values, spares)?;
        Ok(kernel.into_results())
    }

    fn pass_queries(
        &mut self,
        ring: &Ring,
        cpu: &mut cpu::Cpu,
        mut pool: Pool<Bytes>,
    ) -> Result<[Bytes; 2]> {
        let Dimensions { batch: entries, heads, head_dim, value_dim, .. } = self.dims;
        let stack =
            |element, columns| Stack { entries, heads, format: Format { element, columns } };
        self.q =
            pool.broadcast(&self.plan.rounds, stack(self.precision.element(), head_dim), &self.q)?;
        // A sink counts once.
        self.options.sinks.take_if(|_| pool.team.member > 0);

        let call = self.on(cpu)?;
        let mut kernel = Forward::partial(cpu, call)?;
        self.executor(ring).run(&mut kernel, &self.keys_and_values, pool.spares)?;
        let [partials, _] = kernel.into_results();
        let stack = stack(ElementType::F32, PARTIAL + value_dim);
        cpu::conclude(pool.reduce(&self.plan.rounds, stack, partials)?, &self.dims, self.precision)
    }

    pub(crate) fn backward(
        &self,
        ring: &Ring,
        Workspace { cpu, spares }: &mut Workspace,
        mut upstream: Upstream,
    ) -> Result<Gradients> {
        // Shares of a gradient are summed before they are rounded.
        let shared = self.plan.method.shares_keys(&self.dims);
        let of_keys = if shared { Precision::F32 } else { self.precision };
        let precisions = [self.precision, of_keys, of_keys, Precision::F32, Precision::F32];
        let mut differentiate = |upstream: &Upstream, spares: &mut Spares<Bytes>| -> Result<_> {
            let call = self.on(cpu)?;
            let mut kernel = Backward::new(cpu, call, upstream, (self.wanted, of_keys))?;
            self.executor(ring).run(&mut kernel, &self.keys_and_values, spares)?;
            Ok(kernel.into_results())
        };
        let labelled = |gradients: [Option<Bytes>; 5]| {
            let mut precisions = precisions.into_iter();
            gradients.map(|gradient| gradient.zip(precisions.next()))
        };
        let (Some(team), Some(results)) = (&self.plan.team, &self.pooled_results) else {
            return differentiate(&upstream, spares).map(labelled);
        };

        let trades = Trades::new(self, team);
        let mut pool = Pool { link: ring.link(), team, spares };
        [upstream.out, upstream.lse] = results.clone();
        let gradients = [&mut upstream.grad_out, &mut upstream.grad_lse];
        for (gradient, trade) in gradients.into_iter().zip(trades.outputs()) {
            *gradient = pool.spread(&trade, gradient)?;
        }
        let mut gradients = differentiate(&upstream, pool.spares)?;
        drop(upstream);

        let [q, k, v] = trades.inputs(of_keys).map(Some);
        let bias = self.bias_layout.as_ref().map(|layout| trades.dense(layout, ElementType::F32));
        let ways = [(q, false), (k, shared), (v, shared), (None, false), (bias, true)];
        for ((gradient, (trade, add)), precision) in gradients.iter_mut().zip(ways).zip(precisions)
        {
            let Some(pooled) = gradient.take() else { continue };
            *gradient = Some(match trade {
                Some(trade) => {
                    trades.take_back(&mut pool, &trade, (&pooled.into(), precision), add)?
                }
                None => self.for_all_heads(&pooled)?,
            });
        }
        Ok(labelled(gradients))
    }

    /// An f32 for each head, from one for each that this rank computes.
    fn for_all_heads(&self, own: &Bytes) -> Result<Bytes> {
        let (mut all, heads) = (cpu::zeros(&[self.dims.heads], Precision::F32)?, &self.share.heads);
        all[4 * heads.start..4 * heads.end].copy_from_slice(&own[..4 * heads.len()]);
        Ok(all)
    }
}
