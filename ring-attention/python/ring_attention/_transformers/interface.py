"""The functions that `transformers` calls: for a mask, for attention, and around rotary embeddings."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ring_attention._transformers import masks
from ring_attention._transformers.batch import Batch, LayerMask

NAME = "ring_attention"

# That of the call which this thread is in.
current: ContextVar[Batch] = ContextVar("ring_attention.batch")

# Keywords that attention need not read. The mask has the window and causality.
_IGNORED = frozenset({"is_causal", "position_ids", "sliding_window", "use_cache", "output_router_logits"})


def _batch() -> Batch:
    batch = current.get(None)
    if batch is None:
        raise ValueError(f"the attention {NAME!r} runs only in a model that was given to parallelize")
    return batch


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mask(*, mask_function: Callable[..., Any], config: PreTrainedConfig, **_: Any) -> LayerMask:
    return _batch().mask(masks.read(mask_function, f"this {config.model_type!r} model"))


def _attention(
    module: nn.Module,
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
        if given is not None and given is not False and name not in _IGNORED and name not in attention_mask.passed:
            raise ValueError(f"{type(module).__name__} cannot be split over a ring: its {name} is not understood")
    # Only a cache needs the layer's number. Without one, all layers share a compiled graph.
    layer = module.layer_idx if attention_mask._cache is not None else 0
    out = attention_mask.attend(
        layer, query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, dropout_p=dropout  # type: ignore[arg-type]
    )
    return out.transpose(1, 2).contiguous(), None


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def watch_rotary(model: nn.Module) -> None:
    """Some rotary embeddings scale their frequencies by the largest position that they are given. So
    they are given the whole batch's, as one more token.
    """
    for module in model.modules():
        kinds = getattr(module, "rope_type", "")
        kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
        if any("dynamic" in kind or kind == "longrope" for kind in kinds):
            module.register_forward_pre_hook(_add_largest_position, with_kwargs=True)
            module.register_forward_hook(_drop_largest_position)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _add_largest_position(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def longer(ids: Tensor) -> Tensor:
        return torch.cat([ids, _batch().position_ids.max().expand(len(ids), 1)], dim=1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
    return (args[0], longer(args[1]), *args[2:]), kwargs


def _drop_largest_position(_: nn.Module, args: tuple[Any, ...], angles: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x[:, :-1], angles)
