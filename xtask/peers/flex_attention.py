"""Times FlexAttention's compiled forward pass on one thread, for `cargo xtask bench masks`.

The arguments are a mask's name and the tokens. It prints a line of JSON.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Rule = Callable[[Tensor, Tensor], Tensor]


def rule(name: str, tokens: int) -> Rule:
    """Whether each query sees each key."""
    prefix, blocks = 2048, tokens // 128
    answer = (tokens - prefix) // 8
    drawn = torch.randint(blocks, (blocks, 12))
    table = torch.zeros(blocks, blocks, dtype=torch.bool).scatter(1, drawn, True)

    def shared_prefix(query: Tensor, key: Tensor) -> Tensor:
        same = (query - prefix) // answer == (key - prefix) // answer
        return (key <= query) & ((key < prefix) | same)

    rules: dict[str, Rule] = {
        "shared-prefix": shared_prefix,
        "first-tokens": lambda q, k: (k <= q) & ((k < 4) | (q - k <= 1024)),
        "random-blocks": lambda q, k: table[q // 128, k // 128],
    }
    return rules[name]


def seconds_per_pair(name: str, tokens: int) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sees, every = rule(name, tokens), torch.arange(tokens)
    mask = create_block_mask(
        lambda _entry, _head, query, key: sees(query, key), 1, 1, tokens, tokens, "cpu"
    )
    q, k, v = torch.randn(3, 1, 1, tokens, 64)
    attend = torch.compile(flex_attention)

    # The warm-up compiles, and shows that the mask is the right one.
    row = tokens - 100
    scores = k[0, 0] @ q[0, 0, row] / 8
    exact = scores.where(sees(every[row], every), -torch.inf).softmax(0) @ v[0, 0]
    got = attend(q, k, v, block_mask=mask)[0, 0, row]
    torch.testing.assert_close(got, exact, atol=1e-4, rtol=0)

    times = []
    for _ in range(3):
        start = time.perf_counter()
        attend(q, k, v, block_mask=mask)
        times.append(time.perf_counter() - start)
    pairs = sum(int(sees(rows[:, None], every).sum()) for rows in every.split(512))
    return statistics.median(times) / pairs


if __name__ == "__main__":
    print(
        json.dumps(
            {"seconds_per_pair": seconds_per_pair(sys.argv[1], int(sys.argv[2]))}
        )
    )
