"""The places where a model takes a position from its input as a whole, which a shard would get wrong."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ring_attention._transformers.batch import current_batch


def adapt(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        kinds = getattr(module, "rope_type", "")
        kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
        # These rotary embeddings scale their frequencies by the largest position that they are given. So
        # they are given the whole batch's, as one more token.
        if any("dynamic" in kind or kind == "longrope" for kind in kinds):
            module.register_forward_pre_hook(_add_largest_position, with_kwargs=True)
            module.register_forward_hook(_drop_largest_position)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning, module.ring_tunes_temperature = False, True


def tune_temperature(module: Any, q: Tensor, indices: Tensor) -> Tensor:
    """Llama 4 scales each query by its index. Its own code would count from the start of the shard."""
    if not getattr(module, "ring_tunes_temperature", False):
        return q
    steps = ((indices + 1.0) / module.floor_scale).floor()
    scales: Tensor = 1 + module.attn_scale * steps.log1p()
    return (q * scales[:, None]).to(q.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _add_largest_position(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def longer(ids: Tensor) -> Tensor:
        return torch.cat([ids, current_batch().position_ids.max().expand(len(ids), 1)], dim=1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
    return (args[0], longer(args[1]), *args[2:]), kwargs


def _drop_largest_position(_: nn.Module, args: tuple[Any, ...], angles: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x[:, :-1], angles)
