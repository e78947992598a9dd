//! Which calls a backward pass runs, when there are several graphs or the ranks' losses differ.

use burn::{
    backend::{BackendTensor, DispatchKindConversion, DispatchTensor, Flex},
    tensor::{Bytes, Device, Gradients, Tensor},
};
use comm_core::{Communicator, testing::on_each_rank};

use super::{
    backward::{attend, leaf},
    support::{Array, rings},
};
use crate::{Attention, Error, RingAttention, Sequence};

fn on_two_ranks<T: Send + 'static>(
    work: impl Fn(&RingAttention) -> T + Clone + Send + 'static,
) -> Vec<T> {
    on_each_rank(rings(2), move |ring| work(&ring))
}

/// Two layers with a residual stream.
fn model(attention: &Attention, x: Tensor<4>) -> Tensor<4> {
    (0..2).fold(x, |x, _| attend(attention, &x.clone().tanh()) + x)
}

fn gradient(x: &Tensor<4>, all: crate::Result<Gradients>) -> Array {
    Array::of(x.grad(&all.unwrap()).unwrap())
}

#[test]
fn a_skipped_batch_costs_and_changes_nothing() {
    let run = |skipped: usize, kept: bool| {
        on_two_ranks(move |ring| {
            let (attention, x) = leaf(ring, 1);
            let spoilt = (0..skipped).map(|_| model(&attention, x.clone() * f32::NAN).sum());
            // One rank keeps them, as for a log.
            let _log: Vec<_> = spoilt.filter(|_| kept && ring.rank() == 0).collect();
            let before = ring.stats().pairs;
            let loss = model(&attention, x.clone()).sum();
            (gradient(&x, ring.backward(&loss)), ring.stats().pairs - before)
        })
    };
    assert_eq!(run(3, false), run(0, false));
    assert_eq!(run(3, true), run(0, false));
}

#[test]
fn two_graphs_each_have_their_own_backward_pass() {
    let run = |order: [usize; 2], together: bool| {
        on_two_ranks(move |ring| {
            let (attention, x) = leaf(ring, 1);
            let loss = |factor: usize| model(&attention, x.clone() * (factor + 1) as f32).sum();
            let early = together.then(|| [0, 1].map(loss));
            order.map(|index| {
                let loss = early.as_ref().map_or_else(|| loss(index), |early| early[index].clone());
                gradient(&x, ring.backward(&loss))
            })
        })
    };
    assert_eq!(run([0, 1], true), run([0, 1], false));
    assert_eq!(run([1, 0], true), run([1, 0], false));
}

/// As when a reward is read off the last token of two sequences, which one rank holds.
#[test]
fn a_rank_does_its_part_in_all_that_another_reaches_and_no_more() {
    for (holder, auxiliary) in [(0, false), (1, false), (0, true), (1, true)] {
        let run = |tied: bool| {
            on_two_ranks(move |ring| {
                let (attention, x) = leaf(ring, 1);
                let trunk = attend(&attention, &x.clone().sin());
                let [a, b] =
                    [1.0, 2.0].map(|factor| model(&attention, trunk.clone() * factor).sum());
                let _unused = model(&attention, x.clone() * f32::NAN);
                let own = if auxiliary { trunk.sum() } else { Tensor::zeros([1], &Device::flex()) };
                let loss = match (ring.rank() == holder, tied) {
                    (true, _) => own + b - a,
                    (false, true) => own + (b - a) * 0.0,
                    (false, false) => {
                        drop((a, b));
                        own
                    }
                };
                gradient(&x, ring.backward(&loss))
            })
        };
        for (got, expected) in run(false).iter().zip(run(true)) {
            got.assert_near(&expected, "the gradient");
        }
    }
}

#[test]
fn losses_whose_terms_come_in_different_orders_work() {
    let run = |swapped: bool| {
        on_two_ranks(move |ring| {
            let (attention, x) = leaf(ring, 1);
            let [a, b] = [1.0, 2.0].map(|factor| model(&attention, x.clone() * factor).sum());
            gradient(&x, ring.backward(&if swapped && ring.rank() == 1 { b + a } else { a + b }))
        })
    };
    assert_eq!(run(true), run(false));
}

#[test]
fn losses_that_each_reach_a_call_of_their_own_are_refused_on_every_rank() {
    on_two_ranks(|ring| {
        let (attention, x) = leaf(ring, 1);
        let losses = [1.0, 2.0].map(|factor| attend(&attention, &(x.clone() * factor)).sum());
        let text = ring.backward(&losses[ring.rank()]).err().unwrap().to_string();
        assert!(text.contains("backward pass of call 1"), "{text}");
    });
}

#[test]
fn a_graph_that_has_had_its_pass_is_refused_and_the_job_goes_on() {
    on_two_ranks(|ring| {
        let (attention, x) = leaf(ring, 1);
        let loss = || model(&attention, x.clone()).sum();
        let first = loss();
        let expected = gradient(&x, ring.backward(&first));
        let error = ring.backward(&first).err().unwrap();
        assert!(
            matches!(&error, Error::InvalidInput(text) if text.contains("consumed")),
            "{error}"
        );
        assert_eq!(gradient(&x, ring.backward(&loss())), expected);
    });
}

/// Tells whether anything still holds the tensor's memory.
fn watch(tensor: &Tensor<4>) -> std::sync::Weak<Bytes> {
    let plain = tensor.clone().without_autodiff().into_dispatch();
    match <DispatchTensor as DispatchKindConversion<Flex>>::try_into_backend(plain) {
        Ok(BackendTensor::Float(tensor)) => std::sync::Arc::downgrade(&tensor.data_arc()),
        _ => unreachable!("it is a float on the CPU"),
    }
}

#[test]
fn evaluating_on_an_autodiff_device_holds_a_bounded_number_of_calls() {
    const LAYERS: usize = 3;
    on_two_ranks(|ring| {
        let (attention, x) = leaf(ring, 1);
        let mut inputs = Vec::new();
        for _ in 0..20 {
            drop((0..LAYERS).fold(x.clone(), |x, _| {
                let input = x.clone().tanh();
                inputs.push(watch(&input));
                attend(&attention, &input) + x
            }));
            let held = inputs.iter().filter(|input| input.strong_count() > 0).count();
            assert!(held <= 2 * LAYERS, "{held} of {} calls are held", inputs.len());
        }
    });
}

#[test]
fn a_graph_as_deep_as_a_large_model_survives_the_search_for_dead_calls() {
    on_each_rank(rings(1), |ring| {
        let (attention, x) = leaf(&ring, 1);
        let deep = (0..6000).fold(x.clone(), |x, _| x + 0.0);
        let got = gradient(&x, ring.backward(&attend(&attention, &deep)));
        assert_eq!(got, gradient(&x, ring.backward(&attend(&attention, &x))));
    });
}

#[test]
fn threads_that_share_a_parameter_are_told_to_replicate_it() {
    for before_attention in [true, false] {
        let shared = Tensor::<4>::ones([1; 4], &Device::flex().autodiff()).require_grad();
        on_two_ranks(move |ring| {
            let attention = ring.prepare(Sequence::new(6)).unwrap();
            let own = Tensor::ones([1, 1, 3, 1], &shared.device()).require_grad();
            let x = if before_attention { own * shared.clone() } else { own };
            let out = attention.forward(x.clone(), x.clone(), x);
            let error = out.and_then(|out| ring.backward(&(out * shared.clone()))).err().unwrap();
            assert!(error.to_string().contains("replicate"), "{error}");
        });
    }
}
