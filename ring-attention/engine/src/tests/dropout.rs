//! Which weights dropout drops. With q = k = 0 and v the identity, the output shows the weights.

use comm_core::testing::on_each_rank;

use super::{
    array::Array,
    case::{Case, Machine, gather},
};
use crate::{ElementType, Layout, ScoreOptions, Sequence, Side};

const TOKENS: usize = 128;
const RATE: f32 = 0.25;

/// For a call with each of `seeds` in turn, whether each of `[2, 2, queries, keys]` weights was kept.
fn kept(ranks: usize, layout: Layout, seeds: Vec<Option<u64>>) -> Vec<Vec<bool>> {
    let mut masks = on_each_rank(Machine::with_ranks(ranks).members(), move |rank| {
        rank.set_seed(1);
        let mut case = Case::random(
            Sequence::new(TOKENS).layout(layout),
            [2, 2, 2, 1, TOKENS],
            ElementType::F32,
            0,
        );
        (case.q, case.v) = (Array::zeros(case.q.shape), Array::zeros(case.v.shape));
        case.v.indices().for_each(|at| case.v.row_mut(at)[at[2]] = 1.0);
        let attention = rank.prepare(case.sequence.clone()).unwrap();
        let mask = |&seed: &Option<u64>| {
            let mut shard = case.shard(rank.cpu(), &attention);
            shard.scores = ScoreOptions { dropout: RATE, seed, ..Default::default() };
            shard.forward().unwrap();
            let lse = shard.lse.read();
            lse.assert_near(&lse.clone().map(|_| (TOKENS as f64).ln()), ElementType::F32, "lse");
            let weights = gather(&attention, Side::Queries, &shard.out.read());
            let boosted = 1.0 / (TOKENS as f64 * f64::from(1.0 - RATE));
            assert!(
                weights
                    .values
                    .iter()
                    .all(|&weight| weight == 0.0 || (weight / boosted - 1.0).abs() < 1e-6)
            );
            weights.values.iter().map(|&weight| weight > 0.0).collect()
        };
        seeds.iter().map(mask).collect::<Vec<Vec<bool>>>()
    });
    masks.swap_remove(0)
}

#[test]
fn any_ranks_and_layout_drop_the_same_weights_and_each_call_drops_others() {
    let calls = || vec![None, None, Some(5), Some(5), Some(6)];
    let masks = kept(1, Layout::Contiguous, calls());
    assert!(masks[0] != masks[1] && masks[2] == masks[3] && masks[2] != masks[4]);
    for (ranks, layout) in [2, 3, 7].into_iter().zip(Layout::FIXED) {
        assert!(kept(ranks, layout, calls()) == masks, "{ranks} ranks, {layout}");
    }
}

#[test]
fn weights_are_dropped_at_the_rate_and_independently() {
    let masks = kept(1, Layout::Contiguous, (0..4).map(Some).collect()).concat();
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
