"""One call of a model: which tokens this rank runs, and the attention of each kind of layer."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ring_attention._attention import Attention
from ring_attention._ring import Ring
from ring_attention._shards import Shards, pad
from ring_attention._transformers.cache import ShardedLayer
from ring_attention._transformers.masks import MaskRule


class Batch:
    """Layers cannot run on no tokens, so a rank that has none runs the first token as a stand-in.
    Attention and the outputs leave that out.

    With a cache, the new tokens must go to the ranks that will keep their keys. Striped queries start
    at rank 0, so blank queries, which see nothing, fill the places before the first.
    """

    def __init__(
        self,
        ring: Ring,
        shape: tuple[int, int],
        device: torch.device,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: list[ShardedLayer] | None,
        may_be_packed: bool,
    ) -> None:
        self.ring, self.cache, self.device = ring, cache, device
        self.size, self.tokens = shape
        self.past = cache[0].length if cache else 0
        keys, blanks = self.past + self.tokens, self.past % ring.world_size
        indices = torch.arange(self.past, keys)[None]
        self.position_ids = indices.to(device) if position_ids is None else position_ids

        is_packed = may_be_packed and attention_mask is None and not self.past
        # Masks are planned on the host.
        documents = position_ids.cpu() if is_packed and position_ids is not None else None
        starts, ends, visible = _padding(None if attention_mask is None else attention_mask.cpu())
        self.visible = None if visible is None else visible.to(device)
        # Pages hold padding like any other token, so there a dense mask hides all of it.
        self.real = None if attention_mask is None or starts is None else attention_mask.bool()[:, None, None]
        self.is_one_document = documents is None or bool((documents.diff() == 1).all())
        # Where each query is, for chunked attention.
        self._places = (
            documents if documents is not None else indices - (0 if starts is None else starts[:, None])
        )
        self._attention = ring.prepare(
            keys,
            queries=blanks + self.tokens,
            causal=True,
            position_ids=documents,
            left_padding=starts,
            key_lengths=ends,
            layout="striped" if cache else "auto",
        )
        self.shards = Shards(ring, self._attention, self.tokens)
        self.own = len(self.shards.positions)
        self._run = (self.shards.positions if self.own else torch.zeros(1, dtype=torch.int64)).to(device)
        # The keywords that the caller gave the model, which hands them on to attention.
        self.passed: frozenset[str] = frozenset()

    def to_run(self, x: Tensor) -> Tensor:
        """The tokens of a whole input that this rank's layers run on."""
        return x.index_select(1, self._run)

    def mask(self, rule: MaskRule) -> "LayerMask":
        ranges, blanks = None, self.shards._blanks
        if rule.chunk is not None:
            starts = torch.arange(self.past, self.past + self.tokens) - self._places % rule.chunk
            ranges = torch.stack([starts, starts + rule.chunk], -1).clamp(0, self.past + self.tokens)
        elif blanks:
            ranges = torch.tensor([0, self.past + self.tokens]).expand(1, self.tokens, 2)
        ranges = None if ranges is None else pad(ranges, 1, blanks, 0)
        window = (rule.left, rule.right)
        return LayerMask(
            self, rule, self._attention.with_mask(causal=rule.causal, window=window, key_ranges=ranges)
        )


# That of the call which this thread is in.
current: ContextVar[Batch] = ContextVar("ring_attention.batch")


def current_batch() -> Batch:
    batch = current.get(None)
    if batch is None:
        raise ValueError(
            "ring attention runs only within the forward of a model that was given to parallelize"
        )
    return batch


class LayerMask:
    """What the layers get in place of a mask. Checkpointing keeps it with each layer's arguments, so a
    repeated call has the plan of its own batch.
    """

    def __init__(self, batch: Batch, rule: MaskRule, attention: Attention) -> None:
        self._attention, self._cache, self._visible = attention, batch.cache, batch.visible
        self._tokens, self._blanks, self._has_tokens = batch.tokens, batch.shards._own_blanks, batch.own > 0
        self._fits_pages = rule.causal and rule.chunk is None and batch.is_one_document
        self._window, self._real, self.passed = rule.left, batch.real, batch.passed
        # Where in the sequence the tokens are that the layers run on.
        self.indices = batch.past + batch._run

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **scores: Any) -> Tensor:
        if not self._has_tokens:
            q, k, v = (x[:, :, :0] for x in (q, k, v))
        cache = None if self._cache is None else self._cache[layer]
        if cache is not None and self._fits_pages and cache.keys is None and not _trains(q, k, v, scores):
            out = cache.attend(q, k, v, self._tokens, self._window, visible=self._real, **scores)
        else:
            k, v = (k, v) if cache is None else cache.append(k, v, self._tokens)
            out = self._attention(pad(q, 2, self._blanks, 0), k, v, visible=self._visible, **scores)
            out = out[:, :, self._blanks :] if self._blanks else out
        return pad(out, 2, 0, int(not self._has_tokens))


def _trains(q: Tensor, k: Tensor, v: Tensor, scores: dict[str, Any]) -> bool:
    tensors = (x for x in (q, k, v, *scores.values()) if isinstance(x, Tensor))
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _padding(attention_mask: Tensor | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Where each entry's real keys start and end, and a dense mask if there is padding between them."""
    if attention_mask is None or attention_mask.all():
        return None, None, None
    real = attention_mask.bool()
    starts = (real.cumsum(1) == 0).sum(1)
    ends = torch.maximum(starts, (real.flip(1).cumsum(1) > 0).sum(1))
    has_gaps = bool((real.sum(1) != ends - starts).any())
    return starts, ends, real[:, None, None].clone() if has_gaps else None
