//! Attention in Burn's graph.
//!
//! A node has one output, and a call has two, of different dtypes. So a call is three nodes: a hub,
//! whose parents are the inputs and whose value is a zero, and one child of it for `out` and one for
//! `lse`. The children only set their gradients aside. The hub runs after both, and does the backward
//! pass with whichever are there.

mod graft;

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, Device, Gradients, Tensor},
};
use graft::{PARENTS, graft};

use crate::{
    Error, Output, Result, RingAttention,
    call::Call,
    error::require,
    kernel::{Precision, Rows},
    processor::Processor,
    ring::Ring,
};

thread_local! {
    /// Whether this thread is in [`RingAttention::backward`], which turns an unwind into an error.
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// A rank's calls that need gradients.
#[derive(Default)]
pub(crate) struct Tape(Mutex<(u64, Vec<Tensor<1>>)>);

impl Tape {
    /// How many there have been, and the hubs of those since the last backward pass.
    fn with<T>(&self, work: impl FnOnce(&mut u64, &mut Vec<Tensor<1>>) -> T) -> T {
        let (count, hubs) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        work(count, hubs)
    }
}

/// All that the backward pass of a call keeps.
struct Saved<P: Processor> {
    /// Burn may keep an abandoned graph for ever, which must not keep the rank in the job.
    ring: Weak<Ring>,
    call: Call<P>,
    number: u64,
    /// out and lse.
    results: [DispatchTensor; 2],
    gradients: Mutex<[Option<DispatchTensor>; 2]>,
    /// Of each input.
    metadata: [Option<(Vec<usize>, DType)>; PARENTS],
}

fn zero(device: &Device) -> DispatchTensor {
    Tensor::<1>::zeros([1], (device, DType::F32)).into_dispatch()
}

/// The results of `call` as tensors that depend on its `inputs`: q, k, v, the sinks and the bias.
pub(crate) fn record<P: Processor>(
    (ring, device): (&Arc<Ring>, Device),
    call: Call<P>,
    inputs: [Option<DispatchTensor>; PARENTS],
    (results, kernel): ([DispatchTensor; 2], &'static str),
) -> Output {
    let strategy = call.plan.method.strategy;
    let saved = Arc::new(Saved {
        ring: Arc::downgrade(ring),
        call,
        number: ring.tape.with(|count, _| *count),
        results: results.clone(),
        gradients: Mutex::default(),
        metadata: inputs
            .each_ref()
            .map(|input| input.as_ref().map(|x| (x.shape().to_vec(), x.dtype()))),
    });
    let set_aside = |index: usize| {
        let (saved, device) = (saved.clone(), device.clone());
        move |gradient| {
            saved.gradients.lock().unwrap_or_else(PoisonError::into_inner)[index] = Some(gradient);
            [Some(zero(&device)), None, None, None, None]
        }
    };
    let rules = [set_aside(0), set_aside(1)];
    let hub: Tensor<1> = graft(zero(&device), inputs, move |_| {
        saved.backward().unwrap_or_else(|error| unwind(error))
    });
    if hub.is_tracked() {
        ring.tape.with(|count, hubs| {
            *count += 1;
            hubs.push(hub.clone());
        });
    }
    let parents = || [Some(hub.clone().into_dispatch()), None, None, None, None];
    let ([out, lse], [of_out, of_lse]) = (results, rules);
    Output {
        out: graft(out, parents(), of_out),
        lse: graft(lse, parents(), of_lse),
        strategy,
        kernel,
    }
}

/// Burn's backward pass cannot return an error.
fn unwind(error: Error) -> ! {
    if CATCHING.get() {
        panic::resume_unwind(Box::new(error));
    }
    panic!(
        "the backward pass of attention failed: {error} (RingAttention::backward returns this as an error)"
    );
}

impl<P: Processor> Saved<P> {
    fn backward(&self) -> Result<[Option<DispatchTensor>; PARENTS]> {
        let ring = self.ring.upgrade().ok_or_else(|| {
            Error::InvalidInput("the RingAttention was dropped before the backward pass".into())
        })?;
        ring.tape.with(|_, hubs| hubs.clear());
        let [of_out, of_lse] =
            std::mem::take(&mut *self.gradients.lock().unwrap_or_else(PoisonError::into_inner));
        let intent = format!("the backward pass of call {}, {}", self.number, self.call);
        let (processor, precision) = (&self.call.processor, self.call.precision);
        ring.together(Ok(intent), |_, workspace| {
            let rows = |tensor, like: &DispatchTensor, precision| match tensor {
                Some(tensor) => processor.rows("a gradient", tensor, precision),
                None => processor.zeros(&like.shape(), precision).map(Rows::from),
            };
            let [out, lse] = &self.results;
            let upstream = [
                rows(Some(out.clone()), out, precision)?,
                rows(Some(lse.clone()), lse, Precision::F32)?,
                rows(of_out, out, precision)?,
                rows(of_lse, lse, Precision::F32)?,
            ];
            let computed = self.call.backward(&ring, workspace, upstream)?;
            let mut gradients = [const { None }; PARENTS];
            for ((gradient, values), input) in
                gradients.iter_mut().zip(computed).zip(&self.metadata)
            {
                if let (Some(values), Some((shape, dtype))) = (values, input) {
                    *gradient = Some(processor.tensor(values, shape, *dtype)?);
                }
            }
            Ok(gradients)
        })
    }
}

impl RingAttention {
    /// `loss.backward()`, with a lost peer or a disagreement as an error instead of a panic.
    ///
    /// It goes through every call of attention that has needed gradients since the last backward
    /// pass, even if this rank's loss does not depend on it, so that the rank still does its part for
    /// the others. To keep two graphs apart until each has its own backward pass, use
    /// `loss.backward()`.
    pub fn backward<const D: usize>(&self, loss: &Tensor<D>) -> Result<Gradients> {
        let hubs = self.ring.tape.with(|_, hubs| std::mem::take(hubs));
        let run = || {
            let root = hubs.into_iter().fold(loss.clone().sum(), |root, hub| {
                root + hub.to_device(&loss.device()).cast(loss.dtype())
            });
            require!(
                root.is_tracked(),
                "nothing needs gradients: make the inputs on an autodiff device"
            );
            Ok(root.backward())
        };
        let outer = CATCHING.replace(true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(run));
        CATCHING.set(outer);
        let outcome = outcome.unwrap_or_else(|payload| {
            let text = payload
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(payload.downcast_ref::<&str>().copied());
            let burn = || {
                Error::InvalidInput(format!(
                    "Burn's backward pass failed: {}",
                    text.unwrap_or("no reason given")
                ))
            };
            Err(payload.downcast_ref::<Error>().cloned().unwrap_or_else(burn))
        });
        // A rank that had fewer calls than the others is found out here, and not left to be waited for.
        let intent = outcome.as_ref().map(|_| "the end of a backward pass").map_err(Error::clone);
        self.ring.together(intent, |_, _| outcome)
    }
}
