"""The GPU as PyTorch knows it, and the masks that are checked and timed on it."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import ring_attention as ra
import torch
from torch import Tensor

from processes import SKIPPED

REHEARSES = bool(os.environ.get("GPU_CHECK_REHEARSES"))


def open_gpu() -> Any:
    """The ranks take the cards in turn."""
    rank = int(os.environ.get("RANK", "0"))
    if REHEARSES:
        import simulated

        return simulated.use_gpu(rank).device
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} sees no GPU", file=sys.stderr)
        sys.exit(SKIPPED)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Mask:
    """A query sees the shared prefix and its own segment, as far as itself."""

    name: str
    prefix: int
    # Where each segment starts, and the last ends. The prefix is the first.
    bounds: list[int]

    @staticmethod
    def of(name: str, tokens: int) -> "Mask":
        # Lengths are uneven, so that the edges lie within tiles.
        shares = {
            "causal": [],
            "documents": [0.013, 0.094, 0.127, 0.353, 0.371, 0.608, 0.905],
            "prefix": [0.503 + 0.0619 * answer for answer in range(8)],
        }[name]
        bounds = [0, *(int(share * tokens) for share in shares), tokens]
        return Mask(name, bounds[1] if name == "prefix" else 0, bounds)

    def starts(self) -> Tensor:
        """Of each query's segment."""
        bounds = torch.tensor(self.bounds)
        return bounds[:-1].repeat_interleave(bounds.diff())

    def pairs(self) -> int:
        starts = self.starts()
        own = torch.arange(len(starts)) - starts + 1
        return int((own + starts.clamp(max=self.prefix)).sum())

    def dense(self) -> Tensor:
        keys = torch.arange(self.bounds[-1])
        return ((keys >= self.starts()[:, None]) | (keys < self.prefix)).tril()

    def prepare(self, ring: Any, strategy: str = "ring") -> Any:
        options: dict[str, Any] = {"causal": True, "strategy": strategy}
        if self.name == "documents":
            options["cu_seqlens"] = self.bounds
        if self.name == "prefix":
            starts = self.starts()
            ends = torch.arange(len(starts)) + 1
            ranges = [0 * starts, starts.clamp(max=self.prefix), starts, ends]
            options["key_ranges"] = torch.stack(ranges, -1).view(1, -1, 2, 2)
        return ring.prepare(self.bounds[-1], **options)


def ring(**options: Any) -> Any:
    return ra.Ring(timeout=600.0 if REHEARSES else 20.0, **options)
