//! `RUST_LOG`.

use crate::sandbox::Sandbox;

fn stderr(words: &str) -> String {
    let words = format!("bench --json --tokens 16 --repeat 1 --ranks 2 {words}");
    let done = Sandbox::new().start(&words).finish().succeeded();
    assert_eq!(done.stdout.lines().count(), 1, "{done:?}");
    done.stderr
}

#[test]
fn spans_are_shown_only_when_they_are_asked_for() {
    for words in ["", "RUST_LOG=", "RUST_LOG=info", "RUST_LOG=other=trace", "--trace trace"] {
        assert_eq!(stderr(words), "", "{words}");
    }
}

#[test]
fn a_span_of_the_chosen_level_is_shown_with_its_rank_and_its_time() {
    for backend in ["threads", "tcp"] {
        for (value, detailed) in [("debug", false), ("warn,ring_attention_engine=trace,", true)] {
            let text = stderr(&format!("--backend {backend} RUST_LOG={value}"));
            for span in ["forward{rank=0}", "forward{rank=1}"] {
                let closes = |line: &str| line.contains(span) && line.contains("close time.busy=");
                assert!(text.lines().any(closes), "{text}");
            }
            assert_eq!(text.contains("compute{rank=1}"), detailed, "{text}");
        }
    }
}

#[test]
fn a_value_that_cannot_be_read_gives_one_warning_and_the_default() {
    let text = stderr("--backend tcp RUST_LOG=ring_attention=loud");
    assert!(text.starts_with("warning: RUST_LOG=\"ring_attention=loud\" is ignored"), "{text}");
    assert_eq!(text.lines().count(), 1, "{text}");
}
