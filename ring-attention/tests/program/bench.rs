use serde_json::Value;

use crate::sandbox::Sandbox;

fn bench(flags: &str) -> Value {
    let words = format!("bench --json --repeat 2 --heads 4 --kv-heads 2 --head-dim 8 {flags}");
    serde_json::from_str(&Sandbox::new().start(&words).finish().succeeded().stdout).unwrap()
}

#[test]
fn the_report_says_what_ran_and_counts_pairs_and_bytes() {
    for backend in ["threads", "tcp"] {
        let flags = "--tokens 90 --causal --dtype bf16 --ranks 3 --layout contiguous --strategy ring --backend";
        let report = bench(&format!("{flags} {backend}"));
        assert_eq!(report["flops"], 90 * 91 / 2 * 4 * 2 * (8 + 8));
        // Three shards of 30 keys and values travel: rank 0's twice, and rank 1's once.
        assert_eq!(report["bytes_sent"], 3 * 30 * 2 * (8 + 8) * 2);
        let names = ["backend", "layout", "strategy"].map(|field| report[field].as_str().unwrap());
        assert_eq!(names, [backend, "contiguous", "ring"]);
        assert!(
            ["amx", "avx512-bf16", "avx512", "avx2", "neon", "scalar"]
                .contains(&report["kernel"].as_str().unwrap())
        );
        assert!((1e-6..1e-2).contains(&report["max_error"].as_f64().unwrap()), "{report}");
        assert!(report["seconds"].as_f64() > Some(0.0) && report["wait_seconds"].is_f64());
        assert_eq!(report["peak_rss_bytes"].as_u64() > Some(1 << 20), cfg!(target_os = "linux"));
    }
}

#[test]
fn documents_and_decoding_steps_have_their_own_pairs() {
    for (flags, pairs) in [
        ("--tokens 60 --documents 3", 3 * 20 * 20),
        ("--document-lengths 10,0,30 --batch 2", 2 * (10 * 10 + 30 * 30)),
        ("--tokens 500 --queries 1 --causal --ranks 2", 500),
    ] {
        assert_eq!(bench(flags)["flops"], pairs * 4 * 2 * (8 + 8), "{flags}");
    }
}

#[test]
fn the_backward_pass_sends_keys_again_and_their_gradients_in_f32() {
    let report = bench(
        "--tokens 60 --dtype f16 --ranks 2 --strategy ring --backward --alibi --sinks --softcap 9",
    );
    assert_eq!(report["flops"], 60 * 60 * 4 * 7 * (8 + 8));
    assert_eq!(report["bytes_sent"], 60 * 2 * (8 + 8) * (2 + 2 + 4));
}

#[test]
fn the_baseline_is_burn_on_the_same_job() {
    for flags in ["", "--causal --backward", "--causal --queries 7 --softcap 2 --scale 0.5"] {
        let report = bench(&format!("--tokens 60 --baseline {flags}"));
        assert_eq!(report["kernel"], "burn");
        assert!((1e-9..1e-5).contains(&report["max_error"].as_f64().unwrap()), "{flags}: {report}");
    }
}

#[test]
fn impossible_sizes_are_refused() {
    for (flags, text) in [
        ("--kv-heads 3", "does not divide"),
        ("--ranks 2 --strategy pass-q --backward", "pass-q strategy is for inference"),
        ("--baseline --sinks", "does not take --sinks"),
        ("--baseline --backward --tokens 100000", "of memory"),
        ("--head-dim 0", "head size of 0"),
        ("--tokens 99999999999", "past the limit"),
        ("--tokens 10 --document-lengths 6,6", "past the 10"),
    ] {
        Sandbox::new().start(&format!("bench {flags}")).finish().failed(2, text);
    }
}

#[test]
fn the_order_of_the_axes_in_memory_changes_no_result() {
    for flags in [
        "--causal",
        "--backward --dtype bf16 --dropout 0.2 --sinks --alibi",
        "--backward --ranks 3 --strategy ring --causal",
        "--backward --ranks 2 --strategy all-gather --dtype f16",
        "--backward --ranks 4 --strategy ulysses",
        "--queries 1 --ranks 2 --strategy pass-q",
        "--backward --baseline",
    ] {
        let [bhsd, bshd] = ["bhsd", "bshd"]
            .map(|dims| bench(&format!("--batch 2 --tokens 50 {flags} --dims {dims}")));
        for field in ["max_error", "flops", "bytes_sent"] {
            assert_eq!(bhsd[field], bshd[field], "{field} of {flags}");
        }
    }
    Sandbox::new().start("bench --dims thd").finish().failed(2, "possible values: bhsd, bshd");
}

#[test]
fn each_rank_reports_where_the_time_of_its_call_went() {
    for flags in ["--ranks 3 --backend threads", "--ranks 3 --backend tcp", "--baseline"] {
        let report = bench(&format!("--tokens 90 {flags}"));
        let ranks = report["rank_times"].as_array().unwrap();
        assert_eq!(ranks.len(), report["ranks"]);
        for rank in ranks {
            let [call, compute, wait] = ["seconds", "compute_seconds", "wait_seconds"]
                .map(|field| rank[field].as_f64().unwrap());
            assert!(compute > 0.0 && wait >= 0.0 && compute + wait <= call + 1e-9, "{report}");
        }
        assert!(ranks[0]["seconds"].as_f64() <= report["seconds"].as_f64(), "{report}");
    }
}

#[test]
fn the_table_of_times_lists_few_ranks_and_sums_up_many() {
    for (ranks, rows) in [(2, &["rank", "0", "1"][..]), (17, &["rank", "least", "mean", "most"])] {
        let words = format!("bench --tokens 40 --repeat 1 --threads 1 --ranks {ranks}");
        let stdout = Sandbox::new().start(&words).finish().succeeded().stdout;
        let table = stdout.split_once("\n\n").unwrap().1.lines();
        assert_eq!(
            table.filter_map(|line| line.split_whitespace().next()).collect::<Vec<_>>(),
            rows
        );
    }
}
