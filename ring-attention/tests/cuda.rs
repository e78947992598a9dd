//! The program's `--device cuda`, on the simulator.
#![cfg(test)]

use std::process::{Command, Output};

use ring_attention::comm_core::conformance::on_each_rank;
use serde_json::Value;

/// The program checks its own results against f64.
const BENCH: &str = "bench --json --device cuda --tokens 96 --heads 2 --head-dim 16 --dtype bf16 \
                     --causal --backward --repeat 1";

fn run(words: &str, variables: &[(&str, &str)]) -> Output {
    let mut program = Command::new(env!("CARGO_BIN_EXE_ring-attention"));
    program.args(words.split(' ')).envs(variables.iter().copied()).env("COMM_SECRET", "test");
    on_each_rank(vec![program], |mut program| program.output().unwrap()).remove(0)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[track_caller]
fn assert_fails_on_one_line(output: &Output, cause: &str) {
    let errors = text(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{:?}: {errors}", output.status);
    assert!(errors.lines().count() == 1 && errors.contains(cause), "{errors}");
}

#[test]
#[ignore = "needs `cargo xtask simulate`"]
fn the_program_runs_on_cuda_over_every_backend_and_says_what_ran() {
    for backend in ["threads", "shm", "nccl"] {
        let output = run(&format!("{BENCH} --ranks 2 --backend {backend}"), &[]);
        assert!(output.status.success(), "{}", text(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["kernel"], "mma");
        assert!(report["device"].as_str().unwrap().starts_with("simulated"), "{report}");
    }
    let facts = text(&run("doctor", &[]).stdout);
    assert!(facts.contains("8 × simulated") && facts.contains("; NVRTC 1"), "{facts}");
}

#[test]
#[ignore = "needs `cargo xtask simulate`"]
fn a_cuda_device_that_fails_ends_the_job_with_the_cause_on_one_line() {
    for (fault, cause) in [
        ("allocation-0", "no memory left to allocate"),
        ("allocation-20", "no memory left to allocate"),
        ("launch-0", "CUDA could not launch"),
        ("launch-9", "CUDA could not launch"),
    ] {
        for backend in ["tcp", "nccl"] {
            let words = format!("{BENCH} --ranks 2 --strategy ring --backend {backend}");
            assert_fails_on_one_line(&run(&words, &[("STAND_IN", fault)]), cause);
        }
    }
}

#[test]
#[ignore = "needs `cargo xtask simulate`"]
fn what_cuda_lacks_or_cannot_use_is_named_by_the_error_and_by_doctor() {
    for (variable, value, backend, cause) in [
        ("LD_LIBRARY_PATH", "", "auto", "the CUDA driver"),
        ("RING_ATTENTION_NVRTC", "/no/libnvrtc.so", "auto", "NVRTC does not load"),
        ("RING_ATTENTION_NVRTC", "libc.so.6", "auto", "it has no nvrtcVersion"),
        ("RING_ATTENTION_DETERMINISTIC", "no", "auto", "must be 0 or 1"),
        ("NCCL_COMM_BLOCKING", "1", "nccl", "NCCL_COMM_BLOCKING=1"),
    ] {
        let variables = [(variable, value)];
        let facts = text(&run("doctor", &variables).stdout);
        // Outside the simulator, this machine may have a real driver.
        if value.is_empty() && facts.contains("driver for CUDA") {
            continue;
        }
        assert!(facts.contains(cause), "{facts}");
        let words = format!("{BENCH} --ranks 2 --backend {backend}");
        assert_fails_on_one_line(&run(&words, &variables), cause);
    }
}
