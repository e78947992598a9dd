"""The collectives that keep a model's replicas alike, for tensors on any device.

The ring's own work on host memory. CUDA tensors are copied there and back, unless the ring was formed
from a process group of NCCL's, which then sums them where they lie.
"""

import torch.distributed as dist
from torch import Tensor

from ring_attention import _native
from ring_attention._ring import Ring


def all_reduce(ring: Ring, intent: str, tensors: list[Tensor], mean: bool) -> None:
    """Replaces contiguous tensors by their sums over the ring, or by their means."""
    if all(x.is_cpu for x in tensors):
        ring._rank.all_reduce(intent, tensors, mean)
    elif ring.world_size == 1:
        return
    elif ring._nccl_group is not None and all(x.is_cuda for x in tensors):
        # NCCL would hang on ranks that disagree.
        ring._rank.agree(f"{intent} ({len(tensors)} tensors, {sum(x.nbytes for x in tensors)} bytes)")
        for x in tensors:
            dist.all_reduce(x, dist.ReduceOp.AVG if mean else dist.ReduceOp.SUM, ring._nccl_group)
    else:
        for x in tensors:
            copy = x.cpu()
            ring._rank.all_reduce(f"{intent} ({len(tensors)} in all)", [copy], mean)
            x.copy_(copy)


def broadcast(ring: Ring, intent: str, tensors: list[Tensor]) -> None:
    """Gives contiguous tensors the values that they have on rank 0."""
    if all(x.is_cpu for x in tensors):
        ring._rank.broadcast(intent, tensors)
    elif ring.world_size > 1:
        for x in tensors:
            copy = x.cpu()
            ring._rank.broadcast(f"{intent} ({len(tensors)} in all)", [copy])
            x.copy_(copy)


def fingerprint(x: Tensor) -> int:
    """A hash of its bytes."""
    return _native.fingerprint(x.cpu().contiguous())
