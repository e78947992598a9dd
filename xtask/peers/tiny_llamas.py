"""Saves a tiny random model of each kind that the Llama example supports.

Its arguments are a text to train the tokenizer on, and the folder to fill.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 0,
}
# With heads of 16, some frequencies stay, some are mixed and some are divided.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
BIASES = {"attention_bias": True, "mlp_bias": True}
KINDS: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "llama3": ("llama", torch.bfloat16, {"rope_parameters": LLAMA3, "head_dim": 16}),
    "linear": ("llama", torch.float16, {"rope_parameters": LINEAR} | BIASES),
    "mistral": ("mistral", torch.float32, {"sliding_window": 20}),
    "qwen2": ("qwen2", torch.bfloat16, {"tie_word_embeddings": True}),
}


def main() -> None:
    text, folder = Path(sys.argv[1]).read_text(encoding="utf-8"), Path(sys.argv[2])
    library: Any = transformers
    tokenizer = library.Qwen2Tokenizer().train_new_from_iterator(
        [text], 300, show_progress=False
    )
    torch.manual_seed(0)
    for name, (kind, dtype, options) in KINDS.items():
        config = library.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), **SHAPE, **options
        )
        model = library.AutoModelForCausalLM.from_config(config)
        # The usual biases are 0, norms 1 and scores tiny, which would hide mistakes.
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.3 if parameter.dim() == 2 else 1)
        model.to(dtype).save_pretrained(folder / name, max_shard_size="60KB")
        tokenizer.bos_token = tokenizer.eos_token
        tokenizer.add_bos_token = name == "llama3"
        tokenizer.save_pretrained(folder / name)


if __name__ == "__main__":
    main()
