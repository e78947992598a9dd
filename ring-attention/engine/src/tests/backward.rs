//! The backward pass at sizes that fill its schedule.

use super::{
    array::Array,
    case::{Case, Machine},
    reference,
};
use crate::{ElementType, Sequence, Strategy, device::cpu::Isa};

#[test]
fn many_cells_give_the_right_gradients_and_the_same_bits_on_any_threads() {
    let sequence = Sequence::new(2500).queries(450).query_offset([1500]).window_right(600);
    let mut case = Case::random(sequence, [1, 4, 2, 5, 3], ElementType::F32, 8).trained();
    case.options.bias = Some(Array::random([1, 1, 1, 2500], ElementType::F32, 9));
    for isa in Isa::available() {
        let run = |threads| case.run(Machine { isa, threads, ..Machine::with_ranks(1) }.members());
        let results = run(1);
        case.assert_right(&results);
        assert!([1, 2, 5].into_iter().all(|threads| run(threads).bits() == results.bits()));
    }
}

#[test]
fn the_bf16_error_does_not_grow_with_the_ranks() {
    let case = Case::random(Sequence::new(640).causal(), [1, 2, 1, 32, 32], ElementType::BF16, 6)
        .trained();
    let exact = reference::solve(&case).exact;
    let errors = |ranks, strategy| {
        let case = Case { sequence: case.sequence.clone().strategy(strategy), ..case.clone() };
        let got = case.run(Machine::with_ranks(ranks).members());
        let gradients = got.gradients.iter().flatten().zip(exact.gradients.iter().flatten());
        let error = |(got, exact): (&Array, &Array)| {
            got.values.iter().zip(&exact.values).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
        };
        gradients.chain([(&got.out, &exact.out)]).map(error).collect::<Vec<_>>()
    };
    let alone = errors(1, Strategy::Ring);
    assert_eq!(alone.len(), 4);
    for &strategy in &Strategy::FIXED[..4] {
        let split = errors(32, strategy);
        assert!(
            alone.iter().zip(&split).all(|(alone, split)| *split <= 1.1 * alone),
            "{strategy}: {alone:?} {split:?}"
        );
    }
}
