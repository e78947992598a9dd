"""Times PyTorch's fused attention on a GPU, for the `gpu-check` bundle.

It takes the flags of `ring-attention bench` that the bundle uses, and counts alike.
"""

import argparse
import statistics
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--tokens", "--heads", "--head-dim", "--repeat"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--dtype", choices=DTYPES, required=True)
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--device", default="cuda")
    job = parser.parse_args()

    shape = (1, job.heads, job.tokens, job.head_dim)
    q, k, v, grad_out = (
        torch.randn(shape, dtype=DTYPES[job.dtype], device=job.device) for _ in range(4)
    )
    inputs = [x.requires_grad_(job.backward) for x in (q, k, v)]
    synchronise = torch.get_device_module(job.device).synchronize
    times = []
    # Fail rather than fall back to the unfused path, which would be an easier peer.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for _ in range(1 + job.repeat):
            synchronise()
            start = time.perf_counter()
            out = scaled_dot_product_attention(q, k, v, is_causal=job.causal)
            if job.backward:
                torch.autograd.grad(out, inputs, grad_out)
            synchronise()
            times.append(time.perf_counter() - start)

    seconds = statistics.median(times[1:])
    pairs = job.tokens * (job.tokens + 1) // 2 if job.causal else job.tokens**2
    flops = pairs * job.heads * 2 * job.head_dim * (7 if job.backward else 2)
    print(f"ran     PyTorch {torch.__version__}'s FlashAttention on {job.device}")
    print(f"took    {seconds:.4f} s: {flops / seconds / 1e9:.1f} GFLOP/s")


if __name__ == "__main__":
    main()
