"""Times the kernels beside PyTorch's, in bf16 with heads of 128.

The arguments are a table's name, and the families of kernels that the GPU has. A row
gives TFLOP/s over the visible pairs: of the forward pass, and of both passes together.
"""

import itertools
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import _disable_current_modes

from jobs import REHEARSES, Mask, open_gpu, ring
from settings import FAMILIES, SWEEP

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

HEADS, SIZE = (1, 128) if REHEARSES else (16, 128)
USUAL = 256 if REHEARSES else 16384
LENGTHS = [256] if REHEARSES else [16384, 4096, 65536]
DEVICE = open_gpu()
# PyTorch's kernels cannot run on the simulator, so those for the CPU stand in.
PEERS_DEVICE = torch.device("cpu") if REHEARSES else DEVICE


def seconds(work: Callable[[], object]) -> float:
    """The median of some rounds, each of as many calls as take 50 ms."""

    def round_of(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    first = round_of(1)
    if REHEARSES:
        return first
    calls = max(1, int(0.05 / round_of(1)))
    return statistics.median(round_of(calls) for _ in range(3))


class Table:
    """Rows for one mask and length. The first is ours, and the others must agree with it."""

    faults = 0

    def __init__(self, mask: Mask) -> None:
        self.mask, tokens = mask, mask.bounds[-1]
        torch.manual_seed(0)
        # FlashAttention's own layout, which every peer reads in place.
        shape = (4, 1, tokens, HEADS, SIZE)
        drawn = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
        self.tensors = drawn.transpose(2, 3).unbind()
        self.first: tuple[list[Tensor], float] | None = None
        print(
            f"\n{mask.name}, {tokens} tokens".ljust(61), "forward     both  time/first"
        )

    def _row(self, name: str, attend: Attend, device: Any) -> None:
        *given, upstream = (x.to(device).detach() for x in self.tensors)
        tracked = [x.detach().requires_grad_() for x in given]

        def both() -> list[Tensor]:
            if device != DEVICE:
                # On the CPU, FlexAttention has no backward pass.
                return [attend(*given)]
            out = attend(*tracked)
            return [out.detach(), *torch.autograd.grad(out, tracked, upstream)]

        flops = 4 * SIZE * HEADS * self.mask.pairs() / 1e12
        forward, total = seconds(lambda: attend(*given)), seconds(both)
        results = [x.cpu() if REHEARSES else x for x in both()]
        expected, first = self.first = self.first or (results, total)
        figures = (
            f"{flops / forward:8.1f} {3.5 * flops / total:8.1f} {total / first:11.2f}"
        )
        print(f"{name:60}{figures}")
        for got, want in zip(results, expected, strict=False):
            error = ((got.float() - want).norm() / want.float().norm()).item()
            if not error < 0.02:
                Table.faults += 1
                print(f"  WRONG: a result differs from the first row's by {error:.1e}")

    def ours(self, family: str, tuning: str = "", deterministic: bool = True) -> None:
        os.environ["RING_ATTENTION_TUNING"] = f"{FAMILIES[family]},{tuning}"
        name = f"{family} {tuning}{'' if deterministic else 'dQ in any order'}"
        try:
            with ring(deterministic=deterministic) as alone:
                self._row(name, self.mask.prepare(alone), DEVICE)
        except Exception as error:
            Table.faults += 1
            print(f"{name:60}FAILED: {error}")

    def peer(self, name: str, make: Callable[[], Attend]) -> None:
        try:
            # A rehearsal's GPU is a dispatch mode, which FlexAttention does not take.
            with _disable_current_modes():
                self._row(name, make(), PEERS_DEVICE)
        except Exception as error:
            print(f"{name:60}skipped: {error!r:.200}")

    def fused(self, name: str, backend: SDPBackend) -> None:
        """It takes no mask but the causal one, so it gets a call for each document."""
        lengths = [end - start for start, end in itertools.pairwise(self.mask.bounds)]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION if REHEARSES else backend):
                if len(lengths) == 1:
                    return scaled_dot_product_attention(q, k, v, is_causal=True)
                parts = zip(*(x.split(lengths, 2) for x in (q, k, v)), strict=True)
                outs = [scaled_dot_product_attention(*x, is_causal=True) for x in parts]
            return torch.cat(outs, 2)

        self.peer(
            name + (", a call for each document" if lengths[1:] else ""), lambda: attend
        )

    def flex(self) -> None:
        def make() -> Attend:
            tokens = self.mask.bounds[-1]
            starts = self.mask.starts().int().to(PEERS_DEVICE)
            prefix = torch.tensor(self.mask.prefix).int().to(PEERS_DEVICE)

            # One rule serves every mask, so each length is compiled only once.
            def sees(
                _entry: Tensor, _head: Tensor, query: Tensor, key: Tensor
            ) -> Tensor:
                return (key <= query) & ((key >= starts[query]) | (key < prefix))

            blocks = BLOCK_MASK(sees, None, None, tokens, tokens, PEERS_DEVICE)
            return lambda q, k, v: FLEX(q, k, v, block_mask=blocks)

        self.peer("FlexAttention", make)


FLEX: Any = torch.compile(flex_attention, dynamic=False, disable=REHEARSES)
BLOCK_MASK: Any = torch.compile(create_block_mask, dynamic=False, disable=REHEARSES)


def peers(families: list[str]) -> None:
    table = Table(Mask.of("causal", USUAL))
    for family in reversed(families):
        table.ours(family)
        table.ours(family, deterministic=False)
    table.fused("PyTorch's flash backend", SDPBackend.FLASH_ATTENTION)
    table.fused("PyTorch's cuDNN backend", SDPBackend.CUDNN_ATTENTION)


def sweep(families: list[str]) -> None:
    for family in families:
        table = Table(Mask.of("causal", USUAL))
        for tuning in SWEEP[family]:
            table.ours(family, tuning)


def masks(families: list[str]) -> None:
    # Past its limit, PyTorch would run FlexAttention without compiling it.
    torch._dynamo.config.recompile_limit = 64
    for tokens, name in itertools.product(LENGTHS, ["causal", "documents", "prefix"]):
        table = Table(Mask.of(name, tokens))
        for family in reversed(families):
            table.ours(family)
        if name != "prefix":
            table.fused("PyTorch's cuDNN backend", SDPBackend.CUDNN_ATTENTION)
        table.flex()


def count_warning(record: logging.LogRecord) -> bool:
    """Kernels that fall back would be timed under the wrong name."""
    Table.faults += 1
    print(f"  WARNING: {record.getMessage()}")
    return False


if __name__ == "__main__":
    logging.getLogger("ring_attention").addFilter(count_warning)
    print(f"PyTorch {torch.__version__}; {HEADS} heads of {SIZE} in bf16; TFLOP/s")
    if REHEARSES:
        print("In a rehearsal, the peers are the CPU's and the figures mean nothing.")
    {"peers": peers, "sweep": sweep, "masks": masks}[sys.argv[1]](sys.argv[2:])
    sys.exit(Table.faults > 0)
