use serde_json::Value;

use crate::sandbox::Sandbox;

fn json(words: &str) -> Value {
    let finished = Sandbox::new().start(&format!("{words} --json")).finish().succeeded();
    serde_json::from_str(&finished.stdout).unwrap()
}

fn total(plan: &Value, field: &str) -> u64 {
    plan["ranks"].as_array().unwrap().iter().map(|rank| rank[field].as_u64().unwrap()).sum()
}

#[test]
fn a_plan_says_what_bench_then_does() {
    let job = "--heads 6 --kv-heads 2 --head-dim 8 --dtype bf16 --batch 2 --causal --repeat 1";
    for flags in [
        "--ranks 3 --tokens 300 --backward",
        "--ranks 3 --tokens 3000 --queries 1",
        "--ranks 4 --document-lengths 200,9,0,50,3 --layout balanced --strategy all-gather",
        "--ranks 5 --tokens 99 --strategy ulysses --backward",
        "--ranks 4 --tokens 99 --window-left 20 --strategy hybrid --backward --backend tcp",
        "--ranks 3 --tokens 99 --strategy pass-q --backend tcp",
    ] {
        let [plan, bench] =
            ["plan", "bench"].map(|command| json(&format!("{command} {job} {flags}")));
        for field in ["layout", "strategy"] {
            assert!(
                plan[field] == bench[field] && plan[field] != "auto",
                "{flags}: {plan} {bench}"
            );
        }
        assert_eq!(bench["bytes_sent"], total(&plan, "bytes_sent"), "{flags}");
        let per_pair = if flags.contains("backward") { 7 } else { 2 } * (8 + 8);
        assert_eq!(bench["flops"], total(&plan, "pairs") * per_pair, "{flags}");
    }
}

#[test]
fn the_prediction_follows_the_rates() {
    let seconds = |flags: &str| {
        let plan = json(&format!("plan --tokens 65536 --ranks 4 --strategy ring {flags}"));
        plan["seconds"].as_f64().unwrap()
    };
    let compute = 65536.0 * 65536.0 * 8.0 * 2.0 * (64.0 + 64.0) / 4.0 / 50e9;
    assert!((1.0..1.05).contains(&(seconds("--gflops 50") / compute)));
    let transfer = 3.0 * 16384.0 * 8.0 * (64.0 + 64.0) * 32.0 / 1e9;
    assert!((1.0..1.05).contains(&(seconds("--gflops 1e6 --link-gbps 1") / transfer)));
    assert!(seconds("--gflops 1e6 --link-gbps 1 --ranks-per-host 4") < transfer / 10.0);
}

#[test]
fn it_prints_a_table_and_draws_a_picture() {
    let sandbox = Sandbox::new();
    let words =
        "plan --tokens 4096 --causal --ranks 2 --layout contiguous --strategy ring --svg a.svg";
    let table = sandbox.start(words).finish().succeeded().stdout;
    assert!(
        ["contiguous layout", "0.500", "1.500", "8.0 MiB"].iter().all(|x| table.contains(x)),
        "{table}"
    );
    let picture = std::fs::read_to_string(sandbox.path("a.svg")).unwrap();
    assert!(
        picture.starts_with("<svg") && picture.ends_with("</svg>\n") && picture.contains("rank 1")
    );

    let many = sandbox.start("plan --ranks 100").finish().succeeded().stdout;
    assert!(many.lines().count() < 10 && many.contains("most"), "{many}");
    sandbox.start("plan --svg missing/a.svg").finish().failed(2, "cannot write missing/a.svg");
    sandbox.start("plan --gflops 0").finish().failed(2, "--gflops");
    sandbox.start("plan --strategy pass-q --backward").finish().failed(2, "no gradients");
}
