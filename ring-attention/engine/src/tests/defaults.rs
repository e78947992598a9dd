//! What a model relies on without asking: its shards and its seeds.

use comm_core::{Communicator, testing::on_each_rank};
use proptest::prelude::*;

use super::{
    api::{Ones, refused},
    array::Array,
    case::{Case, Machine, gather},
    random::sequences,
    seeded,
};
use crate::{ElementType, Layout, Rank, Rates, Sequence, Side, Strategy, Workload};

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_default_shards_depend_on_no_mask_and_no_strategy(
        (masked, batch) in sequences(),
        ranks in 2..6usize,
        with_workload in any::<bool>(),
    ) {
        let workload = with_workload.then(|| Workload::new(8, 128).batch(batch));
        let masked = Sequence { layout: Layout::Auto, workload, ..masked };
        let plain = Sequence {
            causal: false,
            window_left: None,
            window_right: None,
            query_offset: None,
            key_ranges: None,
            first_tokens: 0,
            prefix: 0,
            chunks: None,
            bidirectional: None,
            patterns: None,
            strategy: Strategy::Auto,
            ..masked.clone()
        };
        // Over links this fast, the mask decides even for so few tokens.
        let rates = Rates { host_bandwidth: 1e15, network_bandwidth: 1e15, host_latency: 0.0, network_latency: 0.0, ..Rates::CPU };
        for rank in Machine::with_ranks(ranks).members() {
            let rank = rank.with_rates(rates).unwrap();
            let [masked, plain] = [&masked, &plain].map(|it| rank.prepare(it.clone()).unwrap());
            for side in [Side::Queries, Side::Keys] {
                prop_assert_eq!(masked.positions(side), plain.positions(side));
            }
        }
    }
}

#[test]
fn ranks_whose_balanced_shards_differ_are_told_so() {
    on_each_rank(Machine::with_ranks(2).members(), |rank| {
        let sequence = Sequence::new(64).causal().layout(Layout::Balanced);
        let first = if rank.rank() == 0 { sequence.clone().window(1) } else { sequence.clone() };
        let attention = rank.prepare(first).unwrap().with_mask(sequence).unwrap();
        refused(attention.with_mask(Sequence::new(63)), "the shards have [64, 64]");
        let error = Ones::new([1, 1, 32, 1]).forward(&attention).unwrap_err();
        assert!(matches!(error, crate::Error::Comm(_)), "{error}");
    });
}

/// The output of the next call with dropout, over all ranks.
fn dropped(rank: &Rank) -> Array {
    let case = Case::random(Sequence::new(16), [1, 1, 1, 4, 4], ElementType::F32, 1);
    let attention = rank.prepare(case.sequence.clone()).unwrap();
    let mut shard = case.shard(rank.cpu(), &attention);
    (shard.scores.dropout, shard.scores.seed) = (0.5, None);
    shard.forward().unwrap();
    gather(&attention, Side::Queries, &shard.out.read())
}

#[test]
fn each_job_draws_its_own_seed() {
    let [first, second] = [(); 2].map(|()| dropped(&Rank::builder().build().unwrap()));
    assert_ne!(first, second);
}

#[test]
fn the_ranks_share_the_seed_and_a_job_goes_on_from_a_saved_one() {
    let saved = on_each_rank(Machine::with_ranks(3).members(), |rank| {
        assert_eq!(rank.seed(), None);
        let (first, seed, second) = (dropped(&rank), rank.seed().unwrap(), dropped(&rank));
        assert_ne!(first, second);
        rank.set_seed(seed);
        assert_eq!(dropped(&rank), second);
        (seed, second)
    });
    assert!(saved.iter().all(|rank| rank == &saved[0]));
    let (seed, second) = &saved[0];
    let resumed = Rank::builder().seed(*seed).build().unwrap();
    dropped(&resumed).assert_near(second, ElementType::F32, "the output");
}

#[test]
fn replicas_with_one_seed_drop_different_weights() {
    let outputs = on_each_rank(Machine::with_ranks(4).members(), |job| {
        refused(job.split_replicas(3), "3 replicas do not divide the 4 ranks");
        let rank = job.split_replicas(2).unwrap();
        assert_eq!((rank.rank(), rank.world_size()), (job.rank() % 2, 2));
        rank.set_seed(5);
        dropped(&rank)
    });
    assert!(outputs[0] == outputs[1] && outputs[1] != outputs[2] && outputs[2] == outputs[3]);
}

#[test]
fn each_entry_may_have_its_own_alibi_slopes() {
    for strategy in [Strategy::Ring, Strategy::Ulysses] {
        let sequence = Sequence::new(20).causal().strategy(strategy);
        let mut case = Case::random(sequence, [2, 2, 2, 4, 4], ElementType::F32, 1).trained();
        case.options.slopes = Some(vec![0.0, 0.5, 0.1, 1.0]);
        case.assert_right(&case.run(Machine::with_ranks(2).members()));
    }
}
