"""The functions that `transformers` calls: for a mask, and for attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ring_attention._transformers import masks, positions
from ring_attention._transformers.batch import LayerMask, current_batch

NAME = "ring_attention"

# Keywords that attention need not read. The mask has the window and causality.
_IGNORED = frozenset({"is_causal", "position_ids", "sliding_window", "use_cache", "output_router_logits"})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mask(*, mask_function: Callable[..., Any], config: PreTrainedConfig, **_: Any) -> LayerMask:
    return current_batch().mask(masks.read(mask_function, f"this {config.model_type!r} model"))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, LayerMask):
        raise ValueError(f"{type(module).__name__} cannot be split over a ring: it has a mask of its own")
    for name, given in others.items():
        if (
            given is not None
            and given is not False
            and name not in _IGNORED
            and name not in attention_mask.passed
        ):
            raise ValueError(
                f"{type(module).__name__} cannot be split over a ring: its {name} is not understood"
            )
    query = positions.tune_temperature(module, query, attention_mask.indices)
    # Only a cache needs the layer's number. Without one, all layers share a compiled graph.
    layer = module.layer_idx if attention_mask._cache is not None else 0
    out = attention_mask.attend(
        layer,
        query,
        key,
        value,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout_p=dropout,
    )
    return out.transpose(1, 2).contiguous(), None


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
