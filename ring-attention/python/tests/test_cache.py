"""The paged cache."""

import pytest
import torch
from ranks import assert_same_on_all_ranks, on_ring
from torch.nn.functional import scaled_dot_product_attention

import ring_attention as ra

# What a token takes in one layer.
ROW = 2 * (8 + 8) * 4


def rows(tokens, seed):
    """q, k and v, on the first axis."""
    return torch.randn(3, 1, 2, tokens, 8, generator=torch.Generator().manual_seed(seed))


def call(step, x, layer=0, **options):
    return step.gather(step(*step.shard(x, 3), layer=layer, **options), 2)


def causal(x, window=None, first_tokens=0):
    query, key = torch.arange(x.shape[3])[:, None], torch.arange(x.shape[3])
    mask = key <= query
    if window is not None:
        mask &= (key >= query - window) | (key < first_tokens)
    return scaled_dot_product_attention(*x.double(), attn_mask=mask).float()


def check_serving(ring):
    cache, prompt, other = ring.cache(2, windows=[None, 9], first_tokens=2), rows(70, 0), rows(5, 1)
    masks = [{}, {"window": 9, "first_tokens": 2}]
    a, b = cache.add(), cache.add()
    step = cache.step([(a, 70), ra.Tokens(b, 5, bidirectional=[(0, 5)])])
    assert step.gather(step.positions, 0).tolist() == [*range(70), *range(5)]
    for layer in (1, 0):
        want = torch.cat([causal(prompt, **masks[layer]), scaled_dot_product_attention(*other)], 2)
        torch.testing.assert_close(call(step, torch.cat([prompt, other], 3), layer), want)

    # Two branches of drafts, of which a fork keeps the other.
    drafts, paths = rows(4, 2), ([0, 2], [1, 3])
    step = cache.step([ra.Drafts(a, torch.tensor([-1, -1, 0, 1]))])
    assert step.gather(step.positions, 0).tolist() == [70, 70, 71, 71]
    pasts = [torch.cat([prompt, drafts[..., path, :]], 3) for path in paths]
    for layer, mask in enumerate(masks):
        got = call(step, drafts, layer)
        for path, past in zip(paths, pasts, strict=True):
            torch.testing.assert_close(got[:, :, path], causal(past, **mask)[:, :, 70:])
    fork = cache.fork(a)
    cache.keep(a, 2)
    cache.keep(fork, 3)

    # A third sequence is the fork, moved through plain tensors.
    saved = [cache.read(fork, layer) for layer in range(2)]
    assert torch.equal(saved[0][1], pasts[1][2]) and saved[1][0].shape == (1, 2, 2 + 9, 8)
    moved = cache.load(72)
    for layer, (k, v) in enumerate(saved):
        cache.write(moved, layer, k, v)
    step, last = cache.padded_step([(a, 1), (fork, 1), (moved, 1)]), rows(1, 3)
    assert step.gather(step.position_ids, 1).tolist() == [[72]] * 3
    for layer, mask in enumerate(masks):
        want = [causal(torch.cat([pasts[it], last], 3), **mask)[:, :, 72:] for it in (0, 1, 1)]
        torch.testing.assert_close(call(step, last.expand(3, 3, 2, 1, 8), layer), torch.cat(want))
    for sequence in (a, b, fork, moved):
        cache.remove(sequence)
    assert (cache.nbytes, cache.reserved_bytes, cache.free_bytes) == (0, 0, None)


def test_prompts_drafts_forks_and_moved_sequences_get_attention_over_their_past():
    on_ring(3, check_serving)


def check_limits(ring):
    x = rows(65, 0)
    for dtype, low, high in (("int8", 1e-4, 0.03), ("fp8", 1e-3, 0.2)):
        cache = ring.cache(1, dtype=dtype)
        got = call(cache.step([(cache.add(), 64)]), x[..., :64, :])
        assert low < (got - causal(x)[:, :, :64]).abs().max() < high
        assert cache.nbytes == 32 * 2 * 2 * (8 + 4)
        assert_same_on_all_ranks(got)

    cache = ring.cache(1, budget=32 * ROW)
    a = cache.add()
    call(cache.step([(a, 63)]), x[..., :63, :])
    with pytest.raises(ra.CacheFullError, match=f"needs {16 * ROW} more bytes on each rank"):
        cache.step([(a, 2)])
    assert (cache.length(a), cache.nbytes, cache.free_bytes) == (63, 32 * ROW, 0)

    step, new = cache.step([(a, 1)]), x[..., 63:64, :]
    for wrong, text in [
        (lambda: call(step, new, layer=1), "no layer 1 in a cache of 1"),
        (lambda: call(step, new, layer="0"), "layer is '0', but must be an integer"),
        (lambda: call(step, new.clone().requires_grad_()), "use torch.no_grad"),
        (lambda: call(step, new.half()), "layer 0 of the cache has 2 heads of 8 in f32"),
        (lambda: cache.step([a]), r"a step takes \(sequence, tokens\)"),
        (lambda: cache.step([(a, -1)]), "tokens is -1"),
        (lambda: cache.step([ra.Drafts(a, [-2])]), "a parent is -2"),
        (lambda: cache.step([(a, 1)]), "only 0 of the cache's 1 layers"),
        (lambda: cache.truncate(7, 0), "no sequence 7"),
        (lambda: cache.read(a, None), "layer is None"),
        (lambda: ring.cache(2, dtype="int4"), "int8"),
        (lambda: ring.cache(2, window=(5, 0)), "must be an integer"),
        (lambda: ring.cache(3, windows=[5, None]), "2 windows, but the cache has 3 layers"),
    ]:
        with pytest.raises(ValueError, match=text):
            wrong()

    # The compiler keeps a call whose result is not used.
    torch.compile(lambda x: [step(*x, layer=0), x + 1][1], backend="aot_eager")(step.shard(new, 3))
    assert torch.equal(cache.read(a, 0)[0], x[1, ..., :64, :])


def test_8_bits_are_near_and_what_is_refused_changes_nothing():
    on_ring(2, check_limits)
