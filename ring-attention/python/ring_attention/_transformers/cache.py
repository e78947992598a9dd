"""The cache of `generate`. Position p lives on rank p mod n, so the shards stay even as it grows."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from ring_attention._ring import Ring


class ShardedLayer(CacheLayerMixin):
    """One layer's keys and values on this rank. `keys` and `values` may have room to spare."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, ring: Ring) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ring = ring
        # Of the whole sequence.
        self.length = 0

    def _rows(self) -> int:
        return len(range(self.ring.rank, self.length, self.ring.world_size))

    def append(self, k: Tensor, v: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """Adds this rank's part of so many new `tokens`, and returns its part of all."""
        rows = self._rows()
        self.keys, self.values = _extended(self.keys, rows, k), _extended(self.values, rows, v)
        self.length, self.is_initialized = self.length + tokens, True
        return self.keys[:, :, : self._rows()], self.values[:, :, : self._rows()]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache is sharded over a ring, and only a parallel model can use it")

    lazy_initialization = update

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.keys, self.values, self.length, self.is_initialized = None, None, 0, False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        self.length = max(0, self.length + tokens_to_remove)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.keys is not None and self.values is not None:
            self.keys, self.values = change(self.keys), change(self.values)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change(lambda x: x[beam_idx])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda x: x.repeat_interleave(repeats, dim=0))


def _extended(store: Tensor | None, rows: int, new: Tensor) -> Tensor:
    """The first `rows` of `store`, then `new`, then perhaps room to spare."""
    if store is None:
        store = new[:, :, :0]
    if store.shape[0] != new.shape[0]:
        raise ValueError(f"the cache has a batch of {store.shape[0]}, but the input has {new.shape[0]}")
    if torch.is_grad_enabled() and (store.requires_grad or new.requires_grad):
        return torch.cat([store[:, :, :rows], new], dim=2) if rows else new
    end = rows + new.shape[2]
    is_writable = not store.requires_grad and (torch.is_inference_mode_enabled() or not store.is_inference())
    if end > store.shape[2] or not is_writable:
        kept, store = store[:, :, :rows], new.new_empty((*new.shape[:2], end + end // 8 + 16, new.shape[3]))
        store[:, :, :rows] = kept
    store[:, :, rows:end] = new
    return store


def sharded_layers(cache: object, ring: Ring, count: int) -> list[ShardedLayer]:
    """The layers of a cache. An empty one is made sharded in place, because its owner may keep it."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        raise ValueError(f"a parallel model needs the default cache, not this {type(cache).__name__}")
    layers = [layer for layer in cache.layers if isinstance(layer, ShardedLayer) and layer.ring is ring]
    if len(layers) != count:
        if cache.get_seq_length():
            raise ValueError("the cache was filled by a model that is not on this ring")
        layers = [ShardedLayer(ring) for _ in range(count)]
        cache.layers = list(layers)
    if len({layer.length for layer in layers}) > 1:
        raise ValueError("the cache's layers have different lengths, as after a call that failed")
    return layers
