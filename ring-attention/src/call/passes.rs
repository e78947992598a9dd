//! The two passes: the loop, and the team's reshuffles before and after it.

use comm_core::ElementType;

use super::{Call, trades::Trades};
use crate::{
    Dimensions, Error, Result, Strategy,
    executor::{Executor, Format, Pool, Spans, Spares, Stack},
    kernel::{Goal, Outputs, PARTIAL, Precision, Rows, Storage, Task, Upstream, Wanted, cpu::Cpu},
    processor::{Drive, Processor},
    ring::{Ring, Workspace},
};

/// The output and the log-sum-exp, and the name of the kernel that made them.
type Results<M> = ([Rows<M>; 2], &'static str);

/// The gradients of q, k, v, the sinks and the bias, where they are wanted.
type Gradients<M> = [Option<(M, Precision)>; 5];

impl<P: Processor> Call<P> {
    pub(crate) fn task(&self) -> Task<'_, P::Storage> {
        let keys = self.plan.tours[0].home().shard.len();
        let dims = self.share.dims(&self.dims, [self.plan.queries.len(), keys]);
        Task { dims, precision: self.precision, q: &self.q, options: &self.options }
    }

    pub(crate) fn executor<'a>(&'a self, ring: &'a Ring) -> Executor<'a> {
        let Ring { group, counters, piece_bytes, .. } = ring;
        let (plan, Task { dims, precision, .. }) = (&*self.plan, self.task());
        let piece_bytes = piece_bytes * self.processor.rates().piece_scale;
        Executor { group, plan, dims, precision, piece_bytes, counters }
    }

    /// Gives `pass` the loop that its kernel goes through.
    fn drive<T>(
        &self,
        (ring, spares): (&Ring, &mut Spares<P::Storage>),
        pass: impl FnOnce(Task<P::Storage>, Drive<P::Storage>) -> T,
    ) -> T {
        let executor = self.executor(ring);
        pass(self.task(), &mut |kernel| executor.run(kernel, &self.keys_and_values, spares))
    }

    /// The call is left with the inputs that its team pooled, in place of those that it was given, so
    /// the backward pass need not pool them again.
    pub(crate) fn forward(
        &mut self,
        ring: &Ring,
        Workspace { cpu, reserves }: &mut Workspace,
    ) -> Result<Results<P::Storage>> {
        let (plan, spares) = (self.plan.clone(), self.processor.spares(reserves));
        let Some(team) = &plan.team else { return self.attend((ring, spares), cpu) };
        let trades = Trades::new(self, team);
        let mut pool = Pool { link: ring.link(), team, spares };
        if let Some((bias, _)) = &mut self.options.bias {
            self.bias_layout = Some(trades.pool_dense(&mut pool, bias)?);
        }
        if let Some(visible) = &mut self.options.visible {
            trades.pool_dense(&mut pool, visible)?;
        }
        if plan.method.strategy == Strategy::PassQ {
            return self.pass_queries(ring, cpu, pool);
        }

        let inputs = trades.inputs(self.precision);
        let [k, v] = &mut self.keys_and_values[0];
        for (input, trade) in [&mut self.q, k, v].into_iter().zip(&inputs) {
            *input = pool.spread(trade, input)?;
        }
        let (pooled, kernel) = self.attend((ring, pool.spares), cpu)?;
        let ([out, lse], [of_out, of_lse]) = (&pooled, trades.outputs());
        let mut take_back =
            |trade, pooled| trades.take_back((&self.processor, &mut pool), trade, pooled, false);
        let results = [
            take_back(&of_out, (out, self.precision))?,
            take_back(&of_lse, (lse, Precision::F32))?,
        ];
        Ok((results.map(Rows::from), kernel))
    }

    /// The results for the queries that this rank computes.
    fn attend(
        &mut self,
        ring: (&Ring, &mut Spares<P::Storage>),
        cpu: &mut Cpu,
    ) -> Result<Results<P::Storage>> {
        let goal = if self.wanted == Wanted::default() { Goal::Inference } else { Goal::Training };
        let (outputs, kernel) =
            self.drive(ring, |task, drive| self.processor.forward(cpu, task, goal, drive))?;
        let outputs = outputs.map(Rows::from);
        self.saved = outputs.saved();
        Ok(([outputs.out, outputs.lse], kernel))
    }

    fn pass_queries(
        &mut self,
        ring: &Ring,
        cpu: &mut Cpu,
        mut pool: Pool<P::Storage>,
    ) -> Result<Results<P::Storage>> {
        let Dimensions { batch: entries, heads, head_dim, value_dim, .. } = self.dims;
        let stack =
            |element, columns| Stack { entries, heads, format: Format { element, columns } };
        self.q =
            pool.broadcast(&self.plan.rounds, stack(self.precision.element(), head_dim), &self.q)?;

        let (Outputs { out: partials, .. }, kernel) = self
            .drive((ring, pool.spares), |task, drive| {
                self.processor.forward(cpu, task, Goal::Partial, drive)
            })?;
        let stack = stack(ElementType::F32, PARTIAL + value_dim);
        let partials = pool.reduce(&self.plan.rounds, stack, partials)?;
        let sinks = self.options.sinks.as_deref();
        let Outputs { out, lse, .. } =
            self.processor.conclude(partials, &self.dims, self.precision, sinks)?;
        Ok(([out.into(), lse.into()], kernel))
    }

    /// From the gradients of the output and of the log-sum-exp.
    pub(crate) fn backward(
        &self,
        ring: &Ring,
        Workspace { cpu, reserves }: &mut Workspace,
        [mut grad_out, mut grad_lse]: [Rows<P::Storage>; 2],
    ) -> Result<Gradients<P::Storage>> {
        let untracked = || Error::InvalidInput("no input of this call needs gradients".into());
        let saved = self.saved.as_ref().ok_or_else(untracked)?;
        // Shares of a gradient are summed before they are rounded.
        let shared = self.plan.method.shares_keys(&self.dims);
        let of_keys = if shared { Precision::F32 } else { self.precision };
        let precisions = [self.precision, of_keys, of_keys, Precision::F32, Precision::F32];
        let mut differentiate = |upstream, spares: &mut Spares<P::Storage>| {
            self.drive((ring, spares), |task, drive| {
                self.processor.backward(cpu, task, upstream, (self.wanted, of_keys), drive)
            })
        };
        let labelled = |gradients: [Option<P::Storage>; 5]| {
            let mut precisions = precisions.into_iter();
            gradients.map(|gradient| gradient.zip(precisions.next()))
        };
        let spares = self.processor.spares(reserves);
        let Some(team) = &self.plan.team else {
            return differentiate(Upstream { saved, grad_out, grad_lse }, spares).map(labelled);
        };

        let trades = Trades::new(self, team);
        let mut pool = Pool { link: ring.link(), team, spares };
        for (gradient, trade) in [&mut grad_out, &mut grad_lse].into_iter().zip(trades.outputs()) {
            *gradient = pool.spread(&trade, gradient)?;
        }
        let mut gradients = differentiate(Upstream { saved, grad_out, grad_lse }, pool.spares)?;

        let [q, k, v] = trades.inputs(of_keys).map(Some);
        let bias = self.bias_layout.as_ref().map(|layout| trades.dense(layout, ElementType::F32));
        let ways = [(q, false), (k, shared), (v, shared), (None, false), (bias, true)];
        for ((gradient, (trade, add)), precision) in gradients.iter_mut().zip(ways).zip(precisions)
        {
            let Some(pooled) = gradient.take() else { continue };
            *gradient = Some(match trade {
                Some(trade) => {
                    let pooled = (&pooled.into(), precision);
                    trades.take_back((&self.processor, &mut pool), &trade, pooled, add)?
                }
                None => self.for_all_heads(&pooled)?,
            });
        }
        Ok(labelled(gradients))
    }

    /// An f32 for each head, from one for each that this rank computes.
    fn for_all_heads(&self, own: &P::Storage) -> Result<P::Storage> {
        let mut all = self.processor.zeros(&[self.dims.heads], Precision::F32)?;
        let place = 4 * self.share.heads.start..4 * self.share.heads.end;
        let from = Spans::first(place.len());
        all.copy(&[place], own, &from);
        Ok(all)
    }
}
