//! What [`numbers`](super::super::numbers) asks of every device, at the head sizes of these kernels.

use super::{
    super::{array::Array, case::Case, numbers::rescaled},
    NARROW, WIDE, assert_right, wgmma,
};
use crate::{ElementType, Sequence};

fn causal() -> Sequence {
    Sequence::new(270).queries(70).causal()
}

/// The rows' maxima lie below the bound at which they leave the exponent's offset, around it, and far above.
#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn logits_of_any_size_have_the_right_gradients() {
    for scale in [1e-3, 3.0, 7.0, 3e7] {
        let score_error = Some(14.0 * f64::from(f32::EPSILON));
        let mut case = Case { score_error, ..WIDE.case(causal(), [1, 1]) };
        case.options.scale = Some(scale);
        assert_right(&case, 2);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn tied_logits_and_keys_with_an_offset_have_the_right_gradients() {
    for (variant, power) in [(NARROW, -4), (NARROW, 0), (WIDE, -3), (WIDE, 28)] {
        let (mut case, whole) = (variant.case(causal(), [1, 1]), |x: f64| (x / 2.0).round());
        (case.q, case.k) = (case.q.map(whole), case.k.map(|x| whole(x) + 64.0));
        (case.options.scale, case.score_error) = (Some(2f32.powi(power)), Some(0.0));
        assert_right(&case, 2);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn huge_values_and_tiny_gradients_are_as_exact_as_others() {
    let mut case = WIDE.case(causal(), [1, 1]);
    case.v = case.v.map(f64::abs);
    for powers in [[125, -40], [0, -80], [-60, 0]] {
        case.assert_right(&rescaled(&case, powers.map(|it| 2f64.powi(it)), |case| wgmma(case, 2)));
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn a_softcap_and_sinks_of_any_size_are_right() {
    for (variant, scale, softcap) in [(NARROW, 0.2, 2.0), (WIDE, 20.0, 1000.0)] {
        let mut case = variant.case(causal(), [1, 2]);
        (case.options.scale, case.options.softcap) = (Some(scale), Some(softcap));
        case.score_error = Some(14.0 * f64::from(f32::EPSILON));
        let mut sinks = Array::random([1, 1, 1, 2 * variant.group], ElementType::F32, 2);
        sinks.values[1] = 1e30;
        case.options.sinks = Some(sinks);
        assert_right(&case, 2);
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn quick_what_a_hidden_key_holds_changes_no_bit() {
    for (variant, tokens) in [(WIDE, 140), (NARROW, 80)] {
        let case = variant.case(Sequence::new(tokens).causal(), [1, 1]);
        let mut poisoned = case.clone();
        poisoned.k.row_mut([0, 0, 70]).fill(f64::NAN);
        poisoned.v.row_mut([0, 0, 41])[3] = f64::INFINITY;
        let [clean, got] = [&case, &poisoned].map(|case| wgmma(case, 1));
        let of_q = clean.gradients[0].iter().zip(&got.gradients[0]);
        for (clean, got) in of_q.chain([(&clean.out, &got.out)]) {
            for at @ [.., query] in clean.indices() {
                match query {
                    ..41 => assert_eq!(got.row(at), clean.row(at)),
                    _ => assert!(!got.row(at)[3].is_finite(), "{at:?}"),
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU or the simulator"]
fn nan_in_padding_or_in_another_document_changes_no_bit() {
    for variant in [WIDE, NARROW] {
        let case = variant.case(Sequence::new(200).documents([0, 30, 150]), [1, 1]);
        let mut poisoned = case.clone();
        let grad_out = poisoned.training.as_mut().unwrap().grad_out.as_mut().unwrap();
        for array in [&mut poisoned.q, &mut poisoned.k, &mut poisoned.v, grad_out] {
            for at in array.indices().filter(|at| at[2] == 7 || at[2] >= 150) {
                array.row_mut(at).fill(f64::NAN);
            }
        }
        let [clean, got] = [&case, &poisoned].map(|case| wgmma(case, 2));
        let gradients = clean.gradients.iter().flatten().zip(got.gradients.iter().flatten());
        for (clean, got) in gradients.chain([(&clean.out, &got.out)]) {
            for at @ [.., token] in clean.indices() {
                match token {
                    ..30 => assert!(got.row(at).iter().all(|value| value.is_nan()), "{at:?}"),
                    _ => assert_eq!(got.row(at), clean.row(at), "{at:?}"),
                }
            }
        }
    }
}
