//! The `nccl` backend: on the stand-ins, and where its libraries are missing.
#![cfg(feature = "nccl")]

#[path = "../../../../comm-nccl/tests/stand_in/build.rs"]
mod build;

use super::comm::OPS;
use crate::sandbox::Sandbox;

#[test]
fn without_nccl_the_backend_says_what_is_missing_and_auto_moves_on() {
    let start = |words: &str| {
        Sandbox::new().start(&format!("{words} COMM_NCCL_LIBRARY=/no/libnccl.so.2")).finish()
    };
    for ranks in ["", "--ranks 2"] {
        start(&format!("bench --tokens 64 --backend nccl {ranks}")).failed(2, "NCCL does not load");
    }
    assert!(
        start("bench --tokens 64 --backend auto --ranks 2")
            .succeeded()
            .stdout
            .contains("2 ranks over")
    );
    let report = start("doctor").succeeded().stdout;
    assert!(
        report.contains("NCCL does not load") && report.contains("auto does without"),
        "{report}"
    );

    let port = super::free_port("127.0.0.86");
    let words =
        format!("doctor COMM_NCCL_LIBRARY=/no --peers 127.0.0.86:{port},127.0.0.1:0 --rank");
    let sandbox = Sandbox::new();
    let [_one, zero] = [1, 0].map(|rank| sandbox.start(&format!("{words} {rank}")));
    assert!(zero.finish().succeeded().stdout.contains("2 ranks over shm"));
}

#[test]
fn on_the_stand_ins_attention_runs_and_every_call_is_timed_on_device_buffers() {
    let library = build::stand_in();
    let found = format!(
        "LD_LIBRARY_PATH={} COMM_NCCL_LIBRARY={}",
        library.parent().unwrap().display(),
        library.display()
    );
    let report =
        |words: &str| Sandbox::new().start(&format!("{words} {found}")).finish().succeeded().stdout;
    assert!(report("doctor").contains("NCCL 2.30.0; GPUs: 8"));
    // On CPU tensors `auto` leaves NCCL alone, whether or not it would start.
    for (host, fault) in [("127.0.0.87", "none"), ("127.0.0.88", "start-fails")] {
        let peers = format!("{host}:{},127.0.0.1:0", super::free_port(host));
        let words = format!("bench --tokens 64 {found} STAND_IN={fault} --peers {peers} --rank");
        let sandbox = Sandbox::new();
        let [_one, zero] = [1, 0].map(|rank| sandbox.start(&format!("{words} {rank}")));
        assert!(zero.finish().succeeded().stdout.contains("2 ranks over shm"));
    }
    assert!(
        report("bench --tokens 64 --causal --backward --backend nccl --ranks 3")
            .contains("3 ranks over nccl")
    );
    let times = report(&format!(
        "bench-comm --backend nccl --ranks 3 --op {OPS} --bytes 12,300KiB --seconds 0.01"
    ));
    assert_eq!(times.matches("GB/s  nccl").count(), 13, "{times}");
}
