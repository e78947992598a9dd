//! The rotary embedding that a `config.json` asks for.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The radians per token of each pair of a head's columns.
pub(crate) fn frequencies(config: &Value, head_dim: usize) -> Result<Vec<f64>> {
    // `transformers` 4 writes `rope_scaling`, with `rope_theta` outside it; 5 writes `rope_parameters`.
    let old = &config["rope_scaling"];
    let rope = if old.is_null() { &config["rope_parameters"] } else { old };
    ensure!(rope.is_null() || rope.is_object(), "the rotary scaling {rope} is not supported");
    let number = |name: &str, default: Option<f64>| {
        let given = [&rope[name], &config[name]].into_iter().find(|value| !value.is_null());
        let value = given.map_or(default, Value::as_f64).filter(|value| *value > 0.0);
        value.with_context(|| format!("the rotary embedding needs a {name} above 0"))
    };
    let part = number("partial_rotary_factor", Some(1.0))?;
    ensure!(part == 1.0, "a partial_rotary_factor of {part} is not supported");

    let base = number("rope_theta", Some(10_000.0))?;
    let plain = (0..head_dim / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_dim as f64));
    let kind = rope.get("rope_type").or(rope.get("type"));
    Ok(match kind.map_or("default".into(), Value::to_string).trim_matches('"') {
        "default" => plain.collect(),
        "linear" => {
            let factor = number("factor", None)?;
            plain.map(|frequency| frequency / factor).collect()
        }
        // Pairs that turn often within the original context stay as they are, those that turn seldom
        // slow down by the factor, and the ones between get a mixture.
        "llama3" => {
            let context = number("original_max_position_embeddings", None)?;
            let factor = number("factor", None)?;
            let (seldom, often) =
                (number("low_freq_factor", None)?, number("high_freq_factor", None)?);
            ensure!(seldom <= often, "low_freq_factor is above high_freq_factor");
            let scale = |frequency: f64| {
                let kept =
                    ((context * frequency / TAU - seldom) / (often - seldom)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            plain.map(scale).collect()
        }
        other => bail!("the rotary scaling \"{other}\" is not supported, only linear and llama3"),
    })
}
