//! `--trace`.

use std::{fs, net::TcpListener, thread, time::Duration};

use safetensors::Dtype::F32;
use serde_json::Value;

use crate::sandbox::{Sandbox, qkv};

/// Rank 0 has the least work, and needs the gradients that the later ranks compute.
const UNEVEN: &str = "bench --json --tokens 1536 --heads 2 --head-dim 32 --causal --backward --repeat 3 \
                      --layout contiguous --strategy ring --threads 1";

/// Its times are in microseconds.
#[derive(Debug)]
struct Span {
    name: String,
    rank: u64,
    track: u64,
    start: f64,
    end: f64,
    args: Value,
}

impl Span {
    /// The margin is below the file's resolution, and only for the rounding of `start + dur`.
    fn contains(&self, other: &Self) -> bool {
        self.start <= other.start && other.end <= self.end + 1e-4
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.start.max(other.start) + 1e-4 < self.end.min(other.end)
    }
}

struct Trace {
    /// The name of each process, in order.
    rows: Vec<String>,
    spans: Vec<Span>,
}

impl Trace {
    /// Reads the file `trace`.
    fn read(sandbox: &Sandbox) -> Self {
        let json: Value =
            serde_json::from_slice(&fs::read(sandbox.path("trace")).unwrap()).unwrap();
        let events = json["traceEvents"].as_array().unwrap();
        let rows = events.iter().filter(|event| event["name"] == "process_name");
        let spans = events.iter().filter(|event| event["ph"] == "X").map(|event| {
            let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
            assert!(length >= 0.0, "{event}");
            Span {
                name: event["name"].as_str().unwrap().into(),
                rank: event["pid"].as_u64().unwrap(),
                track: event["tid"].as_u64().unwrap(),
                start,
                end: start + length,
                args: event["args"].clone(),
            }
        });
        let rows = rows.map(|event| event["args"]["name"].as_str().unwrap().into()).collect();
        Self { rows, spans: spans.collect() }
    }

    fn of(&self, rank: u64, names: &[&str]) -> Vec<&Span> {
        let chosen = |span: &&Span| span.rank == rank && names.contains(&span.name.as_str());
        self.spans.iter().filter(chosen).collect()
    }

    fn assert_nested(&self, rank: u64) {
        let passes = self.of(rank, &["forward", "backward"]);
        for span in self.of(rank, &["compute", "pack", "wait"]) {
            let inside = |pass: &&Span| pass.track == span.track && pass.contains(span);
            assert!(passes.iter().any(inside), "{span:?} is in no pass");
        }
        assert!(self.of(rank, &["transfer"]).iter().all(|span| span.track != passes[0].track));
        let own = || self.spans.iter().filter(|span| span.rank == rank);
        for a in own() {
            for b in own().filter(|b| a.track == b.track && a.overlaps(b)) {
                assert!(a.contains(b) || b.contains(a), "{a:?} crosses {b:?}");
            }
        }
    }

    /// For a trace of [`UNEVEN`].
    fn assert_aligned(&self, other: u64) {
        // A pass starts with an agreement, so no rank's pass ends before another's has begun. The margin
        // is for the error of the alignment.
        let [first, second] = [0, other].map(|rank| self.of(rank, &["forward", "backward"]));
        assert_eq!((first.len(), second.len()), (8, 8));
        for (a, b) in first.iter().zip(second) {
            assert!(a.start.max(b.start) < a.end.min(b.end) + 20e3, "{a:?} is apart from {b:?}");
        }
        let work = self.of(other, &["compute"]);
        let meets_work = |wait: &&Span| work.iter().any(|work| work.overlaps(wait));
        assert!(self.of(0, &["wait"]).iter().any(meets_work));
    }
}

/// The flags with which two ranks meet on a loopback address.
fn peers() -> String {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    format!("--peers 127.0.0.1:{port},127.0.0.1:0")
}

#[test]
fn every_rank_has_a_row_of_nested_spans_on_one_timeline() {
    for backend in ["threads", "tcp"] {
        let sandbox = Sandbox::new();
        let words = format!("{UNEVEN} --ranks 3 --backend {backend} --trace trace");
        let done = sandbox.start(&words).finish().succeeded();
        assert_eq!((sandbox.names(), &*done.stderr), (vec!["trace".into()], ""));
        let trace = Trace::read(&sandbox);
        assert_eq!(trace.rows, ["rank 0", "rank 1", "rank 2"]);
        for rank in 0..3 {
            for name in ["shard", "plan", "forward", "backward", "compute", "wait", "transfer"] {
                assert!(!trace.of(rank, &[name]).is_empty(), "rank {rank} has no {name}");
            }
            trace.assert_nested(rank);
        }
        trace.assert_aligned(2);

        // The trace has the warm-up and three repeats.
        let report: Value = serde_json::from_str(&done.stdout).unwrap();
        for field in ["sent", "received"] {
            let bytes: u64 = trace.spans.iter().filter_map(|span| span.args[field].as_u64()).sum();
            assert_eq!(bytes, 4 * report["bytes_sent"].as_u64().unwrap(), "{field}");
        }
    }
}

#[test]
fn ranks_whose_clocks_started_apart_are_aligned_and_only_rank_0_writes() {
    let (sandbox, job) = (Sandbox::new(), format!("{UNEVEN} {} --backend tcp", peers()));
    let first = sandbox.start(&format!("{job} --rank 0 --trace trace"));
    thread::sleep(Duration::from_secs(1));
    sandbox.start(&format!("{job} --rank 1 --trace missing/other")).finish().succeeded();
    first.finish().succeeded();
    assert_eq!(sandbox.names(), ["trace"]);
    Trace::read(&sandbox).assert_aligned(1);
}

#[test]
fn ranks_that_disagree_on_tracing_are_refused() {
    for (with, without) in [(0, 1), (1, 0)] {
        let (sandbox, job) = (Sandbox::new(), format!("bench --tokens 64 {}", peers()));
        let ranks = [format!("--rank {with} --trace trace"), format!("--rank {without}")]
            .map(|own| sandbox.start(&format!("{job} {own}")));
        for done in ranks.map(|rank| rank.finish()) {
            let text = format!("rank {with} has --trace and rank {without} does not");
            assert!(matches!(done.code, Some(1 | 2)) && done.stderr.contains(&text), "{done:?}");
        }
    }
}

#[test]
fn every_command_that_starts_ranks_can_be_traced_and_plan_cannot() {
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32));
    for (command, name) in [
        ("run in -o out", "forward"),
        ("bench-comm --op all-reduce --bytes 8 --seconds 0.01", "all-reduce"),
        ("doctor", "link"),
    ] {
        for backend in ["threads", "tcp"] {
            let words = format!("{command} --ranks 2 --backend {backend} --trace trace");
            sandbox.start(&words).finish().succeeded();
            let trace = Trace::read(&sandbox);
            assert!((0..2).all(|rank| !trace.of(rank, &[name]).is_empty()), "{words}");
            fs::remove_file(sandbox.path("trace")).unwrap();
        }
    }
    sandbox.start("plan --trace trace").finish().failed(2, "plan starts no ranks");
    assert_eq!(sandbox.names(), ["in", "out"]);
}

#[test]
fn a_trace_that_cannot_be_written_or_would_destroy_something_is_refused_before_the_work() {
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32));
    let before = fs::read(sandbox.path("in")).unwrap();
    fs::create_dir(sandbox.path("folder")).unwrap();
    for (trace, text) in [
        ("./in", "--trace ./in is the input file"),
        ("folder/../out", "--trace folder/../out is the --output file"),
        ("folder", "--trace folder is not a regular file"),
        ("missing/trace", "cannot write missing/trace"),
    ] {
        for backend in ["threads", "tcp"] {
            sandbox.run(&format!("--ranks 2 --backend {backend} --trace {trace}")).failed(2, text);
        }
    }
    assert_eq!(fs::read(sandbox.path("in")).unwrap(), before);
    assert_eq!(sandbox.names(), ["folder", "in"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_trace_with_no_room_leaves_the_old_file() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("trace"), "old").unwrap();
    let capped = ["sh", "-c", "ulimit -f 8 && exec \"$0\" \"$@\""];
    let done = sandbox.start_under(&capped, "bench --tokens 8 --repeat 99 --trace trace").finish();
    assert!(done.code == Some(1) && done.stderr.contains("cannot write trace"), "{done:?}");
    assert_eq!(fs::read(sandbox.path("trace")).unwrap(), b"old");
}

#[test]
fn a_job_that_fails_still_leaves_what_the_process_of_rank_0_recorded() {
    let (sandbox, mut tensors) = (Sandbox::new(), qkv(F32));
    tensors[2].1.values[0] = f64::NAN;
    sandbox.save(&tensors);
    for (backend, rows) in [("threads", 2), ("tcp", 1)] {
        let done = sandbox.run(&format!("--check --ranks 2 --backend {backend} --trace trace"));
        assert_eq!(done.stderr.contains("only rank 0's events"), rows == 1, "{done:?}");
        done.failed(1, "the check failed");
        let trace = Trace::read(&sandbox);
        assert_eq!((trace.rows.len(), trace.of(0, &["forward"]).len()), (rows, 1));
    }
}

#[test]
fn events_past_the_limit_are_left_out_with_a_warning() {
    let sandbox = Sandbox::new();
    let words = "bench --tokens 1 --heads 1 --head-dim 1 --threads 1 --repeat 25000 --trace trace";
    let done = sandbox.start(words).finish().succeeded();
    assert!(done.stderr.contains("a trace holds 100000 events of each rank"), "{done:?}");
    let text = fs::read_to_string(sandbox.path("trace")).unwrap();
    assert_eq!(text.matches(r#""ph":"X""#).count(), 100_000);
    assert!(text.contains("later events are left out"));
}
