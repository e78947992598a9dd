//! One call of the engine, on Burn's tensors.

use std::sync::Arc;

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Tensor},
};
use comm_core::Communicator;
use ring_attention_engine::{
    self as engine, Backward, Dimensions, Error, Forward, Inputs, Result, Saved, ScoreOptions,
    Strategy, Strided, Wanted,
    support::{require, zeroed},
};

use crate::{
    autodiff::{Differentiable, Results, Tape, untracked},
    device::{Lender, Like, check_devices, detached},
    scores::Scores,
};

/// The results of a call, for this rank's queries. `out` and `lse` are differentiable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `[batch, heads, queries, value size]`, in the dtype of `q`.
    pub out: Tensor<4>,
    /// `[batch, heads, queries]` in f32: the natural logarithm of each row's sum of e^score.
    pub lse: Tensor<3>,
    /// If [asked for](Scores::max_logits), `[heads]` in f32: each head's largest visible score over
    /// all batch entries and ranks, or -inf if it has none. It leaves out sinks, and has no gradient.
    pub max_logits: Option<Tensor<1>>,
    /// The strategy that ran. It is never [`Strategy::Auto`].
    pub strategy: Strategy,
    /// The kernel that ran: on the CPU its [instruction set](crate::RingAttention::kernel); on CUDA `wgmma`
    /// for Hopper's, `fma` in f32, else `mma`; on wgpu `cmma` if it used the matrix units, else `tiles`.
    pub kernel: &'static str,
}

/// The arguments of a call, as the user gave them.
pub(crate) struct Arguments<'a> {
    pub(crate) q: Tensor<4>,
    pub(crate) k: Tensor<4>,
    pub(crate) v: Tensor<4>,
    pub(crate) scores: &'a Scores,
}

/// The same, as the engine takes them, with the memory for its results.
struct Lent<D: Lender> {
    inputs: Inputs<Strided<D::Shared>>,
    options: ScoreOptions,
    like_out: Like,
    out: Strided<D::Shared>,
    lse: Strided<D::Shared>,
}

impl Arguments<'_> {
    /// Runs the forward pass, and puts its results into Burn's graph.
    pub(crate) fn run<D: Lender>(
        self,
        attention: &engine::Attention,
        tape: &Arc<Tape>,
        device: D,
    ) -> Result<Output> {
        let rank = attention.rank();
        let Lent { inputs, options, like_out, mut out, mut lse } =
            self.lend(&device).map_err(|error| rank.refuse(error))?;
        let views = inputs.as_ref().map(Strided::view);
        let mut forward = Forward::new(&device, views, out.view_mut(), lse.view_mut());
        (forward.scores, forward.wanted) = (options, self.wanted());
        let engine::Outcome { strategy, kernel, max_logits, saved, .. } =
            device.call(rank, || attention.forward(forward))?;

        let number = saved.as_ref().map(Saved::number);
        let pass = saved.map(|saved| BackwardPass {
            attention: attention.clone(),
            device: device.clone(),
            like_out,
            gradients: self.gradients_like(&inputs),
            out: saved.needs_out().then(|| out.clone()),
            inputs: saved.needs_inputs().then_some(inputs),
            saved,
        });
        let adopted = || -> Result<_> {
            let (out, shape) = (like_out.adopt(&device, out)?, &like_out.shape[..3]);
            Ok(Results {
                out,
                lse: device.adopt(lse.into_memory(), DType::F32, shape, DType::F32)?,
            })
        };
        let results = adopted().inspect_err(|error| rank.abort(&error.to_string()))?;
        let home = self.q.device().without_autodiff();
        let Results { out, lse } = match number.zip(pass) {
            Some((number, pass)) => {
                tape.record(number, &home, self.into_parents(), results, |grads| pass.run(grads))?
            }
            None if self.uses_autodiff() => untracked(self.into_parents(), results),
            None => results,
        };
        Ok(Output {
            out: Tensor::from_dispatch(out),
            lse: Tensor::from_dispatch(lse),
            max_logits: max_logits
                .map(|logits| Tensor::from_data(&logits[..], (&home, DType::F32))),
            strategy,
            kernel,
        })
    }

    fn lend<D: Lender>(&self, device: &D) -> Result<Lent<D>> {
        let Self { q, k, v, scores } = self;
        // A device may widen them, after which the engine could not tell.
        for (name, dtype) in [("k", k.dtype()), ("v", v.dtype())] {
            let (given, expected) = (dtype.name(), q.dtype().name());
            require!(
                dtype == q.dtype() || q.dtype() == DType::F64,
                "{name} is {given}, but q is {expected}"
            );
        }
        let devices = [("q", q), ("k", k), ("v", v)].map(|(name, x)| (name, x.device()));
        check_devices(devices.into_iter().chain(scores.devices()))?;
        let Dimensions { batch, heads, queries, value_dim, .. } =
            Dimensions::new(q.dims(), k.dims(), v.dims())?;

        let mut tensors = Inputs::new(q, k, v).map(detached);
        tensors.bias = scores.bias.as_ref().map(detached);
        tensors.visible =
            scores.visible.clone().map(|mask| mask.without_autodiff().into_dispatch());
        let inputs = tensors.try_map(|name, tensor| device.lend(name, tensor))?;
        let like_out =
            Like { shape: [batch, heads, queries, value_dim], ..Like::input(q.dtype(), &inputs.q) };
        Ok(Lent {
            options: scores.options()?,
            out: like_out.reserve(device)?,
            lse: Like::wide(DType::F32, [batch, heads, queries, 1]).reserve(device)?,
            inputs,
            like_out,
        })
    }

    fn uses_autodiff(&self) -> bool {
        let Scores { sinks, bias, .. } = self.scores;
        [&self.q, &self.k, &self.v].into_iter().chain(bias).any(Tensor::is_autodiff)
            || sinks.as_ref().is_some_and(Tensor::is_autodiff)
    }

    fn wanted(&self) -> Wanted {
        let mut wanted = Wanted::NONE;
        [wanted.q, wanted.k, wanted.v] = [&self.q, &self.k, &self.v].map(Tensor::is_tracked);
        wanted.sinks = self.scores.sinks.as_ref().is_some_and(Tensor::is_tracked);
        wanted.bias = self.scores.bias.as_ref().is_some_and(Tensor::is_tracked);
        wanted
    }

    /// For each input that is tracked.
    fn gradients_like<R>(&self, lent: &Inputs<Strided<R>>) -> Differentiable<Like> {
        let like = |x: &Tensor<4>, lent| x.is_tracked().then(|| Like::input(x.dtype(), lent));
        let sinks = self.scores.sinks.as_ref().filter(|sinks| sinks.is_tracked());
        let bias = self.scores.bias.as_ref().filter(|bias| bias.is_tracked());
        Differentiable {
            q: like(&self.q, &lent.q),
            k: like(&self.k, &lent.k),
            v: like(&self.v, &lent.v),
            sinks: sinks.map(|sinks| Like::wide(sinks.dtype(), [1, 1, 1, sinks.dims()[0]])),
            bias: bias.map(|bias| Like::wide(bias.dtype(), bias.dims())),
        }
    }

    fn into_parents(self) -> Differentiable<DispatchTensor> {
        let [q, k, v] = [self.q, self.k, self.v].map(|x| Some(x.into_dispatch()));
        let sinks = self.scores.sinks.clone().map(Tensor::into_dispatch);
        Differentiable { q, k, v, sinks, bias: self.scores.bias.clone().map(Tensor::into_dispatch) }
    }
}

/// All that a call keeps until its backward pass.
struct BackwardPass<D: Lender> {
    attention: engine::Attention,
    device: D,
    saved: Saved<D::Buffer>,
    inputs: Option<Inputs<Strided<D::Shared>>>,
    out: Option<Strided<D::Shared>>,
    like_out: Like,
    gradients: Differentiable<Like>,
}

impl<D: Lender> BackwardPass<D> {
    /// From the gradients of those results that the loss depends on.
    fn run(
        self,
        upstream: Results<Option<DispatchTensor>>,
    ) -> Result<Differentiable<DispatchTensor>> {
        let (device, rank) = (&self.device, self.attention.rank());
        let refuse = |error: Error| rank.refuse(error);
        let grad_out = match upstream.out {
            Some(gradient) => device.lend("the gradient of out", gradient),
            None => self.zero_grad_out(),
        };
        let grad_out = grad_out.map_err(refuse)?;
        let grad_lse = upstream.lse.map(|gradient| {
            device.lend(
                "the gradient of lse",
                Tensor::<3>::from_dispatch(gradient).unsqueeze_dim::<4>(3).into_dispatch(),
            )
        });
        let grad_lse = grad_lse.transpose().map_err(refuse)?;
        let Differentiable { q, k, v, sinks, bias } = self.gradients;
        let likes = [q, k, v, bias];
        let reserved = likes.map(|like| like.map(|like| like.reserve(device)).transpose());
        let mut arrays = reserved.into_iter().collect::<Result<Vec<_>>>().map_err(refuse)?;
        let mut of_sinks = sinks.map(|like| vec![0.0; like.shape[3]]);

        let mut backward = Backward::new(device, &self.saved, grad_out.view());
        backward.inputs = self.inputs.as_ref().map(|inputs| inputs.as_ref().map(Strided::view));
        backward.out = self.out.as_ref().map(Strided::view);
        backward.grad_lse = grad_lse.as_ref().map(Strided::view);
        let gradients = &mut backward.gradients;
        gradients.sinks = of_sinks.as_deref_mut();
        let places = [&mut gradients.q, &mut gradients.k, &mut gradients.v, &mut gradients.bias];
        for (place, array) in places.into_iter().zip(&mut arrays) {
            *place = array.as_mut().map(Strided::view_mut);
        }
        device.call(rank, || self.attention.backward(backward))?;

        let adopted = || -> Result<_> {
            let mut tensors = likes
                .into_iter()
                .zip(arrays)
                .map(|(like, array)| Some(like?.adopt(device, array?)));
            let [q, k, v, bias] = [(); 4].map(|()| tensors.next().flatten().transpose());
            let sinks = sinks.zip(of_sinks).map(|(like, values)| {
                device.adopt(device.copy_of(&values)?, DType::F32, &[values.len()], like.dtype)
            });
            Ok(Differentiable { q: q?, k: k?, v: v?, sinks: sinks.transpose()?, bias: bias? })
        };
        adopted().inspect_err(|error| rank.abort(&error.to_string()))
    }

    /// For a loss that depends on the log-sum-exp alone: one row of zeros, which every query shares.
    fn zero_grad_out(&self) -> Result<Strided<D::Shared>> {
        let Like { held, shape, .. } = self.like_out;
        let row = self.device.copy_of(&zeroed(&shape[3..])?)?;
        Ok(Strided::new(row, held, shape).with_strides([0; 3]))
    }
}
