//! `config.json`, as `transformers` writes it.

use anyhow::{Context, Result, bail, ensure};
use ring_attention::{CacheConfig, Dimensions, SelfAttentionConfig, Sequence, Workload};
use serde::Deserialize;
use serde_json::Value;

use crate::{rotary, source::Source};

/// Each `model_type` that is supported, with its class. They differ only in biases and the window.
const FAMILY: [(&str, &str); 3] = [
    ("llama", "LlamaForCausalLM"),
    ("mistral", "MistralForCausalLM"),
    ("qwen2", "Qwen2ForCausalLM"),
];

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(crate) max_position_embeddings: Option<usize>,
    #[serde(default = "default_epsilon")]
    pub(crate) rms_norm_eps: f64,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    #[serde(default)]
    eos_token_id: Value,
    /// How far back a query sees, if not to the start.
    #[serde(skip)]
    window: Option<usize>,
    #[serde(skip)]
    frequencies: Vec<f64>,
}

fn default_epsilon() -> f64 {
    1e-6
}

impl Config {
    pub(crate) fn read(source: &Source) -> Result<Self> {
        let json = source.json("config.json")?;
        Self::parse(&json).with_context(|| format!("cannot run the model {source}"))
    }

    fn parse(json: &Value) -> Result<Self> {
        refuse_others(json)?;
        let mut config = Self::deserialize(json).context("config.json is not valid")?;
        for (name, size) in [
            ("vocab_size", config.vocab_size),
            ("hidden_size", config.hidden_size),
            ("intermediate_size", config.intermediate_size),
            ("num_hidden_layers", config.num_hidden_layers),
            ("num_attention_heads", config.num_attention_heads),
        ] {
            ensure!(size > 0, "{name} is 0");
        }
        let heads = |count| [1, count, 1, config.head_dim()];
        let (q, kv) = (heads(config.num_attention_heads), heads(config.kv_heads()));
        Dimensions::new(q, kv, kv)?;
        config.frequencies = rotary::frequencies(json, config.head_dim())?;
        if json["model_type"] == "mistral" {
            // `transformers` counts the query's own token, and has a window unless it is null.
            config.window = match json.get("sliding_window") {
                None => Some(4095),
                Some(Value::Null) => None,
                Some(size) => {
                    let distance = size.as_u64().and_then(|size| size.checked_sub(1));
                    Some(distance.with_context(|| format!("sliding_window is {size}"))? as usize)
                }
            };
        }
        Ok(config)
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(crate) fn attention(&self) -> SelfAttentionConfig {
        SelfAttentionConfig::new(self.hidden_size, self.num_attention_heads)
            .kv_heads(self.kv_heads())
            .head_dim(self.head_dim())
            .rotary_frequencies(self.frequencies.clone())
    }

    pub(crate) fn sequence(&self, tokens: usize) -> Sequence {
        let calls = Workload::new(self.num_attention_heads, self.head_dim());
        let sequence = Sequence::new(tokens).causal().workload(calls.kv_heads(self.kv_heads()));
        self.window.into_iter().fold(sequence, Sequence::window)
    }

    pub(crate) fn cache(&self) -> CacheConfig {
        self.window.into_iter().fold(CacheConfig::new(self.num_hidden_layers), CacheConfig::window)
    }

    /// The tokens that end a text. Those of `generation_config.json` come first.
    pub(crate) fn end_tokens(&self, source: &Source) -> Result<Vec<u32>> {
        const FILE: &str = "generation_config.json";
        let own = if source.find(FILE)?.is_some() { source.json(FILE)? } else { Value::Null };
        let ids = match own.get("eos_token_id").unwrap_or(&self.eos_token_id) {
            Value::Null => Ok(Vec::new()),
            list @ Value::Array(_) => Vec::deserialize(list),
            one => u32::deserialize(one).map(|id| vec![id]),
        };
        ids.context("eos_token_id is neither a token nor a list of them")
    }
}

/// Refuses, by name, whatever would load but compute something else.
fn refuse_others(json: &Value) -> Result<()> {
    let (kind, classes) = (&json["model_type"], &json["architectures"]);
    let Some((_, class)) = FAMILY.iter().find(|(name, _)| kind == name) else {
        let class = classes[0].as_str().map(|class| format!(" ({class})")).unwrap_or_default();
        bail!("model_type {kind}{class} is not supported, only llama, mistral and qwen2");
    };
    if let Some(other) = classes.as_array().into_iter().flatten().find(|other| other != class) {
        bail!("the architecture {other} is not supported, only {class}");
    }
    let activation = &json["hidden_act"];
    ensure!(
        activation.is_null() || activation == "silu",
        "hidden_act {activation} is not supported, only silu"
    );
    if let Some(other) =
        json["layer_types"].as_array().into_iter().flatten().find(|kind| *kind != "full_attention")
    {
        bail!("the layer type {other} is not supported");
    }
    for name in ["quantization_config", "rope_interleaved", "use_sliding_window"] {
        ensure!(json[name].is_null() || json[name] == false, "{name} is not supported");
    }
    Ok(())
}
