"""Reading the mask that a model asks for.

`transformers` describes a mask as a function of a query's and a key's index, which it puts together
from a few parts. Evaluating that would take a step for each pair, so the parts are recognised by their
code. One that is not recognised is refused.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import masking_utils


@dataclass(frozen=True)
class MaskRule:
    """What a layer's mask hides, besides padding and other documents."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    chunk: int | None = None


_ALL_OF = masking_utils.and_masks().__code__
_CAUSAL = masking_utils.causal_mask_function.__code__
_EVERYTHING = masking_utils.bidirectional_mask_function.__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__


def read(function: Callable[..., Any], model: str, rule: MaskRule | None = None) -> MaskRule:
    """`rule`, with what `function` hides as well."""
    rule, code = rule or MaskRule(), getattr(function, "__code__", None)
    values = inspect.getclosurevars(function).nonlocals if code else {}
    if code is _ALL_OF:
        for part in values["mask_functions"]:
            rule = read(part, model, rule)
        return rule
    if code is _EVERYTHING:
        return rule
    if code is _CAUSAL:
        return replace(rule, causal=True)
    if code is _WINDOW and rule.left is None and values["sliding_window"] > 0:
        # The window of transformers counts the query.
        return replace(rule, left=values["sliding_window"] - 1)
    if code is _TWO_SIDED_WINDOW and rule.left is None:
        return replace(rule, left=values["sliding_window"], right=values["sliding_window"])
    if code is _CHUNKS and rule.chunk is None:
        return replace(rule, chunk=values["chunk_size"])
    name = getattr(function, "__qualname__", repr(function))
    raise ValueError(
        f"{model} cannot be split over a ring: its mask has the part {name}, which is not understood"
    )
