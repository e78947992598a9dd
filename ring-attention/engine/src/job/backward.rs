//! The backward pass: a function of what the forward pass returned, and of the output's gradient.

use std::{
    borrow::{Borrow, BorrowMut},
    sync::Arc,
};

use comm_core::{Communicator, ElementType};

use super::{
    attention::Attention,
    call::{Call, check_array, check_inputs, check_output},
    inputs::{Inputs, Readable},
    saved::Saved,
    ulysses::HeadSplits,
};
use crate::{
    device::{Combine, Device, Geometry, KernelGradients, Strided, Upstream, View, ViewMut},
    error::{Error, Result, require},
    exec::{AllToAll, Link, OwnKeys},
    spec::{Kv, Wanted},
};

/// The arguments of [`Attention::backward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Backward<'a, D: Device> {
    /// Where the memory is, and the stream that the work joins.
    pub device: &'a D,
    /// What the forward pass returned.
    pub saved: Saved<&'a D::Memory>,
    /// What it read, in any strides. They can be left out unless [`Saved::needs_inputs`].
    pub inputs: Option<Inputs<View<'a, D::Memory>>>,
    /// The output that it wrote. It can be left out unless [`Saved::needs_out`].
    pub out: Option<View<'a, D::Memory>>,
    /// The loss's gradient by the output, in the output's shape and dtype.
    pub grad_out: View<'a, D::Memory>,
    /// The same for the log-sum-exp, if the loss depends on that.
    pub grad_lse: Option<View<'a, D::Memory>>,
    /// Where the results go.
    pub gradients: Gradients<'a, D::Memory>,
}

impl<'a, D: Device> Backward<'a, D> {
    /// With no inputs, output or gradients yet.
    pub fn new<B: Borrow<D::Memory>>(
        device: &'a D,
        saved: &'a Saved<B>,
        grad_out: View<'a, D::Memory>,
    ) -> Self {
        let saved = saved.as_ref().map(<B as Borrow<D::Memory>>::borrow);
        let gradients = Gradients { q: None, k: None, v: None, sinks: None, bias: None };
        Self { device, saved, inputs: None, out: None, grad_out, grad_lse: None, gradients }
    }
}

/// Memory for just those gradients that the forward pass was told are [`Wanted`]. It is overwritten.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients<'a, M: ?Sized = [u8]> {
    /// In the shape and dtype of q, with any strides.
    pub q: Option<ViewMut<'a, M>>,
    /// The same for k. It gets what the queries of all ranks contribute.
    pub k: Option<ViewMut<'a, M>>,
    /// The same for v.
    pub v: Option<ViewMut<'a, M>>,
    /// One for each head. It is this rank's share, to be summed over the ranks like a parameter's.
    pub sinks: Option<&'a mut [f32]>,
    /// In the shape of the bias, in f32, and contiguous from the start of its memory. If the bias has
    /// one row for all queries, it is this rank's share.
    pub bias: Option<ViewMut<'a, M>>,
}

impl<M: ?Sized> Gradients<'_, M> {
    fn reborrow(&mut self) -> Gradients<'_, M> {
        let [q, k, v, bias] = [&mut self.q, &mut self.k, &mut self.v, &mut self.bias]
            .map(|gradient| gradient.as_mut().map(Strided::view_mut));
        Gradients { q, k, v, bias, sinks: self.sinks.as_deref_mut() }
    }
}

impl Attention {
    /// Writes the gradients of a call that this attention made. It is collective, and changes nothing
    /// else, so it may be repeated.
    pub fn backward<D: Device>(&self, arguments: Backward<D>) -> Result<()> {
        let _guard = self.rank.guard();
        let _span = tracing::debug_span!("backward", rank = self.rank.rank()).entered();
        let Backward { device, saved: Saved { ref call, number, .. }, .. } = arguments;
        let signature = format!("the backward pass of call {number}, {call}{}", device.signature());
        device.on_stream(|| {
            let checked = self.check(&arguments).map(|()| signature);
            self.rank.linked(device, checked, |_, link| run(arguments, link))
        })
    }

    fn check<D: Device>(&self, arguments: &Backward<D>) -> Result<()> {
        let Backward { device, ref saved, ref gradients, .. } = *arguments;
        let Call { dims, given, precision, wanted, .. } = *saved.call;
        require!(
            Arc::ptr_eq(&saved.call.sharded, &self.sharded),
            "call {} was saved by another attention: give it to the one that made it",
            saved.number
        );
        let (inputs, out) = sources(arguments)?;
        let shapes = check_inputs(device, inputs)?;
        require!(
            !saved.needs_inputs() || shapes == given,
            "the inputs are {:?}, but those of the forward pass were {:?}",
            shapes.map(|input| (input.dtype, input.shape)),
            given.map(|input| (input.dtype, input.shape))
        );
        device.check_view("what was saved", saved.softmax)?;
        let wide = |shape| Geometry::contiguous(ElementType::F32, shape);
        check_array(device, "out", out, wide(saved.call.computed().per_query(dims.value_dim)))?;
        let like_out = Geometry::contiguous(precision.element(), dims.per_query(dims.value_dim));
        check_array(device, "grad_out", arguments.grad_out, like_out)?;
        if let Some(grad_lse) = arguments.grad_lse {
            check_array(device, "grad_lse", grad_lse, wide(dims.per_query(1)))?;
        }

        let Gradients { q, k, v, sinks, bias } = gradients;
        let [of_q, of_k, of_v, of_bias] = [q, k, v, bias].map(Option::is_some);
        let room = Wanted { q: of_q, k: of_k, v: of_v, sinks: sinks.is_some(), bias: of_bias };
        require!(
            room == wanted,
            "there is memory for the gradients of {room}, but the forward pass wanted {wanted}"
        );
        let like_bias = wide(given.bias.map_or([0; 4], |bias| bias.shape));
        for (name, gradient, expected) in [
            ("grad_q", q, given.q),
            ("grad_k", k, given.k),
            ("grad_v", v, given.v),
            ("grad_bias", bias, like_bias),
        ] {
            gradient.iter().try_for_each(|output| check_output(device, name, output, expected))?;
        }
        require!(
            bias.as_ref().is_none_or(|bias| bias.geometry == like_bias || like_bias.is_empty()),
            "grad_bias must be contiguous, from the start of its memory"
        );
        let (count, heads) = (sinks.as_ref().map_or(dims.heads, |sinks| sinks.len()), dims.heads);
        require!(count == heads, "grad_sinks has room for {count} of the {heads} heads of q");
        Ok(())
    }
}

/// The inputs and the f32 output of the forward kernel: those that were saved, or else the caller's.
#[expect(clippy::type_complexity, reason = "two views of one lifetime")]
fn sources<'a, D: Device>(
    arguments: &Backward<'a, D>,
) -> Result<(Inputs<View<'a, D::Memory>>, View<'a, D::Memory>)> {
    let missing = |name| {
        move || Error::InvalidInput(format!("the backward pass needs the forward pass's {name}"))
    };
    let inputs = arguments.saved.inputs.or(arguments.inputs).ok_or_else(missing("inputs"))?;
    Ok((inputs, arguments.saved.out.or(arguments.out).ok_or_else(missing("out"))?))
}

fn zeros<D: Device>(device: &D, shape: [usize; 4]) -> Result<Strided<D::Buffer>> {
    let mut array = device.array(ElementType::F32, shape)?;
    device.clear(array.memory.borrow_mut(), array.geometry.bytes()?)?;
    Ok(array)
}

fn run<D: Device>(arguments: Backward<D>, link: &mut Link<D>) -> Result<()> {
    let (inputs, out) = sources(&arguments)?;
    let Backward { device, saved, grad_out, grad_lse, mut gradients, .. } = arguments;
    let (call, inputs) = (&*saved.call, Readable::inputs(device, inputs)?);
    let (out, grad_out) = (Readable::rows(device, out)?, Readable::rows(device, grad_out)?);
    let grad_lse: Readable<D> = match grad_lse {
        Some(view) => Readable::InPlace(view),
        None => Readable::Owned(zeros(device, call.dims.per_query(1))?),
    };
    let upstream = Upstream {
        softmax: saved.softmax,
        out: out.view(),
        grad_out: grad_out.view(),
        grad_lse: grad_lse.view(),
    };
    let inputs = inputs.as_ref().map(Readable::view);
    match &call.plan.ulysses {
        None => differentiate(call, link, inputs, upstream, gradients.reborrow())?,
        Some(members) => {
            trade_heads(call, AllToAll { link, members }, inputs, upstream, gradients.reborrow())?;
        }
    }
    let mut written = [gradients.q, gradients.k, gradients.v, gradients.bias].into_iter().flatten();
    written.try_for_each(|gradient| device.check_written(gradient.memory))
}

/// Writes the gradients of the heads and tokens that this rank computes.
fn differentiate<D: Device>(
    call: &Call,
    link: &mut Link<D>,
    inputs: Inputs<View<D::Memory>>,
    upstream: Upstream<View<D::Memory>>,
    Gradients { q, k, v, sinks, bias }: Gradients<D::Memory>,
) -> Result<()> {
    let params = call.params(inputs);
    let executor = call.executor(&params);
    let own = KernelGradients { q, sinks, bias: bias.map(Strided::into_memory) };
    let mut kernel = link.counters.computing(|| link.device.backward(params, upstream, own))?;
    executor.run(link, &mut *kernel, &OwnKeys::in_order(inputs.k, inputs.v), Kv { k, v })
}

/// The same under Ulysses, whose `inputs` the forward pass has exchanged already.
fn trade_heads<D: Device>(
    call: &Call,
    mut exchange: AllToAll<D>,
    inputs: Inputs<View<D::Memory>>,
    upstream: Upstream<View<D::Memory>>,
    gradients: Gradients<D::Memory>,
) -> Result<()> {
    let (device, splits) = (exchange.link.device, HeadSplits::new(call, exchange.members));
    let (of_queries, of_keys) = (splits.of_queries(), splits.of_keys());
    let grad_out = exchange.scatter_heads(&of_queries, upstream.grad_out)?;
    let grad_lse = exchange.scatter_heads(&of_queries, upstream.grad_lse)?;
    let upstream = Upstream { grad_out: grad_out.view(), grad_lse: grad_lse.view(), ..upstream };

    // Where members share a K/V head, their parts of its gradient are added before they are rounded.
    let (shared, dtype) = (call.plan.method.shares_keys(&call.dims), call.precision.element());
    let kv_dtype = if shared { ElementType::F32 } else { dtype };
    let like = |wanted: bool, dtype, input: Option<View<D::Memory>>| {
        input.filter(|_| wanted).map(|input| device.array(dtype, input.shape())).transpose()
    };
    let mut q = like(call.wanted.q, dtype, Some(inputs.q))?;
    let mut k = like(call.wanted.k, kv_dtype, Some(inputs.k))?;
    let mut v = like(call.wanted.v, kv_dtype, Some(inputs.v))?;
    let mut bias = like(call.wanted.bias, ElementType::F32, inputs.bias)?;
    let sinks = gradients.sinks.map(|all| {
        all.fill(0.0);
        &mut all[call.share.heads.clone()]
    });
    let computed = Gradients {
        q: q.as_mut().map(Strided::view_mut),
        k: k.as_mut().map(Strided::view_mut),
        v: v.as_mut().map(Strided::view_mut),
        bias: bias.as_mut().map(Strided::view_mut),
        sinks,
    };
    differentiate(call, exchange.link, inputs, upstream, computed)?;

    if let Some((computed, target)) = q.zip(gradients.q) {
        exchange.gather_heads(&of_queries, computed.view(), target, Combine::Replace)?;
    }
    for (computed, target) in [k.zip(gradients.k), v.zip(gradients.v)].into_iter().flatten() {
        if !shared {
            exchange.gather_heads(&of_keys, computed.view(), target, Combine::Replace)?;
            continue;
        }
        let mut sums = zeros(device, target.shape())?;
        exchange.gather_heads(&of_keys, computed.view(), sums.view_mut(), Combine::Add)?;
        device.round(target, 0..call.dims.all_kv_heads(), sums.memory.borrow())?;
    }
    if let (Some((computed, target)), Some(rows)) = (bias.zip(gradients.bias), &call.bias_rows) {
        device.clear(target.memory, target.geometry.bytes()?)?;
        let split = splits.of_dense(rows, target.shape()[1]);
        exchange.gather_heads(&split, computed.view(), target, Combine::Add)?;
    }
    Ok(())
}
