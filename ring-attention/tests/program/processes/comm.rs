//! `bench-comm` and `doctor`.

use serde_json::Value;

use crate::sandbox::Sandbox;

pub(super) const OPS: &str =
    "send-recv,barrier,all-reduce,all-gather,reduce-scatter,broadcast,all-to-all";

#[test]
fn bench_comm_times_and_checks_every_call_on_every_backend() {
    for backend in ["threads", "shm", "tcp"] {
        let words = format!(
            "bench-comm --ranks 3 --backend {backend} --op {OPS} --bytes 8,300KiB --seconds 0.01 --json"
        );
        let rows: Vec<Value> =
            serde_json::from_str(&Sandbox::new().start(&words).finish().succeeded().stdout)
                .unwrap();
        let sizes =
            |op| if op == "barrier" { vec![(op, 0)] } else { vec![(op, 8), (op, 300 << 10)] };
        let cases =
            rows.iter().map(|row| (row["op"].as_str().unwrap(), row["bytes"].as_u64().unwrap()));
        assert!(cases.eq(OPS.split(',').flat_map(sizes)), "{rows:?}");
        assert!(
            rows.iter().all(|row| row["seconds"].as_f64() > Some(0.0) && row["backend"] == backend)
        );
    }
}

#[test]
fn bench_comm_refuses_sizes_that_it_cannot_time() {
    for bytes in ["7", "1TiB", "17GiB", "many", "99999999999999999999"] {
        let done = Sandbox::new().start(&format!("bench-comm --bytes {bytes}")).finish();
        done.failed(2, "a multiple of 4 bytes up to 16");
    }
}

#[test]
fn doctor_describes_the_machine_and_tests_every_link() {
    let sandbox = Sandbox::new();
    let alone = sandbox.start("doctor COMM_SECRET=hush").finish().succeeded().stdout;
    for fact in [
        "kernel",
        "shm        works",
        "tcp        works",
        "/dev/shm",
        "nccl",
        "lo 127.0.0.1",
        "launcher   none",
        "secret     set",
        "encryption on",
    ] {
        assert!(alone.contains(fact) && !alone.contains("hush"), "no {fact:?} in {alone}");
    }
    let open = sandbox.start("doctor COMM_PLAINTEXT=1 COMM_INSECURE=1").finish().succeeded().stdout;
    assert!(open.contains("encryption off") && open.contains("anyone can join"), "{open}");

    let job = sandbox.start("doctor --ranks 4 --backend shm").finish().succeeded().stdout;
    assert!(job.contains("6 tested") && job.matches("within a host").count() == 6, "{job}");

    let lost = sandbox.start("doctor RANK=1 WORLD_SIZE=2").finish();
    lost.failed(2, "launcher   unusable: MASTER_ADDR is not set");
}
