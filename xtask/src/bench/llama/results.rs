//! Whether the example's losses, tokens and saved weights are those of `transformers`.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::side::{Sides, Transformers, number};

const NEW_TOKENS: usize = 32;
const STEPS: usize = 3;

pub(super) struct Job {
    /// To score, and to continue.
    pub(super) tokens: usize,
    /// The tokens to fine-tune on.
    pub(super) trained: usize,
    pub(super) rate: f64,
    /// For any loss.
    pub(super) tolerance: f64,
}

pub(super) fn compare(
    sides: &Sides,
    peer: &mut Transformers,
    model: &Path,
    &Job { tokens, trained, rate, tolerance }: &Job,
    scratch: &Path,
) -> Result<()> {
    println!("\n{}\n", model.file_name().unwrap_or_default().display());
    println!("| Job | Ranks | Ours | transformers | Agree |\n| --- | --- | --- | --- | --- |");
    let mut all_agree = true;
    let mut row = |job: &str, ranks: &str, [ours, theirs]: [String; 2], agree: bool| {
        println!("| {job} | {ranks} | {ours} | {theirs} | {} |", if agree { "yes" } else { "NO" });
        all_agree &= agree;
    };
    let close = |a: &f64, b: &f64| (a - b).abs() <= tolerance;
    let jobs = ["1", "2 --backend shm", "3"].map(|flags| (&flags[..1], format!("--ranks {flags}")));

    let expected = number(&peer.call("score", model, json!({"tokens": tokens}))?, "loss")?;
    for (ranks, flags) in &jobs {
        let report = sides.ours(model, &format!("score --tokens {tokens} {flags}"), None)?;
        let loss = number(&report, "loss")?;
        let agree = report["tokens"] == tokens && close(&loss, &expected);
        row(&format!("loss on {tokens} tokens"), ranks, [[loss], [expected]].map(show), agree);
    }

    let expected = peer.call("generate", model, json!({"tokens": tokens, "new": NEW_TOKENS}))?;
    for (ranks, flags) in &jobs {
        let words = format!("generate --tokens {tokens} --new-tokens {NEW_TOKENS} {flags}");
        let report = sides.ours(model, &words, None)?;
        let agree = ["ids", "text"].iter().all(|&field| report[field] == expected[field]);
        let count = |report: &Value| format!("{} tokens", numbers(&report["ids"]).len());
        row("greedy tokens after those", ranks, [&report, &expected].map(count), agree);
    }

    // The loss of the saved model is the one that a further step would start from.
    let options = json!({"tokens": trained, "steps": STEPS + 1, "rate": rate});
    let expected = numbers(&peer.call("finetune", model, options)?["losses"]);
    for (ranks, flags) in &jobs[..2] {
        let words = format!("finetune --tokens {trained} --steps {STEPS} --learning-rate {rate}");
        let saved = scratch.join(format!("tuned-{ranks}"));
        let report = sides.ours(model, &format!("{words} {flags}"), Some(&saved))?;
        let ours = sides.ours(&saved, &format!("score --tokens {trained}"), None)?;
        let theirs = peer.call("score", &saved, json!({"tokens": trained}))?;
        let (ours, theirs) = (number(&ours, "loss")?, number(&theirs, "loss")?);

        let losses = [numbers(&report["losses"]), vec![ours]].concat();
        let agree = losses.len() == expected.len()
            && losses.is_sorted_by(|earlier, later| earlier > later)
            && losses.iter().zip(&expected).all(|(a, b)| close(a, b));
        row(&format!("fine-tuning on {trained}"), ranks, [&losses, &expected].map(show), agree);
        row("loss of our saved model", ranks, [[ours], [theirs]].map(show), close(&ours, &theirs));
    }
    ensure!(all_agree, "the example and transformers disagree");
    Ok(())
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().into_iter().flatten().filter_map(Value::as_f64).collect()
}

fn show(losses: impl AsRef<[f64]>) -> String {
    losses.as_ref().iter().map(|loss| format!("{loss:.6}")).collect::<Vec<_>>().join(", ")
}
