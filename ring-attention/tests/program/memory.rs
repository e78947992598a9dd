//! Jobs and files that are too large.
#![cfg(target_os = "linux")]

use std::fs;

use safetensors::Dtype::F32;

use crate::sandbox::{Sandbox, Tensor};

/// A launcher that limits the address space to 4 GiB.
const CAPPED: [&str; 3] = ["sh", "-c", "ulimit -v 4194304 && exec \"$0\" \"$@\""];

/// Writes the file `in` with this header, and so many bytes of zeros that take no room on the disk.
fn save_header(sandbox: &Sandbox, header: &str, data: u64) {
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    fs::write(sandbox.path("in"), &start).unwrap();
    let file = fs::File::options().write(true).open(sandbox.path("in")).unwrap();
    file.set_len(start.len() as u64 + data).unwrap();
}

#[test]
fn a_job_past_the_address_limit_is_refused_with_both_sizes() {
    let sandbox = Sandbox::new();
    let tensor = |(number, name): (u64, &str)| {
        let offsets = [number << 30, (number + 1) << 30];
        format!(r#""{name}":{{"dtype":"F32","shape":[1,1,4194304,64],"data_offsets":{offsets:?}}}"#)
    };
    let tensors: Vec<_> = (0..).zip(["q", "k", "v"]).map(tensor).collect();
    save_header(&sandbox, &format!("{{{}}}", tensors.join(",")), 3 << 30);
    for words in [
        "bench --tokens 268435456",
        "bench --tokens 268435456 --heads 1 --head-dim 1 --ranks 2",
        "bench --tokens 8192 --baseline --backward",
        "bench-comm --bytes 1GiB --ranks 2",
        "bench-comm --bytes 2GiB --op all-to-all",
        "run in -o out --window-left 0 --window-right 0",
    ] {
        let done = sandbox.start_under(&CAPPED, words).finish();
        assert!(done.stderr.contains(" about ") && done.stderr.len() < 200, "{done:?}");
        done.failed(2, "iB of memory, but the ");
    }
    sandbox.start_under(&CAPPED, "bench --tokens 64 --ranks 2 --threads 1").finish().succeeded();
}

#[test]
fn the_ranks_of_a_host_are_counted_together() {
    for backend in ["threads", "tcp"] {
        let words = format!("bench --tokens 268435456 --heads 1024 --ranks 3 --backend {backend}");
        Sandbox::new().start(&words).finish().failed(2, "3 ranks of the job need about");
    }
}

#[test]
fn an_empty_batch_runs_unless_its_tokens_would_take_long_to_plan() {
    let sandbox = Sandbox::new();
    let save = |tokens| {
        sandbox
            .save(&["q", "k", "v"].map(|name| (name, Tensor::new(F32, &[0, 1, tokens, 4], &[]))));
    };
    save(1 << 28);
    sandbox.run("--ranks 2").failed(2, "a batch of 0 with 268435456 tokens");
    save(9);
    sandbox.run("--ranks 2 --check").succeeded();
    assert_eq!(sandbox.load("out").shape, [0, 1, 9, 4]);
}

#[test]
fn a_huge_header_gets_a_short_message() {
    let sandbox = Sandbox::new();
    let tensor = |name: &str, dtype: &str, axes: usize| {
        let shape = "1,".repeat(axes - 1);
        format!(r#"{{"{name}":{{"dtype":"{dtype}","shape":[{shape}1],"data_offsets":[0,4]}}}}"#)
    };
    let long = "x".repeat(100_000);
    for (header, text) in [
        (tensor("q", "F32", 3_000_000), "past the limit"),
        (tensor("q", "F32", 100_000), "q has 100000 axes"),
        (tensor(&long, "F32", 1), "has a tensor named"),
        (tensor("q", &long, 1), "damaged safetensors header"),
    ] {
        save_header(&sandbox, &header, 4);
        let done = sandbox.run("");
        assert!(done.stderr.len() < 1000, "{text}: {} bytes", done.stderr.len());
        done.failed(2, text);
    }
}
