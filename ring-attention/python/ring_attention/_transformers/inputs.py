"""Checking what a model is called with, and that every rank was given the same."""

from typing import Any

import torch
from torch import Tensor

from ring_attention import _collectives
from ring_attention._attention import describe

# Those that hold something for each token.
_COMPARED = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "labels",
    "shift_labels",
)


def check(inputs: dict[str, Any], past: int) -> tuple[int, int]:
    """Returns the batch size and the number of tokens."""
    ids, embeds = inputs.get("input_ids"), inputs.get("inputs_embeds")
    if (ids is None) == (embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    name, first, axes = ("input_ids", ids, 2) if embeds is None else ("inputs_embeds", embeds, 3)
    if not isinstance(first, Tensor) or first.dim() != axes or 0 in first.shape:
        raise ValueError(f"{name} is {describe(first)}, but must have {axes} axes, and not be empty")
    if not (first.is_cpu or first.is_cuda):
        raise ValueError(f"{name} is on {first.device}, but only CPU and CUDA tensors are supported")

    size, tokens = first.shape[:2]
    for other, shapes in {
        "attention_mask": [[size, past + tokens]],
        "position_ids": [[size, tokens], [1, tokens]],
        "token_type_ids": [[size, tokens]],
    }.items():
        given = inputs.get(other)
        if given is not None and not (isinstance(given, Tensor) and list(given.shape) in shapes):
            raise ValueError(
                f"{other} is {describe(given)}, but with {name} of {list(first.shape)} and {past} tokens in "
                f"the cache it must be {shapes[0]}"
            )
    if inputs.get("output_attentions"):
        raise ValueError("output_attentions cannot be given: the weights of attention are never stored")
    if inputs.get("cu_seq_lens_q") is not None and inputs.get("position_ids") is None:
        raise ValueError("cu_seq_lens_q is not read: give the documents as position_ids")
    return size, tokens


def device(inputs: dict[str, Any]) -> torch.device:
    """That of inputs which have passed the `check`."""
    first: Tensor = inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    return first.device


def shifted_labels(inputs: dict[str, Any], shape: tuple[int, int]) -> Tensor:
    """The token that each position should predict."""
    name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
    labels = inputs[name]
    if not isinstance(labels, Tensor) or labels.shape != shape:
        raise ValueError(f"{name} is {describe(labels)}, but the tokens are {list(shape)}")
    if name == "shift_labels":
        return labels
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=inputs.get("ignore_index", -100))


def signature(inputs: dict[str, Any], past: int) -> str:
    parts = [f"{past} tokens in the cache"]
    for name in _COMPARED:
        if isinstance(given := inputs.get(name), Tensor):
            parts.append(f"{name} {list(given.shape)} #{_collectives.fingerprint(given):016x}")
    if (items := inputs.get("num_items_in_batch")) is not None:
        parts.append(f"num_items_in_batch {float(items)}")
    return (
        f"the same batch on every rank of the ring (under the Trainer, use RingTrainer): {', '.join(parts)}"
    )
