//! Masks and plans, with no thread or array.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::{case::Machine, random::sequences, reference::sees, seeded};
use crate::{
    Layout, Sequence,
    Strategy::{AllGather, PassQ, Ring},
    plan::{Method, Partitions, Plan, Selection, Transfer},
    spec::Mask,
};

/// Under the ring, unless the sequence asks for an all-gather.
fn plans(sequence: &Sequence, ranks: usize) -> Vec<Plan> {
    let mask = Mask::new(sequence).unwrap();
    let Partitions { queries, keys } = Partitions::new(sequence.layout, &mask, ranks).unwrap();
    let strategy = if sequence.strategy == AllGather { AllGather } else { Ring };
    let method = Method { strategy, ulysses: 1 };
    (0..ranks).map(|rank| Plan::new(&mask, &queries, &keys, method, rank).unwrap()).collect()
}

fn rows(selection: &Selection, variant: usize) -> BTreeSet<usize> {
    selection.of(variant).iter().flat_map(|run| run.start()..run.end()).collect()
}

/// Each transfer that is sent, with its step and its sender.
fn sends(plans: &[Plan]) -> impl Iterator<Item = (usize, usize, &Transfer)> {
    plans.iter().enumerate().flat_map(|(rank, plan)| {
        plan.schedule.steps.iter().enumerate().flat_map(move |(number, step)| {
            step.relay.iter().chain(&step.supply).map(move |transfer| (number, rank, transfer))
        })
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_rank_receives_exactly_the_rows_that_it_sees((sequence, batch) in sequences(), ranks in 1..9usize) {
        let plans = plans(&sequence, ranks);
        let mut expected = Vec::new();
        for (rank, plan) in plans.iter().enumerate() {
            for (number, step) in plan.schedule.steps.iter().enumerate().skip(1) {
                let owner = &plans[(rank + ranks - number) % ranks];
                for entry in 0..batch {
                    let seen = |key| plan.queries.positions().any(|query| sees(&sequence, entry, query, key));
                    let needed = owner.schedule.home().shard.positions().enumerate().filter(|&(_, key)| seen(key));
                    let needed: BTreeSet<_> = needed.map(|(row, _)| row).collect();
                    prop_assert_eq!(rows(&step.block.rows, plan.batch.variant(entry)), needed);
                }
                if !step.block.rows.is_empty() {
                    expected.push((number, step.block.peer, rank, &step.block.rows));
                }
            }
        }
        let mut sent: Vec<_> = sends(&plans).map(|(step, from, p)| (step, from, p.peer, &p.rows)).collect();
        sent.sort_by_key(|&(step, _, to, _)| (to, step));
        prop_assert_eq!(sent, expected);

        let mut transfers = [Vec::new(), Vec::new()];
        for (rank, plan) in plans.iter().enumerate() {
            for (number, step) in plan.schedule.steps.iter().enumerate() {
                transfers[0].extend(step.grads_to_owner.iter().map(|p| (number, rank, p.peer, &p.rows)));
                transfers[1].extend(step.grads_from_borrower.iter().map(|p| (number, p.peer, rank, &p.rows)));
            }
        }
        transfers.iter_mut().for_each(|transfers| transfers.sort_by_key(|&(step, from, ..)| (step, from)));
        prop_assert_eq!(&transfers[0], &transfers[1]);
    }
}

#[test]
fn a_dense_mask_gives_the_neighbour_ring() {
    for layout in Layout::FIXED {
        let plans = plans(&Sequence::new(100).layout(layout), 5);
        assert_eq!(sends(&plans).count(), 5 * 4);
        assert!(sends(&plans).all(|(_, from, transfer)| transfer.peer == (from + 1) % 5));
        assert!(plans.iter().all(|plan| {
            plan.schedule.steps[..4].iter().all(|step| step.grads_to_owner.is_none())
        }));
    }
}

#[test]
fn a_window_sends_only_its_overhang() {
    let plans = plans(&Sequence::new(8000).causal().window(10), 8);
    let sent: Vec<_> =
        sends(&plans).map(|(step, _, transfer)| (step, rows(&transfer.rows, 0))).collect();
    assert_eq!(sent, vec![(1, (990..1000).collect()); 7]);
}

#[test]
fn an_all_gather_takes_one_stage_and_pass_q_a_logarithm_of_rounds() {
    let sequence = Sequence::new(4096).strategy(AllGather);
    assert!(plans(&sequence, 9).iter().all(|plan| plan.schedule.borrowed(1).len() == 8));

    let mask = Mask::new(&sequence).unwrap();
    for (ranks, rounds) in [(1, 0), (2, 1), (3, 2), (8, 3), (9, 4), (1024, 10)] {
        let Partitions { queries, keys } =
            Partitions::new(Layout::Contiguous, &mask, ranks).unwrap();
        let method = Method { strategy: PassQ, ulysses: 1 };
        let plan = Plan::new(&mask, &queries, &keys, method, ranks / 2).unwrap();
        assert_eq!((plan.rounds.len(), plan.schedule.stages()), (rounds, 1));
    }
}

#[test]
fn sizes_at_the_limits_do_not_overflow() {
    let limit = Sequence::MAX_TOKENS;
    let range = |sequence: Sequence, query| {
        let range = Mask::new(&sequence).unwrap().reader(0).seen(query).hull;
        range.start()..range.end()
    };
    assert_eq!(range(Sequence::new(limit).window(usize::MAX), limit - 1), 0..limit);
    assert_eq!(range(Sequence::new(9).causal().query_offset([i64::MAX]), 8), 0..9);
    assert_eq!(range(Sequence::new(9).causal().query_offset([i64::MIN]), 0), 0..0);
    let rank = &Machine::with_ranks(1).members()[0];
    assert_eq!(rank.prepare(Sequence::new(1 << 17)).unwrap().pairs(3), 3 << 34);
}

#[test]
fn the_work_on_a_ranks_own_keys_is_cut_in_half() {
    // Half of a triangle's area lies before 1 - √½ of its side.
    for (sequence, expected) in [(Sequence::new(8192), 2048), (Sequence::new(8192).causal(), 1200)]
    {
        for layout in [Layout::Contiguous, Layout::Zigzag, Layout::Striped] {
            for plan in plans(&sequence.clone().layout(layout), 2) {
                let middle = plan.middle(plan.schedule.home());
                assert!(middle.abs_diff(expected) <= 4, "{layout}: {middle}");
            }
        }
    }
}
