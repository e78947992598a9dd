"""What the native module asks of PyTorch for CUDA tensors.

PyTorch loads its own NVRTC and NCCL when it is imported, and the engine prefers copies that are loaded.
"""

import torch
from torch import Tensor


def current_stream(ordinal: int) -> int:
    if torch.version.hip is not None:
        raise ValueError("there are no kernels for ROCm: only NVIDIA's GPUs are supported")
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("ring attention cannot be captured in a CUDA graph: its ranks talk on the host")
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def empty(ordinal: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", ordinal))
