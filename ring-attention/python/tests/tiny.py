"""Small models with random weights, and batches for them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ring_attention as ra

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Each is set in the configurations that have it.
WHERE_PRESENT = {
    "head_dim": 8,
    "num_key_value_heads": 2,
    "sliding_window": 6,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "attention_chunk_size": 7,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "intermediate_size_mlp": 40,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
OF_TYPE = {
    "cohere2": _MIXED,
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "exaone4": _MIXED,
    "gemma2": {"attn_logit_softcapping": 2.0},
    "gemma3_text": _MIXED,
    "gemma4_text": {
        # Its scores are not scaled down, so with larger weights it magnifies rounding.
        "initializer_range": 0.05,
        "num_hidden_layers": 4,
        "layer_types": 2 * _MIXED["layer_types"],
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "hidden_size_per_layer_input": 4,
        "global_head_dim": 16,
    },
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 1.0},
    "olmo3": _MIXED,
}
TOKENS = 23


def model(kind="llama", seed=0, **settings):
    defaults = AutoConfig.for_model(kind).to_dict()
    present = {name: value for name, value in WHERE_PRESENT.items() if name in defaults}
    no_dropout = {name: 0.0 for name in defaults if "dropout" in name or name.endswith("pdrop")}
    config = AutoConfig.for_model(kind, **SIZES | present | no_dropout | OF_TYPE.get(kind, {}) | settings)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def pair(ring, kind="llama", **settings):
    """The same model on one process, and split over the ring."""
    plain = model(kind, **settings)
    return plain, ra.parallelize(copy.deepcopy(plain), ring)


def tokens(seed=1, size=2):
    return torch.randint(
        2, SIZES["vocab_size"], (size, TOKENS), generator=torch.Generator().manual_seed(seed)
    )


def batches():
    ids, index = tokens(), torch.arange(TOKENS)
    ends = torch.stack([index >= 5, index < 17])
    gaps = torch.stack([(index < 4) | (index > 8), index % 5 != 3])
    packed = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ((3, 16, 4), (12, 11))])

    def masked(real):
        return {
            "input_ids": ids,
            "attention_mask": real.long(),
            "labels": ids.where(real & real.roll(1, 1), -100),
        }

    return {
        "plain": {"input_ids": ids, "labels": ids},
        "two tokens": {"input_ids": ids[:, :2], "labels": ids[:, :2]},
        "only the last label": {"input_ids": ids, "labels": ids.where(index == TOKENS - 1, -100)},
        "padding at the ends": masked(ends),
        "padding within": masked(gaps),
        "documents": {"input_ids": ids, "position_ids": packed, "labels": ids.where(packed > 0, -100)},
    }


def assert_near(got, want, what):
    assert got.shape == want.shape, what
    error, size = (got - want).abs().max().item(), want.abs().max().item()
    assert error <= 1e-4 * max(size, 1e-2), f"{what} is off by {error:.3g}, at a size of {size:.3g}"


def assert_same_gradients(split, plain, what=""):
    for (name, got), want in zip(split.named_parameters(), plain.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            assert_near(got.grad, want.grad, f"{what}: the gradient of {name}")


def assert_trains_alike(plain, split, **options):
    """The gradients accumulate over the batches."""
    for name, batch in batches().items():
        got, want = (model(**batch, **options, use_cache=False).loss for model in (split, plain))
        assert_near(got, want, f"{name}: the loss")
        got.backward()
        want.backward()
        assert_same_gradients(split, plain, name)


def assert_generates_alike(plain, split, **options):
    mask = (torch.arange(TOKENS) >= torch.tensor([[9], [0]])).long()
    defaults = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False}
    options = defaults | {"output_logits": True, "return_dict_in_generate": True} | options
    plain.config.output_router_logits = split.config.output_router_logits = False
    got, want = (model.eval().generate(tokens(), **options) for model in (split, plain))
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_near(torch.stack(got.logits), torch.stack(want.logits), "the logits")
    return got
