//! Small inputs whose right values were worked out on paper.

use burn::tensor::DType;

use super::case::{Array, Case, Machine};
use crate::{Layout, Sequence, kernel::cpu::Isa};

const NONE: f64 = f64::NEG_INFINITY;

/// One head of size 1 with q = k = 0 and v = 1, 2, 3, ...: a row gives the mean of what it sees.
pub(super) fn means(sequence: Sequence) -> Case {
    let counting: Vec<_> = (1..=sequence.keys).map(|value| value as f64).collect();
    Case {
        q: Array::zeros([1, 1, sequence.queries, 1]),
        k: Array::zeros([1, 1, sequence.keys, 1]),
        v: Array::column(&counting),
        ..Case::random(sequence, [1; 5], DType::F32, 0)
    }
}

/// The case under every layout, with every machine of a few sizes.
pub(super) fn everywhere(case: &Case) -> impl Iterator<Item = (Case, Machine)> {
    let machines = |ranks| {
        Isa::available().into_iter().map(move |isa| Machine { isa, ..Machine::with_ranks(ranks) })
    };
    [1, 2, 5].into_iter().flat_map(machines).flat_map(|machine| {
        Layout::FIXED.map(|layout| {
            (Case { sequence: case.sequence.clone().layout(layout), ..case.clone() }, machine)
        })
    })
}

#[track_caller]
fn gives(case: Case, out: &[f64], lse: &[f64]) {
    for (case, machine) in everywhere(&case) {
        let [got_out, got_lse] = case.run(machine.rings());
        got_out.assert_near(&Array::column(out), DType::F32, "out");
        got_lse.assert_near(&Array::column(lse), DType::F32, "lse");
    }
}

/// The same, where each row sees `counts` keys.
#[track_caller]
fn averages(case: Case, out: &[f64], counts: &[u8]) {
    gives(case, out, &counts.iter().map(|&count| f64::from(count).ln()).collect::<Vec<_>>());
}

#[test]
fn a_row_that_sees_no_key_is_zero() {
    averages(means(Sequence::new(2).queries(4).causal()), &[0.0, 0.0, 1.0, 1.5], &[0, 0, 1, 2]);
    gives(means(Sequence::new(0).queries(2)), &[0.0; 2], &[NONE; 2]);
}

#[test]
fn a_row_may_see_one_shard_only() {
    let third = 2..3;
    averages(means(Sequence::new(4).queries(1).key_ranges(vec![vec![third]])), &[3.0], &[1]);
}

#[test]
fn lengths_need_not_divide_or_reach_the_ranks() {
    averages(means(Sequence::new(7)), &[4.0; 7], &[7; 7]);
    averages(means(Sequence::new(3).causal()), &[1.0, 1.5, 2.0], &[1, 2, 3]);
}

#[test]
fn causal_aligns_the_last_query_unless_an_offset_is_given() {
    let sequence = || Sequence::new(5).queries(2).causal();
    averages(means(sequence()), &[2.5, 3.0], &[4, 5]);
    averages(means(sequence().query_offset([0])), &[1.0, 1.5], &[1, 2]);
}

#[test]
fn tokens_outside_the_documents_belong_to_none() {
    averages(means(Sequence::new(4).documents([0, 3])), &[2.0, 2.0, 2.0, 0.0], &[3, 3, 3, 0]);
    averages(means(Sequence::new(3).documents([1, 1, 3])), &[0.0, 2.5, 2.5], &[0, 2, 2]);
}

#[test]
fn padding_may_hold_nan() {
    let mut case = means(Sequence::new(4).queries(1).key_lengths([2]));
    case.k.values[2..].fill(f64::NAN);
    case.v.values[2..].fill(f64::NAN);
    averages(case, &[1.5], &[2]);
}

#[test]
fn a_window_crosses_ranks() {
    let out = [1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    averages(means(Sequence::new(8).causal().window(2)), &out, &[1, 2, 3, 3, 3, 3, 3, 3]);
}

#[test]
fn any_finite_logit_is_a_real_one() {
    let (lowest, highest) = (f64::from(f32::MIN), f64::from(f32::MAX));
    for (logits, out, lse) in [
        ([0.0, 200.0], 2.0, 200.0),
        ([-1e4, -1e4 - 200.0], 1.0, -1e4),
        ([lowest, lowest], 1.5, lowest),
        ([lowest, highest], 2.0, highest),
        ([highest, highest], 1.5, highest),
    ] {
        let (q, k) = (Array::column(&[1.0]), Array::column(&logits));
        gives(Case { q, k, ..means(Sequence::new(2).queries(1)) }, &[out], &[lse]);
    }
}

#[test]
fn the_largest_head_size_and_an_empty_batch_work() {
    for sizes in [[1, 2, 1, 1024, 1024], [0, 2, 1, 4, 4]] {
        let case = Case::random(Sequence::new(20).causal(), sizes, DType::F32, 5);
        case.assert_right(&case.run(Machine::with_ranks(2).rings()));
    }
}
