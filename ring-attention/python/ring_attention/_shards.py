"""How a model's tokens are split, and the collectives that its gradients pass through.

A parallel model follows DDP's rule: a parameter's gradient is the mean of the ranks' gradients. So a
result that all ranks hold alike hands each rank's part of it `world_size` times the gradient.
"""

from typing import Any

import torch
from torch import Tensor

from ring_attention import _collectives
from ring_attention._attention import Attention, axis_fault, select
from ring_attention._ring import Ring


class Shards:
    """How one call of a parallel model split its tokens, from `shards_of`.

    Attributes:
        positions: Which of the call's tokens this rank holds, as a rising int64 tensor.
    """

    def __init__(self, ring: Ring, attention: Attention, tokens: int) -> None:
        """The `attention` may have blank queries before the `tokens`, at most one on each rank."""
        self._ring, self._attention, self._tokens = ring, attention, tokens
        self._blanks = attention._options.queries - tokens
        self._own_blanks = int(ring.rank < self._blanks)
        self.positions: Tensor = attention.positions[self._own_blanks :] - self._blanks

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's part of `x`, which has all the tokens on `dim`, as labels do."""
        return select(x, dim, self.positions, self._tokens)

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole of the logits or hidden states, on every rank. It is collective.

        If every rank computes the same loss from them, the model gets one process's gradients.
        """
        if fault := axis_fault(x, dim, len(self.positions), "of this rank"):
            self._ring._rank.refuse(fault)
        whole = self._attention.gather(pad(x, dim, self._own_blanks, 0), dim)
        whole = whole.narrow(dim, self._blanks, self._tokens)
        if whole.requires_grad:
            return _ScaleGradient.apply(whole, self._ring.world_size)  # type: ignore[no-any-return]
        return whole


def pad(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """With so many zeros on either side of `dim`."""
    if not before and not after:
        return x
    return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - dim % x.dim()) + (before, after))


def reduced(ring: Ring, intent: str, x: Tensor, mean: bool) -> Tensor:
    """The sum or the mean of `x` over the ring, from which every rank goes on alike."""
    return _Reduce.apply(x, ring, intent, mean)  # type: ignore[no-any-return]


def with_whole_gradient(ring: Ring, intent: str, x: Tensor) -> Tensor:
    """An input that every rank holds alike, and of which each uses a part."""
    return _AverageGradient.apply(x, ring, intent) if x.requires_grad else x


def _reduce(ring: Ring, intent: str, x: Tensor, mean: bool) -> Tensor:
    x = x.detach().clone(memory_format=torch.contiguous_format)
    _collectives.all_reduce(ring, intent, [x], mean)
    return x


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: Ring, intent: str, mean: bool) -> Tensor:
        ctx.factor = 1 if mean else ring.world_size
        return _reduce(ring, intent, x, mean)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * ctx.factor, None, None, None


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: Ring, intent: str) -> Tensor:
        ctx.ring, ctx.intent = ring, intent
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduce(ctx.ring, ctx.intent, gradient, mean=True), None, None
