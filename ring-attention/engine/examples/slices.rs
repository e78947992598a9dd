//! Two ranks run attention forward and backward on plain slices, with no tensor framework.
//!
//! `cargo run -p ring-attention-engine --example slices`
#![allow(clippy::print_stdout)]

use std::thread;

use ring_attention_engine::{
    Backward, Forward, Inputs, Rank, Result, Sequence, Side, View, ViewMut, Wanted,
};

const TOKENS: usize = 256;
const HEADS: usize = 4;
const SIZE: usize = 32;

/// One rank's part of a step whose loss is half the sum of the squares of the output.
/// It returns its share of the loss, and of the sum of the squares of the gradients.
fn step(rank: &Rank) -> Result<[f64; 2]> {
    let attention = rank.prepare(Sequence::new(TOKENS).causal())?;
    let positions = attention.positions(Side::Queries);
    let (tokens, width) = (positions.len(), HEADS * SIZE);
    let shape = [1, HEADS, tokens, SIZE];

    // A fused projection gives [tokens, 3, heads, size]. Each of q, k and v is read where it lies.
    let row = |&at: &usize| (0..3 * width).map(move |column| ((at * 31 + column) as f32).sin());
    let qkv: Vec<f32> = positions.iter().flat_map(row).collect();
    let [q, k, v] = [0, 1, 2].map(|third| {
        View::from_slice(&qkv, shape).with_strides([0, SIZE, 3 * width]).with_offset(third * width)
    });
    let inputs = Inputs::new(q, k, v);

    // The output is written as [tokens, heads, size], which is what the next projection wants.
    let by_token = [1, tokens, HEADS, SIZE];
    let (mut out, mut lse) = (vec![0.0f32; tokens * width], vec![0.0f32; HEADS * tokens]);
    let mut forward = Forward::new(
        rank.cpu(),
        inputs,
        ViewMut::from_slice(&mut out, by_token).transposed(),
        ViewMut::from_slice(&mut lse, [1, HEADS, tokens, 1]),
    );
    forward.wanted = Wanted::QKV;
    let saved = attention.forward(forward)?.saved.expect("gradients were wanted");

    // For this loss, the gradient by the output is the output.
    let output = View::from_slice(&out, by_token).transposed();
    let mut gradients = [(); 3].map(|()| vec![0.0f32; tokens * width]);
    let mut backward = Backward::new(rank.cpu(), &saved, output);
    (backward.inputs, backward.out) = (Some(inputs), Some(output));
    [backward.gradients.q, backward.gradients.k, backward.gradients.v] =
        gradients.each_mut().map(|gradient| Some(ViewMut::from_slice(gradient, shape)));
    attention.backward(backward)?;

    let squares = |values: &[f32]| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
    Ok([squares(&out) / 2.0, squares(&gradients.concat())])
}

/// The loss and the length of its gradient, over so many ranks, each a thread.
fn run(ranks: usize) -> Result<[f64; 2]> {
    let threads = Rank::builder().build_local(ranks)?.into_iter();
    let threads: Vec<_> = threads.map(|rank| thread::spawn(move || step(&rank))).collect();
    let [mut loss, mut squares] = [0.0; 2];
    for thread in threads {
        let share = thread.join().expect("no rank panics")?;
        (loss, squares) = (loss + share[0], squares + share[1]);
    }
    Ok([loss, squares.sqrt()])
}

fn main() -> Result<()> {
    for ranks in [2, 1] {
        let [loss, gradient] = run(ranks)?;
        println!("ranks: {ranks}, loss: {loss:.3}, length of the gradient: {gradient:.3}");
    }
    Ok(())
}

#[test]
fn two_ranks_give_what_one_does() {
    let runs = comm_core::testing::on_each_rank(vec![1, 2], |ranks| run(ranks).unwrap());
    for (one, two) in runs[0].into_iter().zip(runs[1]) {
        assert!(one > 1.0 && (one - two).abs() < 1e-6 * one, "{one} on one rank, {two} on two");
    }
}
