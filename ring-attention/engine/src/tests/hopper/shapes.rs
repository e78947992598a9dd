//! Lengths, masks, strides and strategies.

use proptest::{prelude::*, sample::select, strategy::Strategy as _};

use super::{
    super::{
        case::{Case, Machine},
        placed::Order,
        random::{machines, sequences},
        seeded,
    },
    NARROW, Variant, WIDE, assert_right, run_on, unchecked, wgmma, wgmma_on,
};
use crate::{Layout, Pattern, Sequence, Strategy};

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn lengths_beside_the_edges_of_tiles_are_right() {
    for [queries, keys] in [[1, 1], [63, 129], [64, 128], [65, 127], [129, 2], [128, 257]] {
        for variant in [WIDE, NARROW] {
            assert_right(&variant.case(Sequence::new(keys).queries(queries).causal(), [1, 1]), 1);
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn documents_windows_and_lists_of_ranges_are_right() {
    let blocks = [vec![0, 3], vec![], vec![1, 4], vec![0, 2, 4], vec![4]];
    for sequence in [
        Sequence::new(520).causal().documents([0, 3, 3, 390, 500]),
        Sequence::new(520).causal().window(140).first_tokens(4),
        Sequence::new(520).pattern(Pattern::blocks(104, blocks).unwrap()),
        Sequence::new(520).pattern(Pattern::shared_prefix(270, [100, 20, 130]).unwrap()),
    ] {
        assert_right(&WIDE.case(sequence.clone(), [1, 1]), 1);
        assert_right(&NARROW.case(sequence.layout(Layout::Zigzag), [1, 1]), 2);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn every_strategy_takes_a_batch_whose_entries_differ() {
    for strategy in Strategy::FIXED {
        let sequence = Sequence::new(150).causal().key_lengths([150, 0, 70]).strategy(strategy);
        let mut case = NARROW.case(sequence, [3, 2]);
        case.training = case.training.filter(|_| strategy != Strategy::PassQ);
        case.options.max_logits = true;
        assert_right(&case, if strategy == Strategy::Hybrid { 4 } else { 2 });
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn neither_strides_nor_the_number_of_blocks_change_a_bit() {
    let case = WIDE.case(Sequence::new(270).causal(), [2, 2]);
    let plain = wgmma(&case, 1);
    case.assert_right(&plain);
    for (order, blocks) in Order::ALL.into_iter().zip([1, 2, 5, 8]) {
        let case = Case { orders: [order; 4], ..case.clone() };
        let got = wgmma_on(&unchecked(blocks, ""), &case, 1);
        assert!(got.bits() == plain.bits(), "{order:?} on {blocks} blocks");
    }
}

/// So few keys have so many queries that their sweeps are cut into several tasks.
#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn tasks_that_share_their_keys_take_turns() {
    assert_right(&WIDE.case(Sequence::new(130).queries(2200), [1, 1]), 1);
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn every_setting_and_any_set_of_gradients_is_right() {
    let case = WIDE.case(Sequence::new(400).queries(140).causal(), [1, 1]);
    let small = unchecked(3, "wgmma_forward_keys=64,wgmma_forward_stages=3");
    case.assert_right(&wgmma_on(&small.with_deterministic(false), &case, 1));
    for only in 0..3 {
        let mut case = case.clone();
        case.training.as_mut().unwrap().wanted = std::array::from_fn(|input| input == only);
        assert_right(&case, 1);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn other_calls_go_to_the_general_kernels() {
    let sequence = || Sequence::new(70).causal();
    let base = WIDE.case(sequence(), [1, 1]);
    let [mut dropped, mut negative, mut step] = [(); 3].map(|()| base.clone());
    (dropped.options.dropout, negative.options.scale) = (0.5, Some(-0.1));
    step = Case { training: None, q: step.q.select(&[0]), sequence: sequence().queries(1), ..step };
    let odd = Variant { head: 96, ..WIDE }.case(sequence(), [1, 1]);
    for case in [dropped, negative, step, odd] {
        let run = run_on(&unchecked(3, ""), &case, Machine::with_ranks(1));
        assert_eq!(run.kernel, "mma");
        case.assert_right(&run.results);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(24) })]

    #[test]
    #[ignore = "needs a Hopper GPU or the simulator"]
    fn random_masks_match_plain_attention(
        (sequence, batch) in sequences().boxed(),
        variant in select(&[WIDE, NARROW][..]),
        kv_heads in 1..=2usize,
        softcap in proptest::option::weighted(0.25, select(&[0.5f32, 50.0][..])),
        orders in [(); 4].map(|()| select(&Order::ALL[..])),
        machine in machines(),
    ) {
        prop_assume!(sequence.strategy != Strategy::PassQ);
        let mut case = Case { orders, ..variant.case(sequence, [batch, kv_heads]) };
        case.options.softcap = softcap;
        let run = run_on(&unchecked(3, ""), &case, machine);
        assert_eq!(run.kernel, "wgmma");
        case.assert_right(&run.results);
    }
}
