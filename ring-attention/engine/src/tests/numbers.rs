//! Numbers at the ends of their range: sharp and tied logits, tiny gradients, huge values, and NaN
//! that a mask hides.

use proptest::{prelude::*, sample::select};

use super::{
    array::Array,
    case::{Case, Machine, Results, Training},
    edges::{everywhere, means},
    random::{cases, machines},
    seeded,
};
use crate::{ElementType, Sequence, device::cpu::Isa};

/// The last `count` queries of a case with gradients, so that a rank has one or a few, or none.
fn with_few_queries(case: Case, count: usize) -> Case {
    let ([batch, heads, _, head_dim], [_, kv_heads, keys, value_dim]) =
        (case.q.shape, case.v.shape);
    let Sequence { causal, window_left, key_lengths, layout, strategy, .. } = case.sequence;
    let plain = Sequence::new(keys).queries(count);
    let sequence = Sequence { causal, window_left, key_lengths, layout, strategy, ..plain };
    let sizes = [batch, heads, kv_heads, head_dim, value_dim];
    Case::random(sequence, sizes, case.dtype, count as u64).trained()
}

/// Random cases with gradients, half of them with few queries. They have no softcap, which would
/// flatten their logits.
fn trained() -> impl Strategy<Value = Case> {
    let cases = cases().prop_filter("no gradients", |case| case.training.is_some());
    (cases, proptest::option::of(1..=9usize)).prop_map(|(mut case, few)| {
        case.options.softcap = None;
        few.into_iter().fold(case, with_few_queries)
    })
}

/// Gradients grow with the scale, and must still fit f16.
fn with_scale(mut case: Case, power: i32) -> Case {
    let power = if case.dtype == ElementType::F16 { power.min(0) } else { power };
    case.options.scale = Some(2f32.powi(power));
    case
}

/// Logits from 1e-3 to 1e9, each rounded on its way.
pub(super) fn sharp() -> impl Strategy<Value = Case> {
    (trained(), -10..=28).prop_map(|(case, power)| {
        // A sum of n terms errs by n roundings at most, and by about √n in fact.
        let roundings = 2.0 + (case.q.shape[3] as f64).sqrt();
        Case { score_error: Some(roundings * f64::from(f32::EPSILON)), ..with_scale(case, power) }
    })
}

/// The same range of logits, from small whole numbers. They are exact, and many tie. The keys may have
/// a common offset.
pub(super) fn tied() -> impl Strategy<Value = Case> {
    (trained(), -10..=28, select(&[0.0, 64.0][..])).prop_map(|(mut case, power, offset)| {
        (case.options.slopes, case.options.bias) = (None, None);
        let whole = |x: f64| (x / 2.0).round();
        (case.q, case.k) = (case.q.map(whole), case.k.map(|x| whole(x) + offset));
        Case { score_error: Some(0.0), ..with_scale(case, power) }
    })
}

/// Multiplies the values and the gradients of the results by powers of two, and undoes that in what
/// `run` gives.
pub(super) fn rescaled(
    case: &Case,
    [of_values, of_gradients]: [f64; 2],
    run: impl Fn(&Case) -> Results,
) -> Results {
    let (mut case, both) = (case.clone(), of_values * of_gradients);
    let times = |array: Array, factor: f64| array.map(|x| x * factor);
    case.v = times(case.v, of_values);
    if let Some(Training { grad_out, grad_lse, .. }) = &mut case.training {
        *grad_out = grad_out.take().map(|grad| times(grad, of_gradients));
        *grad_lse = grad_lse.take().map(|grad| times(grad, both));
    }
    let Results { out, lse, mut gradients, max_logits } = run(&case);
    for (gradient, factor) in gradients.iter_mut().zip([both, both, of_gradients, both, both]) {
        *gradient = gradient.take().map(|gradient| times(gradient, factor.recip()));
    }
    Results { out: times(out, of_values.recip()), lse, gradients, max_logits }
}

/// Values up to 8e37 that do not cancel, and gradients down to 1e-24.
pub(super) fn far_from_one() -> impl Strategy<Value = (Case, [f64; 2])> {
    let cases = trained().prop_filter("too narrow a range", |case| case.dtype != ElementType::F16);
    (cases, select(&[[125, -40], [0, -80], [-60, 0]][..])).prop_map(|(mut case, powers)| {
        case.v = case.v.map(f64::abs);
        (case, powers.map(|power| 2f64.powi(power)))
    })
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn logits_of_any_size_have_the_right_gradients(case in sharp(), machine in machines()) {
        for isa in Isa::available() {
            case.assert_right(&case.run(Machine { isa, ..machine }.members()));
        }
    }

    #[test]
    fn tied_logits_and_keys_with_an_offset_have_the_right_gradients(case in tied(), machine in machines()) {
        for isa in Isa::available() {
            case.assert_right(&case.run(Machine { isa, ..machine }.members()));
        }
    }

    #[test]
    fn huge_values_and_tiny_gradients_are_as_exact_as_others((case, factors) in far_from_one(), machine in machines()) {
        case.assert_right(&rescaled(&case, factors, |case| case.run(machine.members())));
    }
}

fn one_query(logits: &[f64]) -> Case {
    let (q, k) = (Array::column(&[1.0]), Array::column(logits));
    let training = Training { grad_out: Some(q.clone()), grad_lse: None, wanted: [true; 5] };
    Case { q, k, training: Some(training), ..means(Sequence::new(logits.len()).queries(1)) }
}

/// A case, and some of its results as worked out on paper: the output, then the gradients of q, k and v.
pub(super) struct Known {
    pub(super) name: &'static str,
    pub(super) case: Case,
    pub(super) results: [Option<Vec<f64>>; 4],
}

impl Known {
    #[track_caller]
    pub(super) fn assert_right(&self, got: Results) {
        let [q, k, v, ..] = got.gradients;
        for (got, expected) in [Some(got.out), q, k, v].into_iter().zip(&self.results) {
            let Some(expected) = expected else { continue };
            let got = Array::column(&got.unwrap().values);
            got.assert_near(&Array::column(expected), ElementType::F32, self.name);
        }
    }
}

pub(super) fn ties() -> Vec<Known> {
    let mut padding = one_query(&[0.0; 4]);
    padding.options.bias = Some(Array { shape: [1, 1, 1, 4], values: vec![f32::MIN.into(); 4] });
    let cases = [1e6, 1e9, -1e9].map(|logit| one_query(&[logit; 4])).into_iter().chain([padding]);
    let results = || [Some(vec![2.5]), None, None, Some(vec![0.25; 4])];
    cases.map(|case| Known { name: "four keys tie", case, results: results() }).collect()
}

/// The output, 1 + 2⁻⁸ or 1 + 2⁻¹¹, is not one of the dtype's numbers.
pub(super) fn unrounded() -> Vec<Known> {
    let known = |(dtype, ulp, queries): (ElementType, f64, usize)| {
        let (k, v) = (Array::column(&[64.0; 2]), Array::column(&[1.0, 1.0 + ulp]));
        let grad_out = Some(Array::column(&vec![1.0; queries]));
        let training = Some(Training { grad_out, grad_lse: None, wanted: [true; 5] });
        let case = Case { dtype, k, v, training, ..means(Sequence::new(2).queries(queries)) };
        Known {
            name: "keys with an offset",
            case,
            results: [None, Some(vec![0.0; queries]), None, None],
        }
    };
    [(ElementType::BF16, 2f64.powi(-7), 1), (ElementType::F16, 2f64.powi(-10), 32)]
        .map(known)
        .into()
}

/// The first key is hidden from both queries, and the first query sees nothing.
pub(super) fn hidden_nan() -> Vec<Known> {
    let mut case = means(Sequence::new(3).queries(2));
    let grad_out = Some(Array::column(&[f64::NAN, 1.0]));
    case.training = Some(Training { grad_out, grad_lse: None, wanted: [true; 5] });
    [&mut case.q, &mut case.k, &mut case.v].into_iter().for_each(|x| x.values[0] = f64::NAN);
    let visible = Array { shape: [1, 1, 2, 3], values: vec![0.0, 0.0, 0.0, 0.0, 1.0, 1.0] };
    let [mut masked, mut biased] = [case.clone(), case];
    biased.options.bias = Some(visible.clone().map(f64::ln));
    masked.options.visible = Some(visible);
    // With a sink as heavy as both keys, the first query has a softmax, though no key.
    let mut sunk = masked.clone();
    sunk.options.sinks = Some(Array::column(&[2f64.ln()]));
    let untrained = Case { training: None, ..masked.clone() };
    let known = |(case, share): (Case, f64)| {
        let (of_q, of_k, of_v) = (vec![0.0; 2], vec![0.0; 3], vec![0.0, share / 2.0, share / 2.0]);
        let [q, k, v] = [of_q, of_k, of_v].map(|x| case.training.as_ref().and(Some(x)));
        Known { name: "hidden NaN", results: [Some(vec![0.0, 2.5 * share]), q, k, v], case }
    };
    [(masked, 1.0), (biased, 1.0), (sunk, 0.5), (untrained, 1.0)].map(known).into()
}

pub(super) fn limits() -> Vec<Known> {
    let mut sunk = one_query(&[0.0; 2]);
    sunk.options.sinks = Some(Array::column(&[f64::INFINITY]));
    let zeros = [1, 1, 2, 2].map(|count| Some(vec![0.0; count]));
    let huge = |case: Case| Known {
        name: "huge values",
        results: [
            Some(vec![1e37]),
            None,
            None,
            case.training.as_ref().and(Some(vec![1.0 / 256.0; 256])),
        ],
        case: Case { v: Array::column(&[1e37; 256]), ..case },
    };
    let flat = one_query(&[0.0; 256]);
    vec![
        Known {
            name: "an infinite sink",
            case: Case { training: None, ..sunk.clone() },
            results: [Some(vec![0.0]), None, None, None],
        },
        Known { name: "an infinite sink", case: sunk, results: zeros },
        huge(Case { training: None, ..flat.clone() }),
        huge(flat),
    ]
}

/// Each query gives one key all its weight, so it passes on no gradient but to that key's value.
pub(super) fn one_hot(dtype: ElementType) -> Case {
    let mut case =
        Case::random(Sequence::new(300).queries(8), [1, 1, 1, 64, 64], dtype, 3).trained();
    // It is no power of two, so that the scores round.
    case.options.scale = Some(3e7);
    Case { score_error: Some(1e-6), ..case }
}

fn hold_everywhere(all: Vec<Known>) {
    for known in all {
        everywhere(&known.case)
            .for_each(|(case, machine)| known.assert_right(case.run(machine.members())));
    }
}

#[test]
fn keys_that_tie_at_a_huge_logit_share_the_weight() {
    hold_everywhere(ties());
}

#[test]
fn the_backward_pass_starts_from_the_unrounded_output() {
    hold_everywhere(unrounded());
}

#[test]
fn nan_behind_a_dense_mask_or_a_bias_changes_nothing() {
    hold_everywhere(hidden_nan());
}

#[test]
fn an_infinite_sink_and_huge_values_give_their_limits() {
    hold_everywhere(limits());
}

#[test]
fn a_few_queries_with_huge_logits_pass_gradients_to_values_alone() {
    for (case, machine) in everywhere(&one_hot(ElementType::F32)) {
        let got = case.run(machine.members());
        case.assert_right(&got);
        assert!(got.gradients[..2].iter().flatten().flat_map(|x| &x.values).all(|&x| x == 0.0));
    }
}

#[test]
fn the_gradient_of_a_bias_that_many_queries_share_does_not_drift() {
    const QUERIES: usize = 1 << 17;
    let mut case = means(Sequence::new(3).queries(QUERIES));
    let (grad_out, wanted) =
        (Some(Array::column(&vec![1.0; QUERIES])), [false, false, false, false, true]);
    (case.options.bias, case.training) =
        (Some(Array::zeros([1, 1, 1, 3])), Some(Training { grad_out, grad_lse: None, wanted }));
    let got = case.run(Machine::with_ranks(1).members()).gradients[4].take().unwrap();
    let expected = Array::column(&[-1.0, 0.0, 1.0]).map(|x| x / 3.0);
    Array::column(&got.values).map(|x| x / QUERIES as f64).assert_near(
        &expected,
        ElementType::F32,
        "grad_bias",
    );
}

/// They are what makes these cores slow.
#[cfg(target_arch = "x86_64")]
#[test]
fn the_kernel_makes_no_subnormal_numbers_and_its_caller_still_does() {
    let logits: Vec<_> = (0..80).map(|key| -f64::from(key)).collect();
    let mut case = one_query(&logits);
    case.training.as_mut().unwrap().grad_out = Some(Array::column(&[1e-6]));
    let got = case.run(Machine::with_ranks(1).members());
    let of_v = &got.gradients[2].as_ref().unwrap().values;
    assert!(of_v[70] > 0.0 && of_v.iter().all(|&x| !(x as f32).is_subnormal()), "{of_v:?}");

    let attention = super::api::alone(case.sequence.clone()).unwrap();
    let mut shard = case.shard(attention.rank().cpu(), &attention);
    let saved = shard.forward().unwrap().saved.unwrap();
    shard.backward(&saved).unwrap();
    assert!((std::hint::black_box(f32::MIN_POSITIVE) / 2.0).is_subnormal());
}
