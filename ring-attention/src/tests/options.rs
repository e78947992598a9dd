//! Every tensor of a call reaches the engine, and gets its gradient back, as in plain Burn operations.

use burn::tensor::{Bool, DType, Device, Int, Tensor, activation::softmax};
use comm_core::{Collectives, Reduction, testing::on_each_rank};

use super::support::{Array, random, rings};
use crate::{Scores, Sequence, Strategy};

const TOKENS: usize = 10;
const CAP: f32 = 4.0;
const SLOPES: [f32; 4] = [0.5, 0.25, 0.125, 0.0];

/// Which results the loss depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Loss {
    Out,
    Lse,
    Both,
}

impl Loss {
    fn of(self, out: Tensor<4>, lse: Tensor<4>, [of_out, of_lse]: [Tensor<4>; 2]) -> Tensor<1> {
        let [out, lse] = [(out, of_out), (lse, of_lse)].map(|(result, weight)| {
            (result.to_device(&Device::flex()).cast(DType::F32) * weight).sum()
        });
        match self {
            Self::Out => out,
            Self::Lse => lse,
            Self::Both => out + lse,
        }
    }
}

/// q, k and v with their tokens before their heads, the sinks, and the bias.
fn inputs() -> [Tensor<4>; 5] {
    let rows = |heads, columns, seed| random([2, TOKENS, heads, columns], seed);
    [
        rows(4, 8, 1),
        rows(2, 8, 2),
        rows(2, 4, 3),
        random([1, 4, 1, 1], 4),
        random([1, 4, 1, TOKENS], 5),
    ]
}

fn visible() -> Tensor<4, Bool> {
    random([2, 1, TOKENS, TOKENS], 6).greater_elem(-1.0)
}

/// What the loss multiplies the output and the log-sum-exp by.
fn weights() -> [Tensor<4>; 2] {
    [random([2, 4, TOKENS, 4], 7), random([2, 4, TOKENS, 1], 8)]
}

/// The output, the log-sum-exp, the gradient of each input, and the largest logits.
fn plain(loss: Loss) -> Vec<Array> {
    let leaves = inputs().map(|x| x.autodiff().require_grad());
    let [q, k, v, sinks, bias] = leaves.clone();
    let for_each_head =
        |x: Tensor<4>| x.swap_dims(1, 2).unsqueeze_dim::<5>(2).repeat_dim(2, 2).flatten::<4>(1, 2);
    let scores = q.swap_dims(1, 2).matmul(for_each_head(k).transpose()) / 8f32.sqrt();
    let positions = Tensor::<1, Int>::arange(0..TOKENS as i64, &Device::flex()).float();
    let distance = (positions.clone().reshape([1, 1, TOKENS, 1]) - positions.unsqueeze()).abs();
    let slopes = Tensor::<1>::from_data(SLOPES, &Device::flex()).reshape([1, 4, 1, 1]);
    let scores = (scores / CAP).tanh() * CAP + bias - distance * slopes;
    let scores = scores.mask_fill(visible().bool_not().expand([2, 4, TOKENS, TOKENS]), -1e30);
    let largest =
        Array::of(scores.clone().swap_dims(0, 1).flatten::<2>(1, 3).max_dim(1).flatten::<1>(0, 1));
    let logits = Tensor::cat(vec![scores, sinks.expand([2, 4, TOKENS, 1])], 3);
    let out = softmax(logits.clone(), 3).narrow(3, 0, TOKENS).matmul(for_each_head(v));
    let lse = logits.exp().sum_dim(3).log();

    let all = loss.of(out.clone(), lse.clone(), weights()).backward();
    let gradients = leaves.map(|x| x.grad(&all).unwrap_or(x.zeros_like()));
    [out, lse].into_iter().chain(gradients).map(Array::of).chain([largest]).collect()
}

/// The same from attention on three ranks.
fn sharded(loss: Loss, strategy: Strategy, device: Device, dtype: DType) -> Vec<Array> {
    on_each_rank(rings(3), move |ring| {
        let attention = ring.prepare(Sequence::new(TOKENS).strategy(strategy)).unwrap();
        let [q, k, v, sinks, bias] = inputs();
        let [q, k, v] = [q, k, v].map(|x| attention.shard(x, 1).unwrap());
        let leaves = [q, k, v, sinks, bias]
            .map(|x| x.cast(dtype).to_device(&device).autodiff().require_grad());
        let [q, k, v, sinks, bias] = leaves.clone();
        let visible =
            attention.shard(visible(), 2).unwrap().float().to_device(&device).greater_elem(0);
        let scores = Scores::new()
            .softcap(CAP)
            .alibi(SLOPES)
            .sinks(sinks.flatten(0, 3))
            .bias(bias)
            .visible(visible)
            .max_logits();
        let [q, k, v] = [q, k, v].map(|x| x.swap_dims(1, 2));
        let output = attention.forward_with(q, k, v, &scores).unwrap();
        assert_eq!((output.out.dtype(), output.lse.dtype()), (dtype, DType::F32));

        let largest = Array::of(output.max_logits.unwrap());
        let (out, lse) = (output.out, output.lse.unsqueeze_dim(3));
        let weights = weights().map(|x| attention.shard(x, 2).unwrap());
        let all = ring.backward(&loss.of(out.clone(), lse.clone(), weights)).unwrap();
        let [q, k, v, sinks, bias] = leaves.map(|x| x.grad(&all).unwrap());
        assert!([&q, &k, &v, &sinks, &bias].iter().all(|gradient| gradient.dtype() == dtype));
        let whole = |(part, axis): (Tensor<4>, _)| {
            Array::of(attention.gather(part.to_device(&Device::flex()), axis).unwrap())
        };
        let sums = [sinks, bias].map(Array::of).map(|mut share| {
            ring.all_reduce(&mut share.values, Reduction::Sum).unwrap();
            share
        });
        [(out, 2), (lse, 2), (q, 1), (k, 1), (v, 1)]
            .map(whole)
            .into_iter()
            .chain(sums)
            .chain([largest])
            .collect()
    })
    .remove(0)
}

pub(super) fn assert_right_on(device: &Device, dtype: DType) {
    // Three ranks' shares of a gradient are each rounded to the dtype.
    let share = match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 4.0 * 2f64.powi(-11),
        _ => 4.0 * 2f64.powi(-8),
    };
    for (loss, strategy) in
        [(Loss::Out, Strategy::Ring), (Loss::Lse, Strategy::Ring), (Loss::Both, Strategy::Ulysses)]
    {
        let names =
            ["out", "lse", "grad_q", "grad_k", "grad_v", "grad_sinks", "grad_bias", "max_logits"];
        let pairs = sharded(loss, strategy, device.clone(), dtype).into_iter().zip(plain(loss));
        for ((got, expected), name) in pairs.zip(names) {
            got.assert_within(&expected, share, &format!("{loss:?}, {dtype:?}: {name}"));
        }
    }
}

#[test]
fn results_and_gradients_are_those_of_plain_operations() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        assert_right_on(&Device::flex(), dtype);
    }
}
