"""Attention over one sequence, planned for this rank."""

import copy
import numbers
from dataclasses import replace
from typing import Literal, overload

import torch
from torch import Tensor

from ring_attention import _native, _operators
from ring_attention._options import Integers, Options, Window, flag, integers, sides


class Attention:
    """Attention over one sequence, from `Ring.prepare`. Use it for every layer.

    Calling it and gathering are collective: all ranks make the same calls in the same order, and a
    rank with no tokens passes empty tensors.

    Attributes:
        positions: Where this rank's queries are in the sequence, as a rising int64 tensor.
        key_positions: The same for its keys. They differ only if the numbers of queries and keys do.
        layout: The layout in use. It is never "auto".
    """

    def __init__(self, rank: _native.Rank, plan: _native.Attention, options: Options) -> None:
        self._rank, self._plan, self._options = rank, plan, options
        self._handle = _operators.tensor_for(plan)
        self.positions: Tensor = int64s(plan.positions(False))
        self.key_positions: Tensor = self.positions
        if options.queries != options.tokens:
            self.key_positions = int64s(plan.positions(True))
        self.layout: str = plan.layout

    def __repr__(self) -> str:
        own, options = len(self.positions), self._options
        return f"Attention({own} of {options.queries} queries, {options.tokens} keys, {self.layout})"

    def __deepcopy__(self, memo: object) -> "Attention":
        return self

    def with_mask(
        self, *, causal: bool = False, window: Window = None, key_ranges: Integers | None = None
    ) -> "Attention":
        """Attention with these three options replaced, on the same shards, documents and padding."""
        left, right = sides(window)
        options = replace(
            self._options,
            causal=flag("causal", causal),
            window_left=left,
            window_right=right,
            key_ranges=integers("key_ranges", key_ranges),
        )
        other = copy.copy(self)
        other._plan, other._options = self._plan.with_mask(_native.Sequence(options)), options
        other._handle = _operators.tensor_for(other._plan)
        return other

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part of `x`, which has all the queries on `dim`. It sends nothing.

        The gradient of `x` is this rank's share, to be summed over the ranks like a parameter's.
        """
        return select(x, dim, self.positions, self._options.queries)

    def shard_keys(self, x: Tensor, dim: int) -> Tensor:
        """The same as `shard`, for an `x` that has all the keys on `dim`."""
        return select(x, dim, self.key_positions, self._options.tokens)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The whole tensor, in token order, of which each rank has its queries on `dim`.

        Every rank is taken to compute the same loss from it, so `x` gets its part of the gradient.
        """
        return self._gather(x, dim, False, self.positions, self._options.queries)

    def gather_keys(self, x: Tensor, dim: int) -> Tensor:
        """The same as `gather`, for an `x` that has this rank's keys on `dim`."""
        return self._gather(x, dim, True, self.key_positions, self._options.tokens)

    def _gather(self, x: Tensor, dim: int, keys: bool, positions: Tensor, tokens: int) -> Tensor:
        if fault := axis_fault(x, dim, len(positions), "of this rank"):
            self._rank.refuse(fault)
        whole: Tensor = _operators.gather(self._handle, x, dim % x.dim(), keys, positions, tokens)
        return whole

    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        visible: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        visible: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        visible: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The output for this rank's queries, over the keys of all ranks. It is differentiable.

        It runs on the device of `q`: the CPU, or an NVIDIA GPU, where it joins the current stream.

        Args:
            q: `[batch, heads, own queries, head size]`, in float32, bfloat16 or float16, with any strides.
            k: `[batch, K/V heads, own keys, head size]`. The K/V heads divide those of q.
            v: `[batch, K/V heads, own keys, value size]`.
            scale: What q·k is multiplied by. The default is 1/√(head size).
            softcap: Replaces a score s by softcap · tanh(s / softcap). 0 is the same as `None`.
            alibi_slopes: `[heads]` or `[batch, heads]`. Slope times distance is taken off each score.
            sinks: `[heads]`: one more logit for each head. Its gradient is this rank's share.
            bias: Added to the scores: `[batch, heads, own queries, all keys]`, where any axis may be 1.
            visible: Bools in the shape of a bias. False hides the key.
            dropout_p: The share of weights to drop. The seed comes from rank 0's default generator.
            return_lse: Whether to return the log-sum-exp too, as `[batch, heads, own queries]` in float32.

        Raises:
            ValueError: An argument is wrong. If that is so on every rank, the ring goes on.
            CommError: A rank was lost, or made another call.
        """
        given = q, k, v, sinks, bias, visible, alibi_slopes, scale, softcap, dropout_p
        given, seed, training = checked(self._rank, given)
        result: Tensor | tuple[Tensor, Tensor] = _operators.attend(
            self._handle, seed, training, return_lse, given
        )
        return result


def checked(rank: _native.Rank, given: _operators.Given) -> tuple[_operators.Given, Tensor | None, bool]:
    """A call's arguments as the engine takes them, its seed, and whether it needs gradients."""
    q, k, v, sinks, bias, visible, alibi_slopes, scale, softcap, dropout_p = given
    if not (_has_four_axes(q) and _has_four_axes(k) and _has_four_axes(v)):
        rank.refuse(_shape_fault(q=q, k=k, v=v))
    training = q.requires_grad or k.requires_grad or v.requires_grad
    if not (sinks is None and bias is None and visible is None and alibi_slopes is None):
        if fault := _tensor_fault(sinks=sinks, bias=bias, visible=visible, alibi_slopes=alibi_slopes):
            rank.refuse(fault)
        training = training or any(x is not None and x.requires_grad for x in (sinks, bias))
        sinks, alibi_slopes = (x if x is None else x.float().contiguous() for x in (sinks, alibi_slopes))
    if not (isinstance(scale, _OPTIONAL) and isinstance(softcap, _OPTIONAL) and isinstance(dropout_p, _REAL)):
        rank.refuse(f"scale, softcap and dropout_p must be numbers, not {scale, softcap, dropout_p}")
    if torch.is_autocast_enabled(kind := "cuda" if q.is_cuda else "cpu"):
        q, k, v = (x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
    # Checkpointing restores the generator, so a repeated call draws the same seed.
    seed = torch.randint(2**63 - 1, (), device="cpu") if dropout_p else None
    given = q, k, v, sinks, bias, visible, alibi_slopes, scale, softcap or None, dropout_p
    return given, seed, training and torch.is_grad_enabled()


_REAL = (float, int, numbers.Real)
_OPTIONAL = (type(None), *_REAL)


def int64s(words: bytearray) -> Tensor:
    return (
        torch.frombuffer(words, dtype=torch.int64)
        if words
        else torch.empty(0, dtype=torch.int64, device="cpu")
    )


def _has_four_axes(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim == 4 and x.layout == torch.strided and not x.is_nested


def describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return f"of type {type(x).__name__}"
    return "a nested or sparse tensor" if x.is_nested or x.layout != torch.strided else f"{list(x.shape)}"


def _shape_fault(**tensors: object) -> str:
    given = ", ".join(f"{name} is {describe(x)}" for name, x in tensors.items())
    return f"q, k and v must be tensors of [batch, heads, tokens, head size], but {given}"


def _tensor_fault(**tensors: Tensor | None) -> str | None:
    for name, x in tensors.items():
        if x is not None and not isinstance(x, Tensor):
            return f"{name} is {describe(x)}, but must be a tensor"
        if name == "alibi_slopes" and x is not None and x.requires_grad and torch.is_grad_enabled():
            return "alibi_slopes has no gradient: detach it, or pass a bias"
    return None


def axis_fault(x: object, dim: object, tokens: int, whose: str) -> str | None:
    if not isinstance(x, Tensor):
        return f"x is {describe(x)}, but must be a tensor"
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        return f"x has shape {list(x.shape)}, which has no dim {dim!r}"
    if x.shape[dim] != tokens:
        return f"x has shape {list(x.shape)}, whose dim {dim} does not hold the {tokens} tokens {whose}"
    return None


def select(x: Tensor, dim: int, positions: Tensor, tokens: int) -> Tensor:
    if fault := axis_fault(x, dim, tokens, "of the whole sequence"):
        raise ValueError(fault)
    return x.index_select(dim, positions.to(x.device, non_blocking=True))
