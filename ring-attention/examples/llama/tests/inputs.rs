use std::fs;

use serde_json::json;

use super::tiny::Tiny;

const SCORE: &str = "score @text --ranks 2";

#[test]
fn a_text_scores_alike_however_it_was_saved() {
    let tiny = Tiny::new();
    let expected = tiny.loss("");
    let text = fs::read_to_string(tiny.path("text")).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &utf16, text.replace('\n', "\r").as_bytes()] {
        tiny.write("text", bytes);
        assert_eq!(tiny.loss(""), expected);
    }
}

#[test]
fn a_short_text_is_taken_whole_and_a_long_one_from_its_start() {
    let tiny = Tiny::new();
    tiny.write("text", "café");
    assert_eq!(tiny.run("score @text --tokens 100")["tokens"], 4);
    let expected = tiny.loss("");
    // The tokenizer drops the euro signs, so the first cut is too early, and within a character.
    tiny.write("text", format!("c{}afé{}", "€".repeat(5000), "x".repeat(50_000)));
    assert_eq!(tiny.loss("--tokens 4"), expected);
}

#[test]
fn a_text_starts_with_the_token_that_its_tokenizer_puts_there() {
    let tiny = Tiny::new();
    tiny.write("text", "zcafé");
    let with_z = tiny.loss("");
    tiny.write("text", "café");
    let bare = tiny.loss("");

    let tokenizer = fs::read(tiny.path("tokenizer.json")).unwrap();
    let mut tokenizer: serde_json::Value = serde_json::from_slice(&tokenizer).unwrap();
    let template = json!([
        {"SpecialToken": {"id": "z", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}},
    ]);
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": template, "pair": template,
        "special_tokens": {"z": {"id": "z", "ids": [25], "tokens": ["z"]}},
    });
    tiny.write("tokenizer.json", tokenizer.to_string());
    assert_eq!([tiny.loss(""), tiny.loss("--no-special-tokens")], [with_z, bare]);
}

#[test]
fn what_is_no_text_is_refused() {
    let tiny = Tiny::new();
    tiny.refuses("score @missing", "cannot read");
    for (bytes, words) in [
        (&b""[..], "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"a", "2 or more tokens"),
        (b"caf\xe9", "not UTF-8"),
        (b"a\0b\0", "not UTF-8"),
    ] {
        tiny.write("text", bytes);
        tiny.refuses(SCORE, words);
    }
}

#[test]
fn other_models_are_refused_by_name() {
    for (changes, words) in [
        (json!({"model_type": "gpt2", "hidden_size": null}), "\"gpt2\" is not supported"),
        (json!({"architectures": ["LlamaForTokenClassification"]}), "ForTokenClassification"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "\"dynamic\""),
        (json!({"rope_parameters": {"rope_type": "yarn"}}), "\"yarn\""),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "original_max_position_embeddings"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"hidden_act": "gelu"}), "\"gelu\""),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"model_type": "qwen2", "use_sliding_window": true}), "use_sliding_window"),
        (json!({"model_type": "mistral", "sliding_window": 0}), "sliding_window is 0"),
        (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json!({"num_key_value_heads": 3}), "3 heads"),
        (json!({"head_dim": 1u64 << 40}), "head size"),
        (json!({"vocab_size": 5}), "vocab_size is 5"),
        (json!({"intermediate_size": 32}), "gate_proj.weight has shape [24, 16]"),
        (json!({"num_hidden_layers": 1}), "model.layers.1."),
        (json!({"tie_word_embeddings": false}), "no lm_head.weight"),
    ] {
        Tiny::new().with(changes).refuses(SCORE, words);
    }
    Tiny::new().refuses("score @text --model @missing", "neither a folder");
}

#[test]
fn broken_weights_are_called_so() {
    let tiny = Tiny::new();
    let whole = fs::read(tiny.path("model.safetensors")).unwrap();
    for (bytes, words) in [
        (&b""[..], "empty"),
        (&whole[..100], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ] {
        tiny.write("model.safetensors", bytes);
        tiny.refuses(SCORE, words);
    }
}

#[test]
fn weights_may_lie_in_several_files() {
    let tiny = Tiny::new();
    let expected = tiny.loss("");
    fs::remove_file(tiny.path("model.safetensors")).unwrap();
    tiny.refuses(SCORE, "has neither model.safetensors nor");

    let index = json!({"weight_map": {"model.norm.weight": "a", "model.embed_tokens.weight": "b"}});
    tiny.write("model.safetensors.index.json", index.to_string());
    tiny.write_weights("a", |name| name.contains("norm"));
    tiny.refuses(SCORE, "has no b");
    tiny.write_weights("b", |name| !name.contains("norm"));
    assert_eq!(tiny.loss(""), expected);
}
