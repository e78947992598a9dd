//! The forward pass: the ring, and the exchanges before and after it.

use std::{borrow::Borrow, fmt, sync::Arc};

use comm_core::{Communicator, ElementType};

use super::{
    attention::Attention,
    call::{Call, check_output},
    decodes::Decodes,
    inputs::{Inputs, Readable},
    max_logits::max_logits,
    saved::Saved,
    ulysses::HeadSplits,
};
use crate::{
    cache::CacheLayer,
    device::{Combine, Device, Geometry, Goal, Outputs, Strided, View, ViewMut},
    error::Result,
    exec::{AllToAll, Link, OwnKeys, QueryExchange},
    spec::{Kv, Precision, STATE_HEADER, ScoreOptions, Softmax, Strategy, Wanted},
};

/// The arguments of [`Attention::forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward<'a, D: Device> {
    /// Where the memory is, and the stream that the work joins.
    pub device: &'a D,
    /// They are read where they lie. Only rows that go to another rank are copied.
    pub inputs: Inputs<View<'a, D::Memory>>,
    /// The scale, the softcap, ALiBi, sinks, and dropout with its seed.
    pub scores: ScoreOptions,
    /// With any, the pass returns what its backward pass needs.
    pub wanted: Wanted,
    /// `[batch, heads, queries, value size]`, in the dtype of q.
    pub out: ViewMut<'a, D::Memory>,
    /// `[batch, heads, queries, 1]` in f32: the natural logarithm of each row's sum of e^score. It is
    /// -inf for a query that sees nothing.
    pub lse: ViewMut<'a, D::Memory>,
}

impl<'a, D: Device> Forward<'a, D> {
    /// With the plain scores and no gradients.
    pub fn new(
        device: &'a D,
        inputs: Inputs<View<'a, D::Memory>>,
        out: ViewMut<'a, D::Memory>,
        lse: ViewMut<'a, D::Memory>,
    ) -> Self {
        Self { device, inputs, scores: ScoreOptions::default(), wanted: Wanted::NONE, out, lse }
    }
}

/// What a forward pass returns, besides the outputs that it has written.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<B> {
    /// The strategy that ran. It is never [`Strategy::Auto`]. In a step of a cache whose decodes have a
    /// pass of their own, it is that of the prefills.
    pub strategy: Strategy,
    /// The kernel that ran. On the CPU it is `amx` or `avx512-bf16` if that multiplied, else the
    /// [instruction set](crate::Cpu::kernel). On CUDA it is `wgmma` for Hopper's, `fma` in f32, else `mma`.
    /// On wgpu it is `cmma` on the matrix units, else `tiles`.
    pub kernel: &'static str,
    /// The seed that dropout used, if there was any. A call that is given it drops the same weights.
    pub seed: Option<u64>,
    /// If [asked for](ScoreOptions::max_logits), each head's largest visible score over all batch
    /// entries and ranks, or -inf if it has none. Sinks are left out. A GPU is waited for to get them.
    pub max_logits: Option<Vec<f32>>,
    /// For the backward pass, if any gradient is wanted.
    pub saved: Option<Saved<B>>,
}

/// What the ranks agree on.
struct Request<'a> {
    call: Call,
    decodes: Option<Decodes<'a>>,
    layer: Option<CacheLayer<'a>>,
    device: &'static str,
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layer.iter().try_for_each(|layer| write!(f, "{layer}: "))?;
        self.decodes
            .iter()
            .try_for_each(|it| write!(f, "decodes by {}, and ", it.call.plan.method))?;
        write!(f, "{}{}", self.call, self.device)
    }
}

/// What a pass has made besides the caller's outputs.
struct Made<B> {
    kernel: &'static str,
    /// For training and for the largest logits, each query's [`Softmax`]. Pass-q has its running state
    /// instead, which starts alike.
    softmax: Option<Strided<B>>,
    /// The output in f32, unless that is the caller's.
    out: Option<Strided<B>>,
    /// The inputs that the kernel read, unless those are the caller's.
    inputs: Option<Inputs<Strided<B>>>,
}

impl Attention {
    /// Writes the attention output for this rank's queries, over the keys of all ranks. It is collective.
    ///
    /// On a GPU it returns once the work is in the stream's queue. After an error, the outputs may hold
    /// anything.
    pub fn forward<D: Device>(&self, arguments: Forward<D>) -> Result<Outcome<D::Buffer>> {
        let _guard = self.rank.guard();
        let _span = tracing::debug_span!("forward", rank = self.rank.rank()).entered();
        let device = arguments.device;
        device.on_stream(|| {
            let request = self.request(&arguments);
            self.rank.linked(device, request, |request, link| self.run(request, arguments, link))
        })
    }

    fn request<D: Device>(&self, arguments: &Forward<D>) -> Result<Request<'_>> {
        let Forward { device, inputs, ref scores, wanted, ref out, ref lse } = *arguments;
        let layer = self.step.as_ref().map(|step| step.turn(self.layer, inputs.q.shape()[0]));
        let layer = layer.transpose()?;
        let sharded = layer.map_or(&self.sharded, |layer| layer.sharded());
        let call = Call::new(self, sharded, device, inputs, scores, wanted)?;
        let like = |dtype, columns| Geometry::contiguous(dtype, call.dims.per_query(columns));
        check_output(device, "out", out, like(inputs.q.dtype(), call.dims.value_dim))?;
        check_output(device, "lse", lse, like(ElementType::F32, 1))?;
        let new = Kv { k: call.given.k, v: call.given.v };
        layer.iter().try_for_each(|layer| layer.admit(device, new))?;
        let apart = layer.and_then(|layer| layer.apart());
        let both = apart.map(|apart| Decodes::plan(self, apart, arguments)).transpose()?.flatten();
        let (call, decodes) = both.map_or((call, None), |(main, decodes)| (main, Some(decodes)));
        Ok(Request { call, decodes, layer, device: device.signature() })
    }

    fn run<D: Device>(
        &self,
        Request { mut call, decodes, layer, .. }: Request,
        Forward { device, inputs, scores, mut out, mut lse, .. }: Forward<D>,
        link: &mut Link<D>,
    ) -> Result<Outcome<D::Buffer>> {
        if let (Some(dropout), None) = (&mut call.scores.dropout, scores.seed) {
            dropout.seed = self.rank.shared.seeds.next(link.group)?;
        }
        let readable = Readable::inputs(device, inputs)?;
        let inputs = readable.as_ref().map(Readable::view);
        let given = OwnKeys::in_order(inputs.k, inputs.v);
        let pass = |link: &mut Link<D>, keys: &OwnKeys<D::Memory>| {
            let made = by_strategy(
                &mut call,
                link,
                inputs,
                keys,
                Outputs::new(out.view_mut(), lse.view_mut()),
            )?;
            if let Some(decodes) = decodes {
                let outputs = Outputs::new(out.view_mut(), lse.view_mut());
                decodes.run(device, inputs, outputs, |call, inputs, outputs| {
                    by_strategy(call, link, inputs, keys, outputs).map(drop)
                })?;
            }
            Ok(made)
        };
        let made = match layer {
            Some(layer) => layer.append(link, given.arrays, pass)?,
            None => pass(link, &given)?,
        };
        device.check_written(out.memory)?;
        device.check_written(lse.memory)?;

        let (strategy, kernel) = (call.plan.method.strategy, made.kernel);
        let seed = call.scores.dropout.as_ref().map(|dropout| dropout.seed);
        let largest = |softmax| max_logits(&call, link, softmax);
        let max_logits =
            made.softmax.as_ref().filter(|_| scores.max_logits).map(largest).transpose()?;
        let saved = made.softmax.filter(|_| call.wanted.any()).map(|softmax| Saved {
            call: Arc::new(call),
            number: self.rank.next_trained_call(),
            softmax,
            out: made.out,
            inputs: made.inputs,
        });
        Ok(Outcome { strategy, kernel, seed, max_logits, saved })
    }
}

fn by_strategy<D: Device>(
    call: &mut Call,
    link: &mut Link<D>,
    inputs: Inputs<View<D::Memory>>,
    keys: &OwnKeys<D::Memory>,
    outputs: Outputs<ViewMut<D::Memory>>,
) -> Result<Made<D::Buffer>> {
    let plan = call.plan.clone();
    match &plan.ulysses {
        None => attend(call, link, inputs, keys, outputs),
        Some(members) if plan.method.strategy == Strategy::PassQ => {
            pass_queries(call, AllToAll { link, members }, inputs, keys, outputs)
        }
        Some(members) => trade_heads(call, AllToAll { link, members }, inputs, outputs),
    }
}

/// Takes a forward kernel round the ring, and returns its name.
fn run_kernel<D: Device>(
    call: &Call,
    link: &mut Link<D>,
    inputs: Inputs<View<D::Memory>>,
    keys: &OwnKeys<D::Memory>,
    goal: Goal,
    outputs: Outputs<ViewMut<D::Memory>>,
) -> Result<&'static str> {
    let params = call.params(inputs);
    let executor = call.executor(&params);
    let mut kernel = link.device.forward(params, goal, outputs)?;
    executor.run(link, &mut *kernel, keys, Kv::default())?;
    Ok(kernel.name())
}

/// Writes the `out` and `lse` of the queries that this rank computes, and makes what else training needs.
fn attend<D: Device>(
    call: &Call,
    link: &mut Link<D>,
    inputs: Inputs<View<D::Memory>>,
    keys: &OwnKeys<D::Memory>,
    Outputs { out, lse, .. }: Outputs<ViewMut<D::Memory>>,
) -> Result<Made<D::Buffer>> {
    let (dims, training) = (call.computed(), call.wanted.any());
    let wide = |needed: bool, columns| {
        needed.then(|| link.device.array(ElementType::F32, dims.per_query(columns))).transpose()
    };
    let mut softmax = wide(training || call.scores.exact_maxima, Softmax::COLUMNS)?;
    let mut unrounded = wide(training && call.precision != Precision::F32, dims.value_dim)?;
    let outputs = Outputs {
        out,
        lse,
        softmax: softmax.as_mut().map(Strided::view_mut),
        unrounded: unrounded.as_mut().map(Strided::view_mut),
    };
    let goal = if training { Goal::Training } else { Goal::Inference };
    let kernel = run_kernel(call, link, inputs, keys, goal, outputs)?;
    Ok(Made { kernel, softmax, out: unrounded, inputs: None })
}

/// Ulysses, and its hybrid with the ring.
fn trade_heads<D: Device>(
    call: &mut Call,
    mut exchange: AllToAll<D>,
    given: Inputs<View<D::Memory>>,
    outputs: Outputs<ViewMut<D::Memory>>,
) -> Result<Made<D::Buffer>> {
    let (device, splits) = (exchange.link.device, HeadSplits::new(call, exchange.members));
    let inputs = splits.scatter_inputs(&mut exchange, given, call)?;
    let (dims, of_queries) = (call.computed(), splits.of_queries());
    let mut out = device.array(outputs.out.dtype(), dims.per_query(dims.value_dim))?;
    let mut lse = device.array(ElementType::F32, dims.per_query(1))?;
    let views = inputs.as_ref().map(Strided::view);
    let (keys, computed) =
        (OwnKeys::in_order(views.k, views.v), Outputs::new(out.view_mut(), lse.view_mut()));
    let made = attend(call, exchange.link, views, &keys, computed)?;
    exchange.gather_heads(&of_queries, out.view(), outputs.out, Combine::Replace)?;
    exchange.gather_heads(&of_queries, lse.view(), outputs.lse, Combine::Replace)?;
    Ok(Made { out: made.out.or(Some(out)), inputs: Some(inputs), ..made })
}

/// Pass-q: every rank takes all the queries through its own `keys`.
fn pass_queries<D: Device>(
    call: &mut Call,
    mut exchange: AllToAll<D>,
    given: Inputs<View<D::Memory>>,
    keys: &OwnKeys<D::Memory>,
    outputs: Outputs<ViewMut<D::Memory>>,
) -> Result<Made<D::Buffer>> {
    let splits = HeadSplits::new(call, exchange.members);
    let bias = splits.scatter_dense(&mut exchange, given.bias, &mut call.bias_rows)?;
    let visible = splits.scatter_dense(&mut exchange, given.visible, &mut call.visible_rows)?;
    let (AllToAll { link, members }, dims) = (exchange, call.computed());
    let (device, counters) = (link.device, link.counters);
    let mut exchange = QueryExchange { link, members, rounds: &call.plan.rounds };
    let q = exchange.all_gather(given.q)?;

    let [bias, visible] = [&bias, &visible].map(|dense| dense.as_ref().map(Strided::view));
    let inputs = Inputs { q: q.view(), bias, visible, ..given };
    let mut states =
        device.array(ElementType::F32, dims.per_query(STATE_HEADER + dims.value_dim))?;
    let mut no_lse = device.array(ElementType::F32, [0; 4])?;
    let computed = Outputs::new(states.view_mut(), no_lse.view_mut());
    let kernel = run_kernel(call, exchange.link, inputs, keys, Goal::State, computed)?;

    let (states, sinks) = (exchange.reduce_scatter(states)?, call.scores.sinks.as_deref());
    counters
        .computing(|| device.finalize(states.memory.borrow(), sinks, outputs.out, outputs.lse))?;
    Ok(Made { kernel, softmax: Some(states), out: None, inputs: None })
}
