//! Attention in Burn's graph.
//!
//! A node has one output, and a call has two, of different dtypes. So a call is three nodes: a hub,
//! whose parents are the inputs and whose value is a zero, and one child of it for `out` and one for
//! `lse`. The children only set their gradients aside. The hub runs after both, and does the backward
//! pass with whichever are there.
//!
//! Burn may keep an abandoned node for ever. So the nodes own nothing: all that a call keeps is on the
//! rank's [`Tape`].

mod backward;
mod graft;
mod probes;
mod tape;

use std::sync::{Arc, Weak};

use backward::unwind;
use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, Device, Tensor},
};
use graft::{PARENTS, Parents, graft, only};
use probes::Visit;
use tape::Entry;
pub(crate) use tape::Tape;

use crate::{
    Error, Output, Result,
    call::Call,
    kernel::{Precision, Rows, Wanted},
    processor::Processor,
    ring::Ring,
};

/// The gradients of `out` and of `lse`, as far as the loss depends on them.
type Upstream = [Option<DispatchTensor>; 2];

fn zero(device: &Device) -> DispatchTensor {
    Tensor::<1>::zeros([1], (device, DType::F32)).into_dispatch()
}

/// The results of `call` as tensors that depend on its `inputs`: q, k, v, the sinks and the bias.
pub(crate) fn record<P: Processor>(
    (ring, device): (&Arc<Ring>, Device),
    call: Call<P>,
    inputs: Parents,
    ([out, lse], kernel): ([DispatchTensor; 2], &'static str),
) -> Result<Output> {
    let strategy = call.plan.method.strategy;
    if call.wanted == Wanted::default() {
        // The results still use autodiff if the inputs do.
        let (out, lse) = (
            graft(out, inputs.clone(), None, |_| only(None)),
            graft(lse, inputs, None, |_| only(None)),
        );
        return Ok(Output { out, lse, strategy, kernel });
    }

    let metadata =
        inputs.each_ref().map(|input| input.as_ref().map(|x| (x.shape().to_vec(), x.dtype())));
    let (number, visit, results) = (ring.tape.next_number(), Visit::default(), Arc::new(()));
    let weak = Arc::downgrade(ring);
    let hub: Tensor<1> = graft(zero(&device), inputs, Some(&visit), move |_| {
        differentiate(&weak, number).unwrap_or_else(|error| unwind(error))
    });
    let set_aside = |index: usize| {
        let (ring, device, results) = (Arc::downgrade(ring), device.clone(), results.clone());
        move |gradient| {
            // The node holds this for as long as Burn keeps it, which is how the tape can tell.
            let _ = &results;
            if let Some(ring) = ring.upgrade() {
                ring.tape.set_aside(number, index, gradient);
            }
            only(Some(zero(&device)))
        }
    };
    let parent = || only(Some(hub.clone().into_dispatch()));
    let (out, lse) =
        (graft(out, parent(), None, set_aside(0)), graft(lse, parent(), None, set_aside(1)));

    let pass = Pass { call, number, metadata };
    let backward = Box::new(move |ring: &Ring, upstream| pass.run(ring, upstream));
    let (results, upstream) = (Arc::downgrade(&results), Upstream::default());
    if ring.tape.push(number, Entry { hub, visit, results, upstream, backward }) {
        ring.release_dead_calls(None)?;
    }
    Ok(Output { out, lse, strategy, kernel })
}

/// The backward pass of the call with this number.
fn differentiate(ring: &Weak<Ring>, number: u64) -> Result<Parents> {
    let gone =
        || Error::InvalidInput("the RingAttention was dropped before the backward pass".into());
    let ring = ring.upgrade().ok_or_else(gone)?;
    let Entry { upstream, backward, .. } = ring.tape.take(number)?;
    backward(&ring, upstream)
}

/// A backward pass that has yet to run.
struct Pass<P: Processor> {
    call: Call<P>,
    number: u64,
    /// The shape and dtype of each input.
    metadata: [Option<(Vec<usize>, DType)>; PARENTS],
}

impl<P: Processor> Pass<P> {
    fn run(&self, ring: &Ring, [of_out, of_lse]: Upstream) -> Result<Parents> {
        let Call { processor, precision, dims, .. } = &self.call;
        let intent = format!("the backward pass of call {}, {}", self.number, self.call);
        ring.together(Ok(intent), |_, workspace| {
            let rows = |gradient, columns, precision| match gradient {
                Some(gradient) => processor.rows("a gradient", gradient, precision),
                None => {
                    let shape = [dims.batch, dims.heads, dims.queries, columns];
                    processor.zeros(&shape, precision).map(Rows::from)
                }
            };
            let upstream =
                [rows(of_out, dims.value_dim, *precision)?, rows(of_lse, 1, Precision::F32)?];
            let computed = self.call.backward(ring, workspace, upstream)?;
            let mut gradients = Parents::default();
            for ((gradient, values), input) in
                gradients.iter_mut().zip(computed).zip(&self.metadata)
            {
                if let (Some((values, of)), Some((shape, dtype))) = (values, input) {
                    *gradient = Some(processor.tensor((values.into(), of), shape, *dtype)?);
                }
            }
            Ok(gradients)
        })
    }
}
