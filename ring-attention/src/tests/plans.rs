//! Masks and plans, with no thread or tensor.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::{random::sequences, reference::sees, seeded};
use crate::{
    Layout, Sequence,
    mask::Mask,
    plan::{Parcel, Plan, Selection},
};

fn plans(sequence: &Sequence, ranks: usize) -> Vec<Plan> {
    let mask = Mask::new(sequence).unwrap();
    (0..ranks).map(|rank| Plan::new(&mask, sequence.layout, ranks, rank)).collect()
}

fn rows(selection: &Selection, variant: usize) -> BTreeSet<usize> {
    selection.of(variant).iter().flat_map(|run| run.start()..run.end()).collect()
}

/// Each parcel that is sent, with its step and its sender.
fn sends(plans: &[Plan]) -> impl Iterator<Item = (usize, usize, &Parcel)> {
    plans.iter().enumerate().flat_map(|(rank, plan)| {
        plan.steps.iter().enumerate().flat_map(move |(number, step)| {
            step.relay.iter().chain(&step.supply).map(move |parcel| (number, rank, parcel))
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
            for (number, step) in plan.steps.iter().enumerate().skip(1) {
                let owner = &plans[(rank + ranks - number) % ranks];
                for entry in 0..batch {
                    let seen = |key| plan.queries.positions().any(|query| sees(&sequence, entry, query, key));
                    let needed = owner.keys.positions().enumerate().filter(|&(_, key)| seen(key));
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

        let mut parcels = [Vec::new(), Vec::new()];
        for (rank, plan) in plans.iter().enumerate() {
            for (number, step) in plan.steps.iter().enumerate() {
                parcels[0].extend(step.homeward.iter().map(|p| (number, rank, p.peer, &p.rows)));
                parcels[1].extend(step.homecoming.iter().map(|p| (number, p.peer, rank, &p.rows)));
            }
        }
        parcels.iter_mut().for_each(|parcels| parcels.sort_by_key(|&(step, from, ..)| (step, from)));
        prop_assert_eq!(&parcels[0], &parcels[1]);
    }
}

#[test]
fn a_dense_mask_gives_the_neighbour_ring() {
    for layout in Layout::FIXED {
        let plans = plans(&Sequence::new(100).layout(layout), 5);
        assert_eq!(sends(&plans).count(), 5 * 4);
        assert!(sends(&plans).all(|(_, from, parcel)| parcel.peer == (from + 1) % 5));
        assert!(
            plans.iter().all(|plan| plan.steps[..4].iter().all(|step| step.homeward.is_none()))
        );
    }
}

#[test]
fn a_window_sends_only_its_overhang() {
    let plans = plans(&Sequence::new(8000).causal().window(10), 8);
    let sent: Vec<_> =
        sends(&plans).map(|(step, _, parcel)| (step, rows(&parcel.rows, 0))).collect();
    assert_eq!(sent, vec![(1, (990..1000).collect()); 7]);
}

#[test]
fn auto_picks_the_layout_that_suits_the_mask() {
    let tokens = || Sequence::new(1 << 16);
    let short: Vec<_> = (0..=1 << 16).step_by(512).collect();
    let one_long: Vec<_> = [0].into_iter().chain((24_576..=1 << 16).step_by(64)).collect();
    for (sequence, layout) in [
        (tokens(), Layout::Contiguous),
        (tokens().causal(), Layout::Zigzag),
        (tokens().causal().window(512), Layout::Contiguous),
        (tokens().causal().documents(short), Layout::Contiguous),
        (tokens().causal().documents(one_long), Layout::Striped),
    ] {
        let mask = Mask::new(&sequence).unwrap();
        assert_eq!(Plan::new(&mask, Layout::Auto, 8, 3).layout, layout, "{mask}");
    }
}

#[test]
fn sizes_at_the_limits_do_not_overflow() {
    let limit = Sequence::MAX_TOKENS;
    let range = |sequence: Sequence, query| {
        let range = Mask::new(&sequence).unwrap().range(0, query);
        range.start()..range.end()
    };
    assert_eq!(range(Sequence::new(limit).window(usize::MAX), limit - 1), 0..limit);
    assert_eq!(range(Sequence::new(9).causal().query_offset([i64::MAX]), 8), 0..9);
    assert_eq!(range(Sequence::new(9).causal().query_offset([i64::MIN]), 0), 0..0);
    assert_eq!(plans(&Sequence::new(1 << 17), 1)[0].pairs(3), 3 << 34);
}
