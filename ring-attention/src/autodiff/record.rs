//! Puts a call into Burn's graph.
//!
//! A node has one output, and a call has two, of different dtypes. So a call is three nodes: its own,
//! whose parents are the inputs and whose value is a zero, and one child of it for `out` and one for
//! `lse`. The children only set their gradients aside. The call's node runs after both, and does the
//! backward pass with whichever are there.
//!
//! Burn may keep an abandoned node for ever. So the nodes own nothing: all that a call keeps is on the
//! rank's [`Tape`].

use std::sync::{Arc, Weak};

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Device, Tensor},
};
use ring_attention_engine::{Error, Result};

use super::{
    backward::unwind,
    op::{Parents, custom_op, only},
    probes::ReachProbe,
    tape::{Entry, Results, Tape, Upstream},
};

/// Something for each input of a call that is there and can have a gradient.
#[derive(Clone, Copy)]
pub(crate) struct Differentiable<T> {
    pub(crate) q: Option<T>,
    pub(crate) k: Option<T>,
    pub(crate) v: Option<T>,
    pub(crate) sinks: Option<T>,
    pub(crate) bias: Option<T>,
}

impl From<Differentiable<DispatchTensor>> for Parents {
    fn from(Differentiable { q, k, v, sinks, bias }: Differentiable<DispatchTensor>) -> Self {
        [q, k, v, sinks, bias]
    }
}

fn zero(device: &Device) -> DispatchTensor {
    Tensor::<1>::zeros([1], (device, DType::F32)).into_dispatch()
}

/// The `results` of a call that has no backward pass. They still use autodiff if its `inputs` do.
pub(crate) fn untracked(
    inputs: Differentiable<DispatchTensor>,
    results: Results<DispatchTensor>,
) -> Results<DispatchTensor> {
    let parents = Parents::from(inputs);
    Results {
        out: custom_op(results.out, parents.clone(), None, |_| only(None)),
        lse: custom_op(results.lse, parents, None, |_| only(None)),
    }
}

impl Tape {
    /// The `results` of the call with this `number`, as tensors that depend on its `inputs`.
    pub(crate) fn record(
        self: &Arc<Self>,
        number: u64,
        device: &Device,
        inputs: Differentiable<DispatchTensor>,
        results: Results<DispatchTensor>,
        backward: impl FnOnce(Upstream) -> Result<Differentiable<DispatchTensor>> + Send + 'static,
    ) -> Result<Results<DispatchTensor>> {
        let (probe, alive, tape) = (ReachProbe::default(), Arc::new(()), Arc::downgrade(self));
        let node = custom_op(zero(device), inputs.into(), Some(probe.witness()), move |_| {
            differentiate(&tape, number).unwrap_or_else(|error| unwind(error))
        });
        let child = |value, place: fn(&mut Upstream) -> &mut Option<DispatchTensor>| {
            let (tape, device, alive) = (Arc::downgrade(self), device.clone(), alive.clone());
            custom_op(value, only(Some(node.clone())), None, move |gradient| {
                // The node holds this for as long as Burn keeps it, which is how the tape can tell.
                let _ = &alive;
                if let Some(tape) = tape.upgrade() {
                    tape.set_aside(number, |upstream| *place(upstream) = Some(gradient));
                }
                only(Some(zero(&device)))
            })
        };
        let results = Results {
            out: child(results.out, |upstream| &mut upstream.out),
            lse: child(results.lse, |upstream| &mut upstream.lse),
        };
        let entry = Entry {
            node: Tensor::from_dispatch(node),
            probe,
            results: Arc::downgrade(&alive),
            upstream: Upstream::default(),
            backward: Box::new(|upstream| backward(upstream).map(Parents::from)),
        };
        drop(alive);
        if self.push(number, entry) {
            self.release_dead_calls(None)?;
        }
        Ok(results)
    }
}

/// The backward pass of the call with this number.
fn differentiate(tape: &Weak<Tape>, number: u64) -> Result<Parents> {
    let gone =
        || Error::InvalidInput("the RingAttention was dropped before the backward pass".into());
    let Entry { upstream, backward, .. } = tape.upgrade().ok_or_else(gone)?.take(number)?;
    backward(upstream)
}
