use std::fs;

use burn::tensor::{Device, Tensor, TensorData};
use clap::Parser;
use indicatif::ProgressBar;
use ring_attention::{RingAttention, comm_core::conformance::on_each_rank};
use serde_json::{Value, json};

use super::tiny::{LETTERS, Tiny};
use crate::{flags::Program, job::Job, model::sum_of_rows};

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

fn load(tiny: &Tiny) -> Job {
    let (text, model) = (tiny.path("text"), tiny.path(""));
    let words = ["llama".into(), "score".into(), text, "--model".into(), model];
    Job::load(&Program::parse_from(words), false).unwrap()
}

/// The logits at every position, from one rank with no cache.
fn all_logits(job: &Job, ids: &[u32]) -> Vec<Vec<f64>> {
    let ring = RingAttention::builder().build_local(1).unwrap().remove(0);
    let attention = ring.prepare(job.config.sequence(ids.len())).unwrap();
    let hidden = job.model.forward(job.tensor(ids), &attention, &ProgressBar::hidden()).unwrap();
    let logits: Vec<f64> = job.model.logits(hidden).into_data().iter().collect();
    logits.chunks(job.config.vocab_size).map(Vec::from).collect()
}

fn windowed() -> Tiny {
    Tiny::new().with(json!({"model_type": "mistral", "sliding_window": 5}))
}

#[test]
fn unlikely_words_count_beside_a_likely_one() {
    let mut row = vec![3e-8_f32; 49_152];
    row[0] = 1.0;
    let expected: f64 = row.iter().copied().map(f64::from).sum();
    let row = Tensor::from_data(TensorData::new(row, [1, 49_152]), &Device::flex());
    let sum = sum_of_rows(row).into_scalar::<f64>();
    assert!((sum - expected).abs() < 2e-5, "{sum} is not {expected}");
}

#[test]
fn the_score_is_the_mean_loss_of_the_first_tokens_on_any_ranks() {
    for tiny in [Tiny::new(), windowed()] {
        let job = load(&tiny);
        // With 2 tokens, one of three ranks has none. With 600, only a lone rank's MLP works in pieces.
        for tokens in [2, 600] {
            let rows = all_logits(&job, &job.texts[0][..tokens]);
            let losses = rows.iter().zip(&job.texts[0][1..tokens]).map(|(row, &label)| {
                row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[label as usize]
            });
            let expected = losses.sum::<f64>() / (tokens - 1) as f64;
            for ranks in 1..=3 {
                let report = tiny.run(&format!("score @text --tokens {tokens} --ranks {ranks}"));
                assert_eq!(report["tokens"], tokens);
                assert!((report["loss"].as_f64().unwrap() - expected).abs() < 1e-5, "{report}");
            }
        }
    }
}

#[test]
fn the_cache_gives_the_tokens_that_running_the_whole_text_again_does() {
    for (tiny, prompt) in [(Tiny::new(), 1), (Tiny::new(), 30), (windowed(), 30)] {
        let job = load(&tiny);
        let mut ids = job.texts[0][..prompt].to_vec();
        for _ in 0..8 {
            let row = all_logits(&job, &ids).pop().unwrap();
            ids.push((0..).zip(row).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0);
        }
        let new = &ids[prompt..];
        let text: String = new.iter().filter_map(|&id| LETTERS.chars().nth(id as usize)).collect();
        for ranks in 1..=3 {
            let report = tiny
                .run(&format!("generate @text --tokens {prompt} --new-tokens 8 --ranks {ranks}"));
            assert_eq!((&report["ids"], &report["text"]), (&json!(new), &json!(text)));
        }
    }
}

#[test]
fn generating_stops_after_an_end_of_text_token() {
    let line = "generate @text --tokens 30 --new-tokens 8 --ranks 2";
    let all = Tiny::new().run(line)["ids"].as_array().unwrap().clone();
    let later = all.iter().position(|id| *id != all[0]).unwrap();
    assert!(later < 7);

    let tiny = Tiny::new().with(json!({"eos_token_id": all[0]}));
    assert_eq!(tiny.run(line)["ids"], json!(all[..1]));
    tiny.write("generation_config.json", json!({"eos_token_id": [999, all[later]]}).to_string());
    assert_eq!(tiny.run(line)["ids"], json!(all[..=later]));
}

#[test]
fn finetuning_lowers_the_loss_alike_on_any_ranks_and_saves_what_it_reached() {
    for tokens in [2, 150] {
        let tiny = Tiny::new();
        let train = |ranks: usize, steps: usize| {
            let line = format!(
                "finetune @text --tokens {tokens} --steps {steps} --learning-rate 0.003 \
                 --ranks {ranks} --output @tuned/{ranks}"
            );
            numbers(&tiny.run(&line)["losses"])
        };
        let expected = train(1, 4);
        assert!(expected.is_sorted_by(|earlier, later| earlier > later), "{expected:?}");
        for ranks in [2, 3] {
            let mut losses = train(ranks, 3);
            losses.push(tiny.loss(&format!("--tokens {tokens} --model @tuned/{ranks}")));
            let close = losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(close, "{losses:?} against {expected:?}");
        }
    }
}

#[test]
fn finetuning_replaces_nothing_and_leaves_nothing_if_it_fails() {
    let tiny = Tiny::new();
    let line = "finetune @text --tokens 9 --steps 1 --ranks 2";
    tiny.refuses(&format!("{line} --output @"), "exists");
    tiny.refuses(&format!("{line} --output @text/model"), "cannot write");

    let error = tiny.try_run(&format!("{line} --output @out/model --learning-rate 1e300"));
    assert!(format!("{:#}", error.unwrap_err()).contains("no longer finite"));
    assert_eq!(fs::read_dir(tiny.path("out")).unwrap().count(), 0);
}

#[test]
fn ranks_that_have_read_different_files_get_an_error() {
    let [text, weights] = [(); 2].map(|()| Tiny::new());
    text.write("text", fs::read_to_string(text.path("text")).unwrap().replace("fox", "cat"));
    let mut bytes = fs::read(weights.path("model.safetensors")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    weights.write("model.safetensors", bytes);

    for (other, same) in [(Tiny::new(), true), (text, false), (weights, false), (windowed(), false)]
    {
        let rings = RingAttention::builder().build_local(2).unwrap();
        let ranks = rings.into_iter().zip([load(&Tiny::new()), load(&other)]).collect();
        assert_eq!(on_each_rank(ranks, |(ring, job)| job.agree(&ring).is_ok()), [same; 2]);
    }
}
