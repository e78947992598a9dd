//! Masks of several ranges, documents for each entry, assigned tokens, and the largest logits.

use safetensors::Dtype::{F32, I64};
use serde_json::Value;

use crate::{
    names::{assert_out, level},
    sandbox::{Sandbox, Tensor, column},
};

fn integers(name: &'static str, shape: &[usize], values: &[i8]) -> (&'static str, Tensor) {
    (name, Tensor::new(I64, shape, &Vec::from_iter(values.iter().map(|&value| f64::from(value)))))
}

#[test]
fn each_query_may_have_several_ranges_that_overlap_or_are_empty() {
    let ranges = integers("key_ranges", &[1, 3, 2, 2], &[2, 3, 0, 1, 0, 2, 1, 2, 1, 1, 3, 3]);
    assert_out(&level([1, 1, 3], &[ranges]), "", &[2.0, 1.5, 0.0]);
}

#[test]
fn the_named_masks_are_flags() {
    let sandbox = level([1, 1, 4], &[]);
    assert_out(&sandbox, "--causal --window-left 0 --first-tokens 1", &[1.0, 1.5, 2.0, 2.5]);
    assert_out(&sandbox, "--chunks 3", &[2.0, 2.0, 2.0, 4.0]);
    assert_out(&sandbox, "--prefix-lm 3", &[2.0, 2.0, 2.0, 2.5]);
}

#[test]
fn position_ids_give_each_entry_its_own_documents() {
    let ids = integers("position_ids", &[2, 3], &[0, 1, 0, 7, 0, 1]);
    assert_out(&level([2, 1, 3], &[ids]), "", &[1.5, 1.5, 3.0, 1.0, 2.5, 2.5]);
}

#[test]
fn token_ranks_replace_the_layout() {
    let sandbox = level([1, 1, 4], &[integers("token_ranks", &[4], &[1, 0, 1, 1])]);
    assert_out(&sandbox, "--causal", &[1.0, 1.5, 2.0, 2.5]);
    assert!(sandbox.run("--ranks 3").succeeded().stdout.contains("assigned layout"));
    sandbox.run("--ranks 1").failed(2, "token_ranks[0] is 1, but there are 1 ranks");
    sandbox.run("--ranks 2 --layout zigzag").failed(2, "token_ranks and --layout both");
}

#[test]
fn bad_masks_are_refused_by_name() {
    let ids = || integers("position_ids", &[1, 2], &[0, 1]);
    for (tensors, text) in [
        (
            vec![integers("key_ranges", &[1, 2, 1, 2], &[0, 1, 2, 1])],
            "in key_ranges[0], a key range of query 1 is 2..1",
        ),
        (vec![integers("key_ranges", &[1, 2, 1, 2], &[0, 1, 0, 3])], "reach 3, past the 2 keys"),
        (vec![integers("key_ranges", &[1, 2, 0, 2], &[])], "key_ranges has shape [1, 2, 0, 2]"),
        (vec![integers("position_ids", &[1, 3], &[0, 1, 2])], "position_ids has 3 ids"),
        (vec![ids(), integers("cu_seqlens", &[2], &[0, 2])], "both give the documents"),
    ] {
        level([1, 1, 2], &tensors).run("").failed(2, text);
    }
}

#[test]
fn max_logits_leave_out_hidden_keys_and_sinks() {
    let (sandbox, sinks) = (Sandbox::new(), Tensor::new(F32, &[1], &[9.0]));
    let k = column(&[1.0, 4.0]);
    sandbox.save(&[("q", column(&[3.0, 0.5])), ("k", k.clone()), ("v", k), ("sinks", sinks)]);
    sandbox.run("--causal --max-logits --check --ranks 2").succeeded();
    let got = sandbox.load("max_logits");
    assert_eq!((got.shape, got.values), (vec![1], vec![3.0]));
}

#[test]
fn bench_and_plan_count_the_true_pairs_of_their_masks() {
    // A triangle of 4, and two answers of 3 that see those 4 and their own triangle.
    for (flags, pairs) in [
        ("--shared-prefix 4 --answers 2", 10 + 2 * (12 + 6)),
        ("--random-blocks 1 --block-size 5", 50),
        ("--bidirectional 2..5", 55 + 3),
    ] {
        let json = |command: &str| -> Value {
            let words =
                format!("{command} --json --tokens 10 --heads 1 --head-dim 4 --ranks 3 {flags}");
            serde_json::from_str(&Sandbox::new().start(&words).finish().succeeded().stdout).unwrap()
        };
        let planned = json("plan");
        let each =
            planned["ranks"].as_array().unwrap().iter().map(|rank| rank["pairs"].as_u64().unwrap());
        assert_eq!(
            (each.sum::<u64>(), json("bench")["flops"].as_u64()),
            (pairs, Some(pairs * 16)),
            "{flags}"
        );
    }
}
