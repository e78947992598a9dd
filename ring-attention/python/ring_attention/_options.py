"""The description of a sequence, from what users pass to what the engine reads."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

Integers: TypeAlias = Tensor | Sequence[Any]
Window: TypeAlias = tuple[int | None, int | None] | None


@dataclass(frozen=True)
class Options:
    tokens: int
    queries: int
    causal: bool
    window_left: int | None
    window_right: int | None
    first_tokens: int
    layout: str
    strategy: str
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None
    position_ids: Tensor | None
    key_lengths: Tensor | None
    left_padding: Tensor | None
    query_offset: Tensor | None
    key_ranges: Tensor | None
    token_ranks: Tensor | None


def count(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} is {value!r}, but must be an integer") from None
    if not least <= number < 2**63:
        raise ValueError(f"{name} is {number}, but must be from {least} to 2**63 - 1")
    return number


def flag(name: str, value: object) -> bool:
    if value not in (False, True):
        raise ValueError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def sides(window: object) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right, with `None` for no limit."""
    if window is None:
        return None, None
    if not isinstance(window, Sequence) or len(window) != 2:
        raise ValueError(f"window is {window!r}, but must be (left, right), where -1 is unlimited")
    left, right = (-1 if side is None else count("a side of window", side, -1) for side in window)
    return (None if left < 0 else left), (None if right < 0 else right)


def integers(name: str, values: Integers | None) -> Tensor | None:
    """A copy, so that a loader may reuse its tensor while masks are still derived from this one."""
    if values is None:
        return None
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a tensor or a list of integers: {error}") from None
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, but must hold integers")
    return tensor.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
