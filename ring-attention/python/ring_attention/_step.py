"""One step of a cache."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ring_attention import _native, _operators
from ring_attention._attention import axis_fault, checked, int64s, select
from ring_attention._options import count


class Step:
    """Attention for the new tokens of some sequences, from `Cache.step`. Each layer calls it once.

    Calling it and gathering are collective, and a rank with no tokens passes empty tensors.
    """

    def __init__(self, rank: _native.Rank, plan: _native.Attention) -> None:
        self._rank, self._plan = rank, plan

    def __repr__(self) -> str:
        return f"Step({len(self.indices)} of {self._plan.tokens} tokens)"

    @cached_property
    def indices(self) -> Tensor:
        """Which of the step's tokens this rank holds, as a rising int64 tensor."""
        return int64s(self._plan.positions(False))

    @cached_property
    def position_ids(self) -> Tensor:
        """Where each of those is in its own sequence, for rotary embeddings: `[batch, own tokens]`."""
        return torch.stack([int64s(words) for words in self._plan.position_ids()])

    @property
    def positions(self) -> Tensor:
        """The `position_ids` of a step whose batch is one, as that of a packed step is: `[own tokens]`."""
        if len(self.position_ids) > 1:
            raise ValueError("each entry of a padded step has positions of its own: use position_ids")
        return self.position_ids[0]

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part of `x`, which has all the step's tokens on `dim`. It sends nothing."""
        return select(x, dim, self.indices, self._plan.tokens)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The whole tensor, in the step's order, of which each rank has its tokens on `dim`."""
        if fault := axis_fault(x, dim, len(self.indices), "of this rank"):
            self._rank.refuse(fault)
        handle, tokens = _operators.tensor_for(self._plan), self._plan.tokens
        whole: Tensor = _operators.gather(handle, x, dim % x.dim(), False, self.indices, tokens)
        return whole

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layer: int,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        visible: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: bool = False,
    ) -> Any:
        """Stores a layer's new keys and values, and attends causally to all that it has of each sequence.

        The arguments and results are those of an `Attention`, with no gradients. The last axis of a
        `bias` or of `visible` counts positions within a sequence, up to the length of the longest.
        """
        given = q, k, v, sinks, bias, visible, alibi_slopes, scale, softcap, dropout_p
        # A call changes the cache, so the compiler must neither drop it nor move it. A decorator would
        # import the compiler with this package.
        attend = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return attend(given, layer, return_lse)

    def _attend(self, given: _operators.Given, layer: int, return_lse: bool) -> Any:
        given, seed, training = checked(self._rank, given)
        if training:
            self._rank.refuse("a cache is for inference and has no gradients: use torch.no_grad()")
        try:
            plan = self._plan.layer(count("layer", layer))
        except ValueError as error:
            self._rank.refuse(str(error))
        return _operators.infer(plan, seed, return_lse, given)
