//! bf16 on the matrix units: those of this machine, and their twins in plain Rust.

use comm_core::{
    Limits,
    testing::{on_each_rank, unbuffered_groups},
};
use proptest::{prelude::*, sample::select};

use super::{
    array::Array,
    case::{Case, Machine},
    edges::means,
    numbers::{far_from_one, hidden_nan, one_hot, rescaled, sharp, tied, ties, unrounded},
    random::{assert_poison_stays_hidden, cases_in, machines},
    seeded,
};
use crate::{
    ElementType::{BF16, F16, F32},
    HostBuffer, Pattern, Rank, Rates, Sequence, Strategy as Way, Workload,
    device::cpu::Unit,
    plan::CHUNK_BYTES,
};

fn rounded(case: Case) -> Case {
    Case { dtype: BF16, weights: BF16, ..case }
}

fn in_bf16(cases: impl Strategy<Value = Case>) -> impl Strategy<Value = Case> {
    cases.prop_filter("another dtype", |case| case.dtype == BF16).prop_map(rounded)
}

fn cases() -> impl Strategy<Value = Case> {
    in_bf16(cases_in(&[BF16]))
}

fn with_each_unit(machine: Machine) -> impl Iterator<Item = Machine> {
    Unit::available().into_iter().map(move |unit| Machine { unit: Some(unit), ..machine })
}

/// One rank with each unit, which takes even the smallest jobs.
fn alone() -> impl Iterator<Item = Machine> {
    with_each_unit(Machine { decode_kernel: false, ..Machine::with_ranks(1) })
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_unit_matches_plain_attention(case in cases(), machine in machines()) {
        for machine in with_each_unit(machine) {
            case.assert_right(&case.run(machine.members()));
        }
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn threads_and_head_chunks_change_no_bit(case in cases(), machine in machines()) {
        for machine in with_each_unit(machine) {
            let plain = case.run(Machine { threads: 1, chunk_bytes: CHUNK_BYTES, ..machine }.members());
            prop_assert_eq!(case.run(machine.members()).bits(), plain.bits());
        }
    }

    #[test]
    fn what_a_hidden_key_holds_changes_no_bit(
        case in cases(),
        machine in machines(),
        at in any::<prop::sample::Index>(),
        poison in select(&[f64::NAN, f64::INFINITY][..]),
    ) {
        prop_assume!(case.sequence.keys > 0);
        assert_poison_stays_hidden(&case, at.index(case.sequence.keys), poison, with_each_unit(machine));
    }

    #[test]
    fn logits_of_any_size_have_the_right_gradients(
        case in in_bf16(prop_oneof![sharp(), tied()]),
        machine in machines(),
    ) {
        for machine in with_each_unit(machine) {
            case.assert_right(&case.run(machine.members()));
        }
    }

    #[test]
    fn huge_values_and_tiny_gradients_are_as_exact_as_others(
        (case, factors) in far_from_one().prop_filter("another dtype", |(case, _)| case.dtype == BF16),
        machine in machines(),
    ) {
        let case = rounded(case);
        for machine in with_each_unit(machine) {
            case.assert_right(&rescaled(&case, factors, |case| case.run(machine.members())));
        }
    }
}

#[test]
fn long_runs_with_odd_ends_are_right_and_have_the_same_bits_on_any_threads() {
    let blocks = (0..30).map(|row| [row / 2, row, 7 * row % 30]);
    for (sequence, sizes) in [
        (Sequence::new(1900).queries(300).causal().window(1651), [1, 2, 1, 40, 70]),
        (Sequence::new(630).pattern(Pattern::blocks(21, blocks).unwrap()), [1, 1, 1, 7, 33]),
    ] {
        let case = rounded(Case::random(sequence, sizes, BF16, 4).trained());
        for machine in alone() {
            let run = |threads| case.run(Machine { threads, ..machine }.members());
            let results = run(1);
            case.assert_right(&results);
            assert!(run(5).bits() == results.bits(), "{machine:?}");
        }
    }
}

#[test]
fn what_is_known_on_paper_holds() {
    let exact = hidden_nan().into_iter().chain(ties());
    for known in exact.chain(unrounded().into_iter().filter(|known| known.case.dtype == BF16)) {
        for machine in alone() {
            known.assert_right(rounded(known.case.clone()).run(machine.members()));
        }
    }
}

#[test]
fn a_query_with_one_key_passes_its_gradient_to_that_value_alone() {
    let case = rounded(one_hot(BF16));
    for machine in alone() {
        let got = case.run(machine.members());
        case.assert_right(&got);
        assert!(got.gradients[..2].iter().flatten().flat_map(|x| &x.values).all(|&x| x == 0.0));
    }
}

#[test]
fn an_infinite_value_reaches_the_queries_that_see_it() {
    let mut case = rounded(means(Sequence::new(4).causal()));
    case.v.values[2] = f64::NEG_INFINITY;
    for machine in alone() {
        let out = case.run(machine.members()).out;
        assert_eq!(out.values, [1.0, 1.5, f64::NEG_INFINITY, f64::NEG_INFINITY]);
    }
}

#[test]
fn a_product_may_overflow_before_it_is_scaled() {
    let huge = 2f64.powi(70);
    let (q, k) = (Array::column(&[huge]), Array::column(&[huge, -huge]));
    let mut case = rounded(Case { q, k, ..means(Sequence::new(2).queries(1)) });
    case.options.scale = Some(1.5 * 2f32.powi(-40));
    for machine in alone() {
        let got = case.run(machine.members());
        assert_eq!((got.out.values[0], got.lse.values[0]), (1.0, 1.5 * 2f64.powi(100)));
    }
}

#[test]
fn only_bf16_takes_the_unit_and_a_setting_keeps_it_in_f32() {
    let kernel = |dtype, ranks: Vec<Rank>| {
        let case = Case::random(Sequence::new(100), [1, 1, 1, 8, 8], dtype, 1);
        case.run_on(ranks, |rank| rank.cpu().clone())[0].kernel
    };
    let built = |f32_products| Rank::builder().f32_products(f32_products).build_local(1).unwrap();
    let vectors = built(false)[0].cpu().kernel();
    let twin = Machine { unit: Some(Unit::AmxTwin), ..Machine::with_ranks(1) };
    assert_eq!(
        [F32, F16, BF16].map(|dtype| kernel(dtype, twin.members())),
        [vectors, vectors, "twin"]
    );
    assert_eq!(kernel(BF16, built(true)), vectors);
    assert_eq!(kernel(BF16, built(false)) != vectors, Unit::best().is_some());
}

#[test]
fn ranks_with_different_units_plan_by_the_slowest() {
    let twin = Some(Unit::Avx512Bf16Twin);
    for (units, speedup) in [([twin, twin], 1.75), ([twin, None], 1.0)] {
        let ranks = || {
            let groups = unbuffered_groups::<HostBuffer>(2, Limits::default());
            let rank =
                |(group, unit)| Machine { unit, ..Machine::with_ranks(2) }.members_of(vec![group]);
            groups.into_iter().zip(units).flat_map(rank).collect()
        };
        assert_eq!(
            on_each_rank(ranks(), |rank: Rank| rank.cpu_rates().unwrap().bf16_speedup),
            [speedup; 2]
        );
        let case = rounded(Case::random(Sequence::new(90), [1, 2, 1, 8, 8], BF16, 1).trained());
        case.assert_right(&case.run(ranks()));
    }
}

#[test]
fn the_cost_model_speeds_up_bf16_alone() {
    let seconds = |dtype, bf16_speedup| {
        let sequence =
            Sequence::new(8192).strategy(Way::Ring).workload(Workload::new(8, 64).dtype(dtype));
        sequence.forecast(&[0], Rates { bf16_speedup, ..Rates::CPU }).unwrap().seconds
    };
    assert_eq!(seconds(F16, 5.0), seconds(F16, 1.0));
    assert!((4.9..=5.0).contains(&(seconds(BF16, 1.0) / seconds(BF16, 5.0))));
}
