"""Compares attention on PyTorch's CUDA tensors with f64, on the ranks that it is started as.

The argument is the ring's backend. Each line has a hash of the bits, to compare routes by.
"""

import hashlib
import sys
from typing import Any

import torch

from jobs import REHEARSES, Mask, open_gpu, ring

TOKENS = 150 if REHEARSES else 1100


def check(ranks: Any, device: Any, mask: Mask, strategy: str) -> None:
    torch.manual_seed(0)
    shapes = [(1, TOKENS, 2, 128)] * 4
    *given, upstream = (torch.randn(it).bfloat16().transpose(1, 2) for it in shapes)
    q, k, v = exact = [x.double().requires_grad_() for x in given]
    scores = (q @ k.mT * 128**-0.5).masked_fill(~mask.dense(), -torch.inf)
    out = scores.softmax(-1) @ v
    wanted = [out, *torch.autograd.grad(out, exact, upstream.double())]

    attention = mask.prepare(ranks, strategy)
    own = [attention.shard(x.to(device), 2).requires_grad_() for x in given]
    out = attention(*own)
    gradients = torch.autograd.grad(out, own, attention.shard(upstream.to(device), 2))
    got = [attention.gather(x.detach(), 2).cpu() for x in (out, *gradients)]

    errors = [
        (a - b).abs().max() / b.abs().max() for a, b in zip(got, wanted, strict=True)
    ]
    error = torch.stack(errors).max().item()
    bits = hashlib.sha256(b"".join(x.float().numpy().tobytes() for x in got))
    print(f"{mask.name:10}{strategy:11}error {error:.1e}  bits {bits.hexdigest()[:12]}")
    if not error <= 2 * torch.finfo(torch.bfloat16).eps:
        sys.exit("that is more than the rounding of bf16 explains")


def main() -> None:
    device = open_gpu()
    if not REHEARSES:
        # On this stream, work that strayed to the default one would be out of order.
        torch.cuda.set_stream(torch.cuda.Stream())
    with ring(backend=sys.argv[1]) as ranks:
        for name, strategy in [
            ("causal", "ring"),
            ("documents", "all-gather"),
            ("prefix", "ring"),
            ("causal", "ulysses"),
        ]:
            check(ranks, device, Mask.of(name, TOKENS), strategy)


if __name__ == "__main__":
    main()
