"""One layer of `generate`'s cache, in pages: beams share theirs, and a window drops old ones."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ring_attention._cache import Cache
from ring_attention._shards import pad


class Pages:
    """A sequence for each batch entry. A layer's window is known only at its first call, and
    `transformers` changes each layer by itself, so each has a `Cache` of its own.
    """

    def __init__(self, cache: Cache, sequences: list[int], unused: list[int]) -> None:
        """A copy shares the `cache`. It leaves its sequences among the `unused` when it is freed, because
        that may be in the middle of another's step.
        """
        self._cache, self.sequences, self._unused = cache, sequences, unused
        weakref.finalize(self, unused.extend, sequences)

    def __deepcopy__(self, memo: object) -> "Pages":
        return Pages(self._cache, [self._cache.fork(it) for it in self.sequences], self._unused)

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes

    def attend(self, q: Tensor, k: Tensor, v: Tensor, tokens: int, **scores: Any) -> Tensor:
        """Adds this rank's part of so many new `tokens`."""
        while self._unused:
            self._cache.remove(self._unused.pop())
        step = self._cache.padded_step((it, tokens) for it in self.sequences)
        try:
            out: Tensor = step(q, k, v, layer=0, **scores)
        except ValueError:
            self._cache.abandon()
            raise
        return out

    def truncate(self, length: int) -> None:
        for sequence in self.sequences:
            self._cache.truncate(sequence, length)

    def select(self, entries: Iterable[int]) -> None:
        """Makes the batch one of these entries, which may repeat."""
        forks = [self._cache.fork(self.sequences[entry]) for entry in entries]
        self._unused.extend(self.sequences)
        self.sequences[:] = forks

    def tensors(self, length: int, own: slice) -> list[Tensor]:
        """The keys and the values of its `own` tokens, with zeros for any that a window has dropped."""
        entries = [
            [pad(x, 2, length - x.shape[2], 0)[:, :, own].clone() for x in self._cache.read(it, 0)]
            for it in self.sequences
        ]
        return [torch.cat(parts) for parts in zip(*entries, strict=True)]
