//! A folder with a tiny model and a text.

use std::{fs, path::PathBuf};

use anyhow::Result;
use clap::Parser;
use ring_attention::comm_core::conformance::on_each_rank;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{flags::Program, report::BadInput};

/// Each is a token.
pub(super) const LETTERS: &str = "abcdefghijklmnopqrstuvwxyz é\n";

pub(super) struct Tiny(TempDir);

impl Tiny {
    pub(super) fn new() -> Self {
        let tiny = Self(TempDir::new().unwrap());
        let config = json!({
            "model_type": "llama", "vocab_size": LETTERS.chars().count(), "hidden_size": 16,
            "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "tie_word_embeddings": true, "rope_theta": 100,
        });
        tiny.write("config.json", config.to_string());
        let vocab: Map<_, _> =
            LETTERS.chars().zip(0..).map(|(letter, id)| (letter.into(), id.into())).collect();
        // The truncation must be ignored.
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []}, "decoder": {"type": "Fuse"},
            "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        });
        tiny.write("tokenizer.json", tokenizer.to_string());
        tiny.write_weights("model.safetensors", |_| true);
        tiny.write("text", "the quick brown fox\njumps over the lazy dog in a café\n".repeat(12));
        tiny
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(super) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Changes these fields of `config.json`.
    pub(super) fn with(self, changes: Value) -> Self {
        let config = fs::read(self.path("config.json")).unwrap();
        let mut config: Map<_, _> = serde_json::from_slice(&config).unwrap();
        config.extend(changes.as_object().unwrap().clone());
        self.write("config.json", Value::from(config).to_string());
        self
    }

    /// Writes those of the model's tensors whose names are `wanted`.
    pub(super) fn write_weights(&self, file: &str, wanted: impl Fn(&str) -> bool) {
        let words = LETTERS.chars().count();
        let mut shapes = vec![("embed_tokens".into(), vec![words, 16]), ("norm".into(), vec![16])];
        for layer in 0..2 {
            let parts: [(_, &[usize]); 9] = [
                ("input_layernorm", &[16]),
                ("post_attention_layernorm", &[16]),
                ("self_attn.q_proj", &[16, 16]),
                ("self_attn.k_proj", &[8, 16]),
                ("self_attn.v_proj", &[8, 16]),
                ("self_attn.o_proj", &[16, 16]),
                ("mlp.gate_proj", &[24, 16]),
                ("mlp.up_proj", &[24, 16]),
                ("mlp.down_proj", &[16, 24]),
            ];
            let name = |part| format!("layers.{layer}.{part}");
            shapes.extend(parts.map(|(part, shape)| (name(part), shape.to_vec())));
        }
        let mut noise = (0u32..).map(|index| (f64::from(index).powi(2) * 0.37).sin() as f32);
        let with_values = |(name, shape): (String, Vec<usize>)| {
            let values: Vec<_> = noise.by_ref().take(shape.iter().product()).collect();
            (format!("model.{name}.weight"), shape, values)
        };
        let tensors: Vec<_> = shapes.into_iter().map(with_values).collect();
        let views =
            tensors.iter().filter(|(name, ..)| wanted(name)).map(|(name, shape, values)| {
                (
                    name,
                    TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))
                        .unwrap(),
                )
            });
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    /// Runs a command line under a watchdog, with this model unless it names another. A word that
    /// starts with `@` is a path in the folder.
    pub(super) fn try_run(&self, line: &str) -> Result<Value> {
        let model = if line.contains("--model") { "" } else { "--model @" };
        let line = format!("llama {line} {model} --threads 1");
        let words = line.split_whitespace().map(|word| match word.strip_prefix('@') {
            Some(name) => self.path(name),
            None => word.into(),
        });
        let run = |program| crate::run(&program).map(|report| report.unwrap().json);
        on_each_rank(vec![Program::try_parse_from(words).unwrap()], run).remove(0)
    }

    pub(super) fn run(&self, line: &str) -> Value {
        self.try_run(line).unwrap()
    }

    pub(super) fn loss(&self, flags: &str) -> f64 {
        self.run(&format!("score @text {flags}"))["loss"].as_f64().unwrap()
    }

    #[track_caller]
    pub(super) fn refuses(&self, line: &str, words: &str) {
        let error = self.try_run(line).unwrap_err();
        assert!(error.is::<BadInput>() && format!("{error:#}").contains(words), "{error:#}");
    }
}
