//! Strided views, and a backward pass that depends on nothing but what it is given.

use std::borrow::Borrow;

use comm_core::testing::on_each_rank;
use proptest::prelude::*;

use super::{
    api::{alone, refused},
    array::Array,
    case::{Case, Machine},
    placed::{Order, Placed},
    random::{cases, machines},
    seeded,
};
use crate::{
    Backward, Device,
    ElementType::{F16, F32, F64},
    Forward, Inputs, Sequence,
    Strategy::{Ring, Ulysses},
    View, ViewMut, Wanted,
};

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn the_order_of_memory_changes_no_bit(case in cases(), machine in machines()) {
        let plain = Case { orders: Default::default(), ..case.clone() };
        prop_assert_eq!(case.run(machine.members()).bits(), plain.run(machine.members()).bits());
    }
}

#[test]
fn a_long_strided_cache_and_long_strided_gradients_give_the_bits_of_contiguous_ones() {
    let decoding = Case::random(Sequence::new(5000).queries(2), [2, 6, 3, 44, 76], F16, 1);
    let training = Case::random(Sequence::new(1700).causal(), [1, 2, 2, 8, 8], F32, 2).trained();
    for case in [decoding, training] {
        let machine = Machine { threads: 3, ..Machine::with_ranks(1) };
        let run = |order| Case { orders: [order; 4], ..case.clone() }.run(machine.members()).bits();
        assert!(Order::ALL.into_iter().all(|order| run(order) == run(Order::Contiguous)));
    }
}

#[test]
fn strides_of_zero_repeat_an_input() {
    let attention = alone(Sequence::new(3).causal()).unwrap();
    let (shape, row, values) = ([2, 2, 3, 1], [0.0f32], [1.0f32, 2.0, 3.0]);
    let zeros = View::from_slice(&row, shape).with_strides([0; 3]);
    let v = View::from_slice(&values, shape).with_strides([0, 0, 1]);
    let (mut out, mut lse) = ([0.0f32; 12], [0.0f32; 12]);
    let [to_out, to_lse] = [&mut out, &mut lse].map(|x| ViewMut::from_slice(x, shape));
    let cpu = attention.rank().cpu();
    attention.forward(Forward::new(cpu, Inputs::new(zeros, zeros, v), to_out, to_lse)).unwrap();
    assert_eq!(out, [[1.0, 1.5, 2.0]; 4].as_flattened());
}

#[test]
fn bad_views_are_refused_by_name_and_end_nothing() {
    let attention = alone(Sequence::new(3)).unwrap();
    let (shape, values) = ([1, 2, 3, 4], [0.0f32; 25]);
    let good = View::from_slice(&values[..24], shape);
    let call = |k: View, change: fn(ViewMut) -> ViewMut| {
        let (mut out, mut lse) = ([0.0f32; 24], [0.0f32; 6]);
        let (out, lse) =
            (ViewMut::from_slice(&mut out, shape), ViewMut::from_slice(&mut lse, [1, 2, 3, 1]));
        attention.forward(Forward::new(
            attention.rank().cpu(),
            Inputs::new(good, k, good),
            change(out),
            lse,
        ))
    };
    let unaligned = View::new(&bytemuck::cast_slice(&values)[1..], F32, shape);
    for (k, text) in [
        (good.with_offset(1), "k has shape [1, 2, 3, 4] with strides [0, 12, 4] from element 1"),
        (good.with_strides([0, 12, 5]), "takes 26 elements of f32, but its memory has 24"),
        (good.with_strides([usize::MAX; 3]).with_offset(usize::MAX), "its memory has 24"),
        (unaligned, "the memory of k is not aligned for f32"),
    ] {
        refused(call(k, |out| out), text);
    }
    refused(
        call(good, |out| out.with_strides([0, 4, 4])),
        "out has shape [1, 2, 3, 4] with strides [0, 4, 4], so its rows overlap",
    );
    refused(call(good, |out| out.with_strides([0, 12, 3])), "its rows overlap");
    refused(
        call(good, |out| out.transposed()),
        "out is f32 [1, 3, 2, 4], but must be f32 [1, 2, 3, 4]",
    );
    refused(call(good, |out| ViewMut::new(out.into_memory(), F64, [1, 2, 3, 4])), "out is f64");
    call(good, |out| out).unwrap();
}

#[test]
fn saved_state_can_be_moved_reused_or_made_again() {
    for (strategy, dtype) in [(Ring, F32), (Ring, F16), (Ulysses, F32)] {
        let sequence = Sequence::new(40).causal().strategy(strategy);
        let mut case = Case::random(sequence, [1, 2, 2, 8, 8], dtype, 1).trained();
        case.options.dropout = 0.3;
        on_each_rank(Machine::with_ranks(2).members(), move |rank| {
            let (cpu, attention) = (rank.cpu(), rank.prepare(case.sequence.clone()).unwrap());
            let mut shard = case.shard(cpu, &attention);
            shard.scores.seed = None;
            let first = shard.forward().unwrap();
            let (saved, out) = (first.saved.unwrap(), shard.out.read());
            assert_eq!(saved.needs_inputs(), strategy == Ring);
            assert_eq!(saved.needs_out(), (strategy, dtype) == (Ring, F32));
            let expected = shard.backward(&saved).unwrap();

            // Other calls come between, and the state leaves the engine's buffers.
            let moved = saved.map(|buffer| cpu.download(buffer.borrow()).unwrap());
            assert_ne!(shard.forward().unwrap().seed, first.seed);
            assert_ne!(shard.out.read(), out);
            shard.scores.seed = first.seed;
            let again = shard.forward().unwrap().saved.unwrap();
            assert_eq!(shard.out.read(), out);
            assert_eq!(shard.backward(&moved).unwrap(), expected);
            assert_eq!(shard.backward(&again).unwrap(), expected);
        });
    }
}

#[test]
fn a_backward_pass_that_does_not_fit_its_forward_pass_is_refused() {
    let attention = alone(Sequence::new(3)).unwrap();
    let (cpu, shape) = (attention.rank().cpu(), [1, 1, 3, 2]);
    let place = |shape| Placed::new(cpu, &Array::zeros(shape), F32, Order::Contiguous);
    let (x, wider, mut out, mut lse) =
        (place(shape), place([1, 1, 3, 4]), place(shape), place([1, 1, 3, 1]));
    let inputs = Inputs::new(x.view(), x.view(), x.view());
    let mut forward = Forward::new(cpu, inputs, out.view_mut(), lse.view_mut());
    forward.wanted = Wanted { q: true, ..Wanted::NONE };
    let saved = attention.forward(forward).unwrap().saved.unwrap();

    let try_with =
        |attention: &crate::Attention,
         change: &dyn for<'a> Fn(&mut Backward<'a, crate::Cpu>, View<'a>)| {
            let mut grad_q = place(shape);
            let mut backward = Backward::new(cpu, &saved, x.view());
            (backward.inputs, backward.out) = (Some(inputs), Some(out.view()));
            backward.gradients.q = Some(grad_q.view_mut());
            change(&mut backward, wider.view());
            attention.backward(backward)
        };
    refused(try_with(&attention, &|b, _| b.inputs = None), "needs the forward pass's inputs");
    refused(try_with(&attention, &|b, _| b.out = None), "needs the forward pass's out");
    refused(
        try_with(&attention, &|b, wider| b.inputs = Some(Inputs::new(wider, wider, wider))),
        "those of the forward pass were",
    );
    refused(
        try_with(&attention, &|b, wider| b.grad_out = wider),
        "grad_out is f32 [1, 1, 3, 4], but must be f32 [1, 1, 3, 2]",
    );
    refused(
        try_with(&attention, &|b, _| b.gradients.k = b.gradients.q.take()),
        "gradients of [k], but the forward pass wanted [q]",
    );
    refused(
        try_with(&attention, &|b, _| b.saved = b.saved.clone().map(|bytes| &bytes[..4])),
        "what was saved has shape",
    );
    refused(
        try_with(&attention.with_mask(Sequence::new(3).causal()).unwrap(), &|_, _| ()),
        "saved by another attention",
    );
    try_with(&attention, &|_, _| ()).unwrap();
}
