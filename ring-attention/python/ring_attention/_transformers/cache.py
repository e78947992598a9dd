"""The cache of `generate`. Position p lives on rank p mod n, so the shards stay even as it grows."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from ring_attention._ring import Ring
from ring_attention._transformers.pages import Pages


class ShardedLayer(CacheLayerMixin):
    """One layer's keys and values on this rank.

    They are in `pages`, unless a call needs what those lack: gradients, packed documents, chunks, or
    keys after a query. From then on they are the tensors `keys` and `values`, which may have room to spare.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, ring: Ring) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ring = ring
        # Of the whole sequence.
        self.length = 0
        self.pages: Pages | None = None
        self._window: int | None = None
        # The tensors lack keys that a query before this position would see.
        self._floor = 0

    def _rows(self) -> int:
        return len(range(self.ring.rank, self.length, self.ring.world_size))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, tokens: int, window: int | None, **scores: Any
    ) -> Tensor:
        """Adds this rank's part of so many new `tokens` to the pages, and attends to those."""
        self._check_batch(k)
        if self.pages is None:
            cache = self.ring.cache(1, window=window)
            self.pages = Pages(cache, [cache.add() for _ in k], [])
        out = self.pages.attend(q, k, v, tokens, **scores)
        self.length, self.is_initialized, self._window = self.length + tokens, True, window
        return out

    def _batch(self) -> int:
        return len(self.pages.sequences) if self.pages else 0 if self.keys is None else len(self.keys)

    def _check_batch(self, k: Tensor) -> None:
        if self.is_initialized and self._batch() != len(k):
            raise ValueError(f"the cache has a batch of {self._batch()}, but the input has {len(k)}")

    def append(self, k: Tensor, v: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """Adds this rank's part of so many new `tokens` to the tensors, and returns its part of all."""
        self._check_batch(k)
        if self.pages and self.length:
            own = slice(self.ring.rank, None, self.ring.world_size)
            self.keys, self.values = (x.to(k.device) for x in self.pages.tensors(self.length, own))
            self._floor = self.length if self._window is not None and self._window < self.length else 0
        self.pages, rows = None, self._rows()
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
        self.keys, self.values, self.pages, self.length, self.is_initialized = None, None, None, 0, False
        self._floor = 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        length = max(0, self.length + int(tokens_to_remove))
        if 0 < length < self._floor:
            raise ValueError(f"the cache cannot be cropped to {length} tokens: its window has dropped keys")
        if self.pages:
            self.pages.truncate(length)
        self.length, self._floor = length, min(self._floor, length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pages:
            self.pages.select(torch.arange(self._batch())[beam_idx.cpu()].tolist())
        elif self.keys is not None and self.values is not None:
            self.keys, self.values = self.keys[beam_idx], self.values[beam_idx]

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self._batch()).repeat_interleave(repeats))


def _extended(store: Tensor | None, rows: int, new: Tensor) -> Tensor:
    """The first `rows` of `store`, then `new`, then perhaps room to spare."""
    if store is None:
        store = new[:, :, :0]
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
