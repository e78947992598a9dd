"""Times PyTorch's fused CPU attention for `cargo xtask bench`.

Prints PyTorch's version, then answers each job on stdin, a line of JSON, with seconds.
"""

import json
import statistics
import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def median_seconds(
    shape: list[int], causal: bool, backward: bool, repeat: int
) -> float:
    q, k, v = (torch.randn(shape, requires_grad=backward) for _ in range(3))
    grad_out = torch.randn(shape)
    times = []
    for _ in range(1 + repeat):
        start = time.perf_counter()
        out = scaled_dot_product_attention(q, k, v, is_causal=causal)
        if backward:
            torch.autograd.grad(out, (q, k, v), grad_out)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    torch.set_num_threads(1)
    print(torch.__version__, flush=True)
    # Fail rather than fall back to the unfused path, which would be an easier peer.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for line in sys.stdin:
            print(median_seconds(**json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
