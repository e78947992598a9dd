//! Small inputs whose right values were worked out on paper.

use super::{
    array::Array,
    case::{Case, Machine, Training},
};
use crate::{ElementType, Layout, Sequence, Strategy, device::cpu::Isa};

const NONE: f64 = f64::NEG_INFINITY;

/// One head of size 1 with q = k = 0 and v = 1, 2, 3, ...: a row gives the mean of what it sees.
pub(super) fn means(sequence: Sequence) -> Case {
    let counting: Vec<_> = (1..=sequence.keys).map(|value| value as f64).collect();
    Case {
        q: Array::zeros([1, 1, sequence.queries, 1]),
        k: Array::zeros([1, 1, sequence.keys, 1]),
        v: Array::column(&counting),
        ..Case::random(sequence, [1; 5], ElementType::F32, 0)
    }
}

/// The case under every layout and every strategy, with every machine of a few sizes.
pub(super) fn everywhere(case: &Case) -> impl Iterator<Item = (Case, Machine)> {
    let machines = |ranks| {
        let kernels = |isa| [false, true].map(|decode_kernel| (isa, decode_kernel));
        let machine = move |(isa, decode_kernel)| Machine {
            isa,
            decode_kernel,
            ..Machine::with_ranks(ranks)
        };
        Isa::available().into_iter().flat_map(kernels).map(machine)
    };
    let rings = Layout::FIXED.map(|layout| (layout, Strategy::Ring));
    let others = Layout::FIXED.into_iter().zip(Strategy::FIXED[1..].iter().copied());
    let ways = rings.into_iter().chain(others);
    let ways = ways.filter(|&(_, strategy)| strategy != Strategy::PassQ || case.training.is_none());
    [1, 2, 4, 5].into_iter().flat_map(machines).flat_map(move |machine| {
        ways.clone().map(move |(layout, strategy)| {
            let sequence = case.sequence.clone().layout(layout).strategy(strategy);
            (Case { sequence, ..case.clone() }, machine)
        })
    })
}

#[track_caller]
fn gives(case: Case, out: &[f64], lse: &[f64]) {
    for (case, machine) in everywhere(&case) {
        let got = case.run(machine.members());
        got.out.assert_near(&Array::column(out), ElementType::F32, "out");
        got.lse.assert_near(&Array::column(lse), ElementType::F32, "lse");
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
        let case = Case::random(Sequence::new(20).causal(), sizes, ElementType::F32, 5);
        case.assert_right(&case.run(Machine::with_ranks(2).members()));
    }
}

#[test]
fn the_softcap_comes_before_the_mask() {
    let mut case = Case { v: Array::column(&[1.0, 1000.0]), ..means(Sequence::new(2).causal()) };
    case.options.softcap = Some(0.5);
    averages(case, &[1.0, 500.5], &[1, 2]);
}

/// Compares the gradients of q, k, v, the sinks and the bias with those that are given.
#[track_caller]
fn differentiates(case: Case, [grad_out, grad_lse]: [&[f64]; 2], expected: [&[f64]; 5]) {
    let [grad_out, grad_lse] = [grad_out, grad_lse].map(|grad| Some(Array::column(grad)));
    let case = Case { training: Some(Training { grad_out, grad_lse, wanted: [true; 5] }), ..case };
    for (case, machine) in everywhere(&case) {
        for (got, expected) in case.run(machine.members()).gradients.into_iter().zip(expected) {
            let got = Array::column(&got.map_or(Vec::new(), |got| got.values));
            got.assert_near(&Array::column(expected), ElementType::F32, "a gradient");
        }
    }
}

/// Two queries that give their two keys the weights 1/4 and 3/4.
fn quarters() -> Case {
    Case {
        q: Array::column(&[1.0; 2]),
        k: Array::column(&[0.0, 3f64.ln()]),
        ..means(Sequence::new(2))
    }
}

#[test]
fn remote_keys_get_their_gradients() {
    let of_q = [0.1875 * 3f64.ln(); 2];
    differentiates(
        quarters(),
        [&[1.0; 2], &[0.0; 2]],
        [&of_q, &[-0.375, 0.375], &[0.5, 1.5], &[], &[]],
    );
}

#[test]
fn gradients_flow_through_the_log_sum_exp() {
    let of_q = [0.75 * 3f64.ln(); 2];
    differentiates(quarters(), [&[0.0; 2], &[1.0; 2]], [&of_q, &[0.5, 1.5], &[0.0; 2], &[], &[]]);
}

#[test]
fn a_sink_counts_once_and_is_all_that_a_blind_row_has() {
    let mut case = means(Sequence::new(2));
    case.options.sinks = Some(Array::column(&[0.0]));
    averages(case.clone(), &[1.0; 2], &[3; 2]);
    let (zeros, thirds) = ([0.0; 2], [2.0 / 3.0; 2]);
    differentiates(
        case.clone(),
        [&[1.0; 2], &zeros],
        [&zeros, &zeros, &thirds, &[-2.0 / 3.0], &[]],
    );

    // A bias that all keys share takes from the sink exactly what the sink's own rise would give it.
    case.options.bias = Some(Array::column(&[0.0]));
    let expected = [&zeros[..], &zeros, &thirds, &[-2.0 / 3.0], &[2.0 / 3.0]];
    differentiates(case.clone(), [&[1.0; 2], &zeros], expected);

    case.sequence = case.sequence.key_lengths([0]);
    case.options.sinks = Some(Array::column(&[-7.0]));
    gives(case, &zeros, &[-7.0; 2]);
}

#[test]
fn padding_that_holds_nan_has_no_gradient_and_spoils_none() {
    let mut case = means(Sequence::new(3).documents([0, 2]));
    [&mut case.q, &mut case.k, &mut case.v].into_iter().for_each(|x| x.values[2] = f64::NAN);
    let upstream = [1.0, 1.0, f64::NAN];
    differentiates(
        case,
        [&upstream, &upstream],
        [&[0.0; 3], &[0.0; 3], &[1.0, 1.0, 0.0], &[], &[]],
    );
}

#[test]
fn a_bias_at_its_lowest_value_is_a_mask_and_a_row_of_it_has_even_weights() {
    let lowest = f64::from(f32::MIN);
    let mut case = Case::random(Sequence::new(3), [1, 1, 1, 4, 4], ElementType::F32, 2);
    let bias = [[0.0, lowest, lowest], [lowest, 0.0, 0.0], [lowest; 3]].concat();
    case.options.bias = Some(Array { shape: [1, 1, 3, 3], values: bias });
    case.training =
        Some(Training { grad_out: Some(case.v.clone()), grad_lse: None, wanted: [true; 5] });
    for (case, machine) in everywhere(&case) {
        let got = case.run(machine.members());
        assert_eq!(got.out.row([0; 3]), case.v.row([0; 3]));
        case.assert_right(&got);
    }
}

#[test]
fn an_empty_batch_gives_empty_results() {
    let sequence = Sequence::new(6).causal();
    for sequence in [sequence.clone(), sequence.key_lengths([])] {
        for (case, machine) in
            everywhere(&Case::random(sequence, [0, 2, 1, 3, 5], ElementType::F32, 0))
        {
            assert_eq!(case.run(machine.members()).out.shape, [0, 2, 6, 5]);
        }
    }
}
