use std::num::NonZero;

use serde_json::Value;

use super::tiny::Tiny;
use crate::flags::Sampling;

/// A model with four texts of different lengths, and their names.
fn with_texts() -> (Tiny, [String; 4]) {
    let tiny = Tiny::new();
    let texts = ["a", "the lazy dog ", "jumps", "over the fox "];
    let names = [0, 1, 2, 3].map(|number| {
        tiny.write(&format!("text{number}"), texts[number].repeat(1 + 3 * number));
        format!("@text{number}")
    });
    (tiny, names)
}

fn ids(report: &Value) -> Vec<Value> {
    report["results"].as_array().unwrap().iter().map(|result| result["ids"].clone()).collect()
}

#[test]
fn texts_that_are_served_together_get_the_tokens_that_each_gets_alone() {
    let (tiny, names) = with_texts();
    let alone = names
        .each_ref()
        .map(|name| tiny.run(&format!("generate {name} --new-tokens 20"))["ids"].clone());
    // The longest text fills 10 pages of 2 KiB, so under that budget the others must give way.
    for flags in [
        "--ranks 1",
        "--ranks 3 --batch 2",
        "--ranks 1 --cache-mib 0.02",
        "--ranks 2 --cache-mib 0.01",
    ] {
        let report = tiny.run(&format!("generate {} --new-tokens 20 {flags}", names.join(" ")));
        assert_eq!(ids(&report), alone, "{flags}");
    }
    let error = tiny.try_run("generate @text3 --cache-mib 0.01 --ranks 1").unwrap_err();
    assert!(format!("{error:#}").contains("needs a larger --cache-mib"), "{error:#}");
    tiny.run("generate @text3 --cache-mib 0.01 --ranks 1 --cache-dtype int8 --new-tokens 9");
}

#[test]
fn a_seed_gives_the_same_draws_on_any_ranks_and_in_any_batch() {
    let (tiny, _) = with_texts();
    let draw = |flags: &str| {
        ids(&tiny.run(&format!("generate @text1 @text1 --new-tokens 12 --temperature 5 {flags}")))
    };
    let first = draw("--ranks 1");
    assert_ne!(first[0], first[1]);
    assert_eq!(draw("--ranks 3 --batch 1"), first);
    assert_ne!(draw("--ranks 1 --seed 1"), first);
    let greedy = tiny.run("generate @text1 --new-tokens 12")["ids"].clone();
    assert_eq!(draw("--top-k 1"), [greedy.clone(), greedy]);
}

#[test]
fn draws_follow_the_probabilities_that_are_left() {
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    let plain = Sampling { temperature: 1.0, top_k: None, top_p: 1.0, seed: 7 };
    for (sampling, weights) in [
        (Sampling { ..plain }, [1.0, 4.0, 2.0, 3.0]),
        (Sampling { temperature: 0.5, ..plain }, [1.0, 16.0, 4.0, 9.0]),
        (Sampling { top_k: NonZero::new(3), ..plain }, [0.0, 4.0, 2.0, 3.0]),
        (Sampling { top_p: 0.5, ..plain }, [0.0, 4.0, 0.0, 3.0]),
    ] {
        let (mut shares, total) = ([0.0; 4], weights.iter().sum::<f64>());
        (0..10_000).for_each(|at| shares[sampling.pick(&logits, 0, at).unwrap() as usize] += 1e-4);
        let is_near =
            |(share, weight): (f64, f64)| (share - weight / total).abs() <= 0.1 * weight / total;
        assert!(shares.into_iter().zip(weights).all(is_near), "{sampling:?}: {shares:?}");
    }
}
