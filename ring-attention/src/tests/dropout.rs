//! Which weights dropout drops. With q = k = 0 and v the identity, the output shows the weights.

use burn::tensor::{DType, Device, Tensor};
use comm_core::conformance::on_each_rank;

use super::{
    array::Array,
    case::{Case, Machine},
};
use crate::{Layout, Scores, Sequence};

const TOKENS: usize = 128;
const RATE: f32 = 0.25;

/// For each of `scores` in turn, whether each of `[2, 2, queries, keys]` weights was kept.
fn kept(ranks: usize, layout: Layout, scores: Vec<Scores>) -> Vec<Vec<bool>> {
    let mut masks = on_each_rank(Machine::with_ranks(ranks).rings(), move |ring| {
        ring.set_seed(1);
        let attention = ring.prepare(Sequence::new(TOKENS).layout(layout)).unwrap();
        let identity = Tensor::<2>::eye(TOKENS, &Device::flex())
            .unsqueeze::<4>()
            .expand([2, 2, TOKENS, TOKENS]);
        let v = attention.shard(identity, 2).unwrap();
        let mask = |scores: &Scores| {
            let output =
                attention.forward_with(v.zeros_like(), v.zeros_like(), v.clone(), scores).unwrap();
            let lse = Array::of(output.lse);
            lse.assert_near(&lse.clone().map(|_| (TOKENS as f64).ln()), DType::F32, "lse");
            let weights = Array::of(attention.gather(output.out, 2).unwrap());
            let boosted = 1.0 / (TOKENS as f64 * f64::from(1.0 - RATE));
            assert!(
                weights
                    .values
                    .iter()
                    .all(|&weight| weight == 0.0 || (weight / boosted - 1.0).abs() < 1e-6)
            );
            weights.values.iter().map(|&weight| weight > 0.0).collect()
        };
        scores.iter().map(mask).collect::<Vec<Vec<bool>>>()
    });
    masks.swap_remove(0)
}

#[test]
fn any_ranks_and_layout_drop_the_same_weights_and_each_call_drops_others() {
    let fresh = || Scores::new().dropout(RATE);
    let calls = || vec![fresh(), fresh(), fresh().seed(5), fresh().seed(5), fresh().seed(6)];
    let masks = kept(1, Layout::Contiguous, calls());
    assert!(masks[0] != masks[1] && masks[2] == masks[3] && masks[2] != masks[4]);
    for (ranks, layout) in [2, 3, 7].into_iter().zip(Layout::FIXED) {
        assert!(kept(ranks, layout, calls()) == masks, "{ranks} ranks, {layout}");
    }
}

#[test]
fn weights_are_dropped_at_the_rate_and_independently() {
    let masks = kept(
        1,
        Layout::Contiguous,
        (0..4).map(|seed| Scores::new().dropout(RATE).seed(seed)).collect(),
    )
    .concat();
    let within_four_sigma = |hits: Vec<bool>, chance: f32| {
        let (count, chance) = (hits.len() as f64, f64::from(chance));
        let excess = hits.iter().filter(|&&hit| hit).count() as f64 - count * chance;
        excess.abs() < 4.0 * (count * chance * (1.0 - chance)).sqrt()
    };
    assert!(within_four_sigma(masks.iter().map(|kept| !kept).collect(), RATE));
    // Neighbours along the keys, the queries, a diagonal, the heads, the batch and the seeds.
    let head = TOKENS * TOKENS;
    for stride in [1, 2, TOKENS, TOKENS + 1, head, 2 * head, 4 * head] {
        let pairs =
            masks.chunks_exact(2 * stride).flat_map(|both| both.iter().zip(&both[stride..]));
        assert!(
            within_four_sigma(pairs.map(|(a, b)| !a && !b).collect(), RATE * RATE),
            "stride {stride}"
        );
    }
}

#[test]
fn the_backward_pass_drops_what_the_forward_pass_dropped() {
    // The output is linear in v, so the two sums below are equal only if the weights are the same.
    let case = Case::random(Sequence::new(50).causal(), [1, 2, 1, 8, 8], DType::F32, 4).trained();
    on_each_rank(Machine::with_ranks(1).rings(), move |ring| {
        let shard = case.shard(&ring);
        let [q, k, v] = shard.qkv();
        let scores = Scores::new().dropout(0.5);
        let call =
            || shard.attention.forward_with(q.clone(), k.clone(), v.clone(), &scores).unwrap().out;
        let loss = ((call() + call() * 2.0) * shard.upstream[0].clone().unwrap()).sum();
        let of_v = v.grad(&ring.backward(&loss).unwrap()).unwrap();
        let (loss, by_v) =
            (Array::of(loss).values[0], Array::of((of_v * v.without_autodiff()).sum()).values[0]);
        assert!(loss.abs() > 1.0 && (loss - by_v).abs() < 1e-3, "{loss} is not {by_v}");
    });
}
