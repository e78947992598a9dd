"""Which models can be split.

A rank runs the layers on some of the tokens, which is right only if nothing but attention looks at
other tokens, or at a token's index. No interface of a model promises that. So the types below are
those that the tests compare with one process, and any other is refused.
"""

from torch import nn
from transformers import PreTrainedModel

MODEL_TYPES = frozenset({
    "apertus", "arcee", "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "ernie4_5", "exaone4", "gemma",
    "gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neox",
    "gpt_oss", "granite", "granitemoe", "llama", "llama4_text", "minimax_m2", "ministral", "ministral3",
    "mistral", "mixtral", "nemotron", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2",
    "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3", "starcoder2",
})  # fmt: skip

_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_MIXERS = (nn.Conv1d, nn.Conv2d, nn.RNNBase)


def check(model: nn.Module, assume_tokenwise: bool) -> PreTrainedModel:
    if not isinstance(model, PreTrainedModel):
        raise ValueError(
            f"model is of type {type(model).__name__}, not a model of transformers: call parallelize before "
            "you wrap it, or use Ring.prepare in a model of your own"
        )
    if reason := _objection(model, assume_tokenwise):
        raise ValueError(f"{type(model).__name__} cannot be split over a ring: {reason}")
    return model


def base_of(model: PreTrainedModel) -> nn.Module:
    """The model without its head."""
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


def _objection(model: PreTrainedModel, assume_tokenwise: bool) -> str | None:
    config, backbone = model.config, base_of(model)
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return "it has an encoder; if it holds a language model, load that alone"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"its layers of type {', '.join(sorted(others))} mix tokens outside plain attention"
    for name, module in model.named_modules():
        if isinstance(module, _MIXERS):
            return f"its {type(module).__name__} {name} mixes tokens outside attention"
    if not model.is_backend_compatible():
        return "it does not use the attention interface of transformers"
    if (backbone is not model) != model.can_generate():
        return "its head is not that of a causal language model"
    is_known = config.model_type in MODEL_TYPES and type(backbone).__module__.startswith(
        "transformers.models."
    )
    if not is_known and not assume_tokenwise:
        return (
            f"it is not known whether this {config.model_type!r} model mixes tokens outside attention. If "
            "you know that it does not, pass assume_tokenwise=True"
        )
    return None
