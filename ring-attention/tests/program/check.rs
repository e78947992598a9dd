//! `--check`. Its own module has the tests that plant errors.

use safetensors::Dtype::{BOOL, F32, I32};

use crate::sandbox::{Sandbox, Tensor, column, qkv};

#[test]
fn a_weight_that_underflows_is_no_error() {
    let sandbox = Sandbox::new();
    sandbox.save(&[
        ("q", column(&[1.0])),
        ("k", column(&[0.0, -90.0])),
        ("v", column(&[0.0, 1.0])),
        ("grad_out", column(&[1.0])),
    ]);
    sandbox.run("--check --ranks 2").succeeded();
}

#[test]
fn an_output_of_nan_fails_and_names_its_cause_and_nothing_is_written() {
    let (sandbox, mut tensors) = (Sandbox::new(), qkv(F32));
    // The last key of entry 1 and head 0.
    tensors[2].1.values[(2 * 9 + 8) * 5 + 3] = f64::NAN;
    sandbox.save(&tensors);
    for backend in ["threads", "tcp"] {
        let done = sandbox.run(&format!("--check --ranks 3 --backend {backend}"));
        let cause = "the input is not finite: v at entry 1, head 0, token 8, column 3 is NaN";
        assert!(done.stderr.contains(cause), "{done:?}");
        done.failed(1, "the check failed: a result is not finite: out at entry 1");
        assert_eq!(sandbox.names(), ["in"]);
    }
}

#[test]
fn padding_that_is_not_finite_passes_and_is_named() {
    let sandbox = Sandbox::new();
    sandbox.save(&[
        ("q", column(&[1.0])),
        ("k", column(&[0.0, 1.0, f64::INFINITY])),
        ("v", column(&[1.0, 2.0, f64::NAN])),
        ("key_lengths", Tensor::new(I32, &[1], &[2.0])),
        ("visible", Tensor::new(BOOL, &[3], &[0.0, 1.0, 1.0])),
        ("grad_out", column(&[1.0])),
    ]);
    let warning = sandbox.run("--check --ranks 2").succeeded().stderr;
    assert!(warning.contains("k at entry 0, head 0, token 2, column 0 is inf; v at"), "{warning}");
}

#[test]
fn the_report_names_every_output() {
    let (sandbox, mut tensors) = (Sandbox::new(), qkv(F32));
    tensors.extend([
        ("grad_out", Tensor::waves(F32, &[2, 4, 9, 5], 3)),
        ("sinks", Tensor::waves(F32, &[4], 5)),
        ("bias", Tensor::waves(F32, &[9, 9], 0)),
    ]);
    sandbox.save(&tensors);
    let report = sandbox.run("--check --ranks 2 --dropout 0.5").succeeded().stdout;
    let all = "72 rows of out, lse and grad_q; grad_k, grad_v, grad_sinks and grad_bias agree too";
    assert!(report.contains(all), "{report}");
}
