//! The backward pass within Burn's graph.

use std::panic;

use burn::tensor::{Device, GradientCheckpointingStrategy, Tensor};
use comm_core::{CommError, Communicator, testing::on_each_rank};

use super::support::{Array, alone, random, rings};
use crate::{Attention, Error, Layout, RingAttention, Scores, Sequence};

/// Attention over 6 tokens, and this rank's part of some values, as a leaf.
pub(super) fn leaf(ring: &RingAttention, seed: u64) -> (Attention, Tensor<4>) {
    let attention = ring.prepare(Sequence::new(6).causal().layout(Layout::Striped)).unwrap();
    let whole = random([1, 2, 6, 4], seed);
    let x = attention.shard(whole, 2).unwrap().autodiff().require_grad();
    (attention, x)
}

pub(super) fn attend(attention: &Attention, x: &Tensor<4>) -> Tensor<4> {
    attention.forward(x.clone(), x.clone(), x.clone()).unwrap()
}

#[test]
fn layers_with_checkpointing_and_plain_backward_give_the_same_gradients() {
    let gradient = |ranks, checkpointing| {
        on_each_rank(rings(ranks), move |ring| {
            let (attention, mut x) = leaf(&ring, 1);
            if checkpointing {
                let strategy = GradientCheckpointingStrategy::Balanced;
                x = x
                    .without_autodiff()
                    .autodiff()
                    .with_gradient_checkpointing_strategy(strategy)
                    .require_grad();
            }
            let out =
                (0..3).fold(x.clone(), |x, _| attend(&attention, &x.clone().tanh()).sin() + x);
            let gradients = out.powi_scalar(2).sum().backward();
            Array::of(attention.gather(x.grad(&gradients).unwrap(), 2).unwrap())
        })
        .remove(0)
    };
    let plain = gradient(1, false);
    // With 8 ranks, two have no tokens.
    for (ranks, checkpointing) in [(1, true), (3, false), (3, true), (8, true)] {
        gradient(ranks, checkpointing).assert_near(&plain, "the gradient");
    }
}

#[test]
fn a_rank_whose_loss_ignores_attention_still_does_its_part() {
    let gradient = |connected: bool| {
        on_each_rank(rings(2), move |ring| {
            let (attention, x) = leaf(&ring, 1);
            let out = attend(&attention, &attend(&attention, &x));
            let loss = match (ring.rank(), connected) {
                (0, _) => out.sum(),
                (_, true) => out.sum() * 0.0,
                (_, false) => Tensor::zeros([1], &Device::flex()),
            };
            Array::of(x.grad(&ring.backward(&loss).unwrap()).unwrap())
        })
    };
    assert_eq!(gradient(false), gradient(true));
    assert!(gradient(false)[1].values.iter().any(|&value| value != 0.0));
}

#[test]
fn graphs_that_run_their_calls_in_different_orders_fail() {
    let texts = on_each_rank(rings(2), |ring| {
        let [(attention, x), (_, y)] = [1, 2].map(|seed| leaf(&ring, seed));
        let (a, b) = (attend(&attention, &x), attend(&attention, &y));
        let loss = if ring.rank() == 0 { a + b } else { b + a }.sum();
        let payload =
            panic::catch_unwind(panic::AssertUnwindSafe(|| loss.backward())).err().unwrap();
        *payload.downcast::<String>().unwrap()
    });
    for text in texts {
        assert!(
            text.contains("backward pass of call 0") && text.contains("backward pass of call 1"),
            "{text}"
        );
    }
}

#[test]
fn ranks_that_want_different_gradients_fail() {
    on_each_rank(rings(2), |ring| {
        let (attention, x) = leaf(&ring, 1);
        let k = if ring.rank() == 0 { x.clone() } else { x.clone().without_autodiff() };
        let text = attention.forward(x.clone(), k, x).unwrap_err().to_string();
        assert!(
            text.contains("gradients for [q, k, v]") && text.contains("gradients for [q, v]"),
            "{text}"
        );
    });
}

#[test]
fn a_peer_lost_before_the_backward_pass_is_a_typed_error() {
    on_each_rank(rings(3), |ring| {
        let (attention, x) = leaf(&ring, 1);
        let loss = attend(&attention, &x).sum();
        if ring.barrier().is_ok() && ring.rank() == 2 {
            return ring.abort("its disk is full");
        }
        let error = ring.backward(&loss).err().unwrap();
        assert!(matches!(error, Error::Comm(CommError::Aborted { peer: 2, .. })), "{error}");
    });
}

#[test]
fn a_loss_that_needs_no_gradients_is_refused() {
    let error = rings(1)[0].backward(&Tensor::<1>::zeros([1], &Device::flex()));
    assert!(matches!(error, Err(Error::InvalidInput(_))));
}

#[test]
fn the_backward_pass_drops_what_the_forward_pass_dropped() {
    // The output is linear in v, so the two sums below are equal only if the weights are the same.
    let (attention, scores) = (alone(Sequence::new(50).causal()), Scores::new().dropout(0.5));
    let [q, k, v, weights] = [1, 2, 3, 4].map(|seed| random([1, 1, 50, 8], seed));
    let v = v.autodiff().require_grad();
    let call = || attention.forward_with(q.clone(), k.clone(), v.clone(), &scores).unwrap().out;
    let loss = ((call() + call() * 2.0) * weights).sum();
    let of_v = v.grad(&loss.backward()).unwrap();
    let [loss, by_v] = [loss, (of_v * v.without_autodiff()).sum()].map(Array::of);
    assert_ne!(loss.values, [0.0]);
    loss.assert_within(&by_v, 1e-3, "the loss");
}
