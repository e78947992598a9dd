//! The names, shapes and flag values that users bring from other libraries.

use safetensors::Dtype::{BOOL, F32, I32, I64};

use crate::sandbox::{Sandbox, Tensor, column};

/// With these sizes of `[batch, heads, tokens]`. The scores are 0 and the values 1, 2, 3 and so on, so
/// that an output is the mean of the values that its query sees.
pub(crate) fn level([batch, heads, tokens]: [usize; 3], more: &[(&str, Tensor)]) -> Sandbox {
    let values: Vec<_> = (0..batch * heads * tokens).map(|at| (at % tokens + 1) as f64).collect();
    let v = Tensor::new(F32, &[batch, heads, tokens, 1], &values);
    let zeros = Tensor { values: vec![0.0; values.len()], ..v.clone() };
    let sandbox = Sandbox::new();
    sandbox.save(&[&[("q", zeros.clone()), ("k", zeros), ("v", v)], more].concat());
    sandbox
}

#[track_caller]
pub(crate) fn assert_out(sandbox: &Sandbox, flags: &str, expected: &[f64]) {
    sandbox.run(&format!("--check --ranks 2 {flags}")).succeeded();
    let out = sandbox.load("out").values;
    let close = out.iter().zip(expected).all(|(got, want)| (got - want).abs() < 1e-6);
    assert!(close && out.len() == expected.len(), "{out:?} is not {expected:?}");
}

#[test]
fn a_window_of_minus_one_and_a_softcap_of_zero_are_off() {
    let sandbox = level([1, 1, 4], &[]);
    assert_out(&sandbox, "--window-left -1 --window-right 0", &[1.0, 1.5, 2.0, 2.5]);
    assert_out(&sandbox, "--window-left 0 --window-right -1", &[2.5, 3.0, 3.5, 4.0]);
    let k = column(&[0.0, 3f64.ln()]);
    sandbox.save(&[("q", column(&[1.0])), ("k", k), ("v", column(&[1.0, 2.0]))]);
    assert_out(&sandbox, "--softcap 0", &[1.75]);
}

#[test]
fn cu_seqlens_q_is_cu_seqlens() {
    let ends = |name, middle| (name, Tensor::new(I32, &[3], &[0.0, middle, 4.0]));
    let sandbox = level([1, 1, 4], &[ends("cu_seqlens_q", 1.0), ends("cu_seqlens_k", 3.0)]);
    assert_out(&sandbox, "", &[2.0, 4.0, 4.0, 4.0]);
}

#[test]
fn a_mask_of_pytorch_hides_if_it_is_bool_and_is_added_if_it_is_float() {
    for (name, shape) in [("attn_mask", &[1, 2][..]), ("attention_mask", &[1, 1, 1, 2])] {
        let with = |dtype, values: [f64; 2]| {
            level([1, 1, 2], &[(name, Tensor::new(dtype, shape, &values))])
        };
        assert_out(&with(BOOL, [0.0, 1.0]), "", &[2.0; 2]);
        assert_out(&with(F32, [0.0, 3f64.ln()]), "", &[1.75; 2]);
    }
}

#[test]
fn an_attention_mask_of_two_axes_is_padding_on_either_side_in_any_dtype() {
    let with = |dtype, shape: &[usize], values: &[f64]| {
        level([3, 1, 3], &[("attention_mask", Tensor::new(dtype, shape, values))])
    };
    for dtype in [I64, BOOL, F32] {
        let sandbox = with(dtype, &[3, 3], &[0.0, 1.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0]);
        assert_out(&sandbox, "--causal", &[0.0, 2.0, 2.5, 1.0, 1.5, 1.5, 1.0, 1.5, 2.0]);
    }
    with(F32, &[3, 3], &[-1e9; 9]).run("").failed(2, "which is neither 0 nor 1");
    with(I64, &[3, 1, 3], &[1.0; 9]).run("").failed(2, "must be [batch, keys]");
}

#[test]
fn each_entry_may_have_its_own_alibi_slopes() {
    let with = |shape: &[usize]| {
        level([2, 1, 3], &[("alibi_slopes", Tensor::new(F32, shape, &[0.0, 2f64.ln()]))])
    };
    with(&[1, 2]).run("").failed(2, "not [1] or [2, 1]");
    assert_out(&with(&[2, 1]), "--causal", &[1.0, 1.5, 2.0, 1.0, 5.0 / 3.0, 17.0 / 7.0]);
}

#[test]
fn a_mask_that_can_be_read_in_two_ways_is_refused_with_both() {
    for (name, dtype) in [("visible", BOOL), ("bias", F32), ("attn_mask", BOOL), ("attn_mask", F32)]
    {
        let run = |sizes, shape: &[usize]| {
            let ones = vec![1.0; shape.iter().product()];
            level(sizes, &[(name, Tensor::new(dtype, shape, &ones))]).run("")
        };
        run([3, 1, 3], &[3, 3])
            .failed(2, "[1, 1, 3, 3] for the first, or [3, 1, 1, 3] for the second");
        run([2, 2, 3], &[2, 3, 3]).failed(2, "[heads, queries, keys] or [batch, queries, keys]");
        run([2, 2, 3], &[2, 1, 3]).failed(2, "[1, 2, 1, 3] for the first, or [2, 1, 1, 3]");
        run([2, 1, 3], &[2, 3]).failed(2, "If it is [batch, keys], reshape it to [2, 1, 1, 3]");
        for plain in [&[1, 3][..], &[1, 3, 3], &[3, 1, 1, 3]] {
            run([3, 3, 3], plain).succeeded();
        }
    }
}

#[test]
fn three_axes_get_both_readings_and_a_warning_if_heads_outnumber_tokens() {
    let sandbox = Sandbox::new();
    sandbox.save(&["q", "k", "v"].map(|name| (name, Tensor::waves(F32, &[2, 64, 16], 0))));
    sandbox.run("").failed(2, "2 tokens of 64 heads, pass --dims thd");
    sandbox.run("").failed(2, "[1, 2, 64, 16] for 2 heads");
    let warning = sandbox.run("--dims thd").succeeded().stderr;
    assert!(
        warning.starts_with("warning: read as thd, there are 64 heads and only 2"),
        "{warning}"
    );
    assert!(warning.contains("[1, 2, 64, 16]"), "{warning}");
}
