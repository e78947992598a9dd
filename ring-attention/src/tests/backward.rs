//! The backward pass at sizes that fill its schedule, and within Burn's graph.

use std::panic;

use burn::tensor::{DType, Device, GradientCheckpointingStrategy, Tensor};
use comm_core::{CommError, Communicator, conformance::on_each_rank};

use super::{
    array::Array,
    case::{Case, Machine},
    reference,
};
use crate::{Attention, Error, Layout, RingAttention, Sequence, Strategy, kernel::cpu::Isa};

#[test]
fn many_cells_give_the_right_gradients_and_the_same_bits_on_any_threads() {
    let sequence = Sequence::new(2500).queries(450).query_offset([1500]).window_right(600);
    let mut case = Case::random(sequence, [1, 4, 2, 5, 3], DType::F32, 8).trained();
    case.options.bias = Some(Array::random([1, 1, 1, 2500], DType::F32, 9));
    for isa in Isa::available() {
        let run = |threads| case.run(Machine { isa, threads, ..Machine::with_ranks(1) }.rings());
        let results = run(1);
        case.assert_right(&results);
        assert!([1, 2, 5].into_iter().all(|threads| run(threads).bits() == results.bits()));
    }
}

#[test]
fn the_bf16_error_does_not_grow_with_the_ranks() {
    let case =
        Case::random(Sequence::new(640).causal(), [1, 2, 1, 32, 32], DType::BF16, 6).trained();
    let exact = reference::solve(&case).exact;
    let errors = |ranks, strategy| {
        let case = Case { sequence: case.sequence.clone().strategy(strategy), ..case.clone() };
        let got = case.run(Machine::with_ranks(ranks).rings());
        let gradients = got.gradients.iter().flatten().zip(exact.gradients.iter().flatten());
        let error = |(got, exact): (&Array, &Array)| {
            got.values.iter().zip(&exact.values).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
        };
        gradients.chain([(&got.out, &exact.out)]).map(error).collect::<Vec<_>>()
    };
    let alone = errors(1, Strategy::Ring);
    assert_eq!(alone.len(), 4);
    for &strategy in &Strategy::FIXED[..4] {
        let split = errors(32, strategy);
        assert!(
            alone.iter().zip(&split).all(|(alone, split)| *split <= 1.1 * alone),
            "{strategy}: {alone:?} {split:?}"
        );
    }
}

/// Attention over 6 tokens, and this rank's part of some values, as a leaf.
pub(super) fn leaf(ring: &RingAttention, seed: u64) -> (Attention, Tensor<4>) {
    let attention = ring.prepare(Sequence::new(6).causal().layout(Layout::Striped)).unwrap();
    let whole = Array::random([1, 2, 6, 4], DType::F32, seed).tensor(DType::F32);
    let x = attention.shard(whole, 2).unwrap().autodiff().require_grad();
    (attention, x)
}

pub(super) fn attend(attention: &Attention, x: &Tensor<4>) -> Tensor<4> {
    attention.forward(x.clone(), x.clone(), x.clone()).unwrap()
}

#[test]
fn layers_with_checkpointing_and_plain_backward_give_the_same_gradients() {
    let gradient = |ranks, checkpointing| {
        on_each_rank(Machine::with_ranks(ranks).rings(), move |ring| {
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
        gradient(ranks, checkpointing).assert_near(&plain, DType::F32, "the gradient");
    }
}

#[test]
fn a_rank_whose_loss_ignores_attention_still_does_its_part() {
    let gradient = |connected: bool| {
        on_each_rank(Machine::with_ranks(2).rings(), move |ring| {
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
    let texts = on_each_rank(Machine::with_ranks(2).rings(), |ring| {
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
    on_each_rank(Machine::with_ranks(2).rings(), |ring| {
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
    on_each_rank(Machine::with_ranks(3).rings(), |ring| {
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
    let error =
        Machine::with_ranks(1).rings()[0].backward(&Tensor::<1>::zeros([1], &Device::flex()));
    assert!(matches!(error, Err(Error::InvalidInput(_))));
}
