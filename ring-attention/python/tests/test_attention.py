"""Attention itself, against its definition in float64."""

import itertools
import random

import pytest
import torch
from ranks import on_ring, summed

import ring_attention as ra

BATCH, HEADS, KV_HEADS, SIZE, VALUE_SIZE = 2, 4, 2, 8, 6


def reference(q, k, v, seen, scale=SIZE**-0.5, softcap=None, alibi_slopes=None, sinks=None, bias=None):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        index = torch.arange(q.shape[2])
        scores = scores - alibi_slopes[:, None, None] * (index[:, None] - index).abs()
    scores = scores.masked_fill(~seen, -1e30)
    sink = torch.full((HEADS,), -1e29) if sinks is None else sinks
    lse = torch.logaddexp(scores.logsumexp(-1), sink[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


def inputs(tokens, dtype=torch.float32):
    shapes = ((HEADS, SIZE), (KV_HEADS, SIZE), (KV_HEADS, VALUE_SIZE))
    return [torch.randn(BATCH, tokens, heads, size).to(dtype).transpose(1, 2) for heads, size in shapes]


def causal(tokens):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


def check_case(ring, seed, strategy, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tokens, left = rng.choice([1, 2, 37, 70]), rng.choice([-1, 9])
    layout = rng.choice(["auto", "contiguous", "zigzag", "striped", "balanced"])
    attention = ring.prepare(tokens, causal=True, window=(left, -1), layout=layout, strategy=strategy)
    seen = causal(tokens) if left < 0 else causal(tokens).triu(-left)
    fixed = {"softcap": rng.choice([None, 3.0]), "alibi_slopes": rng.choice([None, torch.rand(HEADS)])}
    bias = torch.randn(1, HEADS, rng.choice([1, tokens]), tokens)
    given = [*inputs(tokens, dtype), torch.randn(HEADS), bias]
    wanted = [rng.random() < 0.7 for _ in given]
    wanted[rng.randrange(5)] = True
    upstream = [torch.randn(BATCH, HEADS, tokens, VALUE_SIZE).to(dtype), torch.randn(BATCH, HEADS, tokens)]

    exact = [x.double().requires_grad_() for x in given]
    want = reference(*exact[:3], seen, sinks=exact[3], bias=exact[4], **fixed)
    torch.autograd.backward(want, [x.double() for x in upstream])

    *rows, sinks, bias = (x.requires_grad_(on) for x, on in zip(given, wanted, strict=True))
    bias = bias if bias.shape[2] == 1 else attention.shard(bias, 2)
    own = attention(*(attention.shard(x, 2) for x in rows), sinks=sinks, bias=bias, return_lse=True, **fixed)
    got = [attention.gather(x, 2) for x in own]
    torch.autograd.backward(got, upstream)

    got += [summed(x.grad.double()) for x in itertools.compress(given, wanted)]
    want = [*want, *(x.grad for x in itertools.compress(exact, wanted))]
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * max(1, theirs.abs().max()), (seed, strategy, dtype)


def check_cases(ring):
    strategies = ("auto", "ring", "all-gather", "ulysses", "hybrid")
    cases = itertools.product(strategies, (torch.float32, torch.bfloat16, torch.float16), range(4))
    for seed, (strategy, dtype, _) in enumerate(cases):
        check_case(ring, seed, strategy, dtype)


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_results_and_gradients_are_right_under_every_strategy(ranks):
    on_ring(ranks, check_cases)


def check_masks(ring):
    torch.manual_seed(0)
    i, j = torch.arange(12)[:, None], torch.arange(12)
    documents = (i < 5) == (j < 5)
    packed = ring.prepare(12, cu_seqlens=[0, 5, 12], causal=True, window=(1, 0))
    ranges = torch.tensor([[0, 2], [7, 9]]).expand(1, 12, 2, 2)
    per_entry = torch.tensor([3, 9])[:, None, None, None]
    for attention, seen in [
        (packed, documents & (j <= i) & (j >= i - 1)),
        (packed.with_mask(), documents),
        (packed.with_mask(key_ranges=ranges), documents & (j % 7 < 2)),
        (ring.prepare(12, position_ids=torch.cat([j[:5], j[:7]]).int()), documents),
        (ring.prepare(12, key_lengths=[3, 9]), j < per_entry),
        (ring.prepare(12, left_padding=[3, 9]), j >= per_entry),
        (ring.prepare(12, causal=True, query_offset=[3, 9]), j <= i + per_entry),
        (ring.prepare(12, window=(2, 0), first_tokens=1), (j <= i) & ((j >= i - 2) | (j == 0))),
        (ring.prepare(12, causal=True, token_ranks=(j % 4 == 0).long()), j <= i),
    ]:
        rows = inputs(12)
        got = attention.gather(attention(*(attention.shard(x, 2) for x in rows)), -2)
        torch.testing.assert_close(got, reference(*rows, seen)[0])
    assert attention.positions.tolist() == [[1, 2, 3, 5, 6, 7, 9, 10, 11], [0, 4, 8]][ring.rank]

    short = ring.prepare(12, queries=3, causal=True)
    q, k, v = inputs(12)
    got = short(short.shard(q[:, :, 9:], 2), short.shard_keys(k, 2), short.shard_keys(v, 2))
    torch.testing.assert_close(short.gather(got, 2), reference(q, k, v, j <= i)[0][:, :, 9:])
    assert torch.equal(short.gather_keys(short.key_positions, 0), j)


def test_each_option_of_prepare_gives_its_mask():
    on_ring(2, check_masks)


def test_any_strides_are_read_and_the_output_follows_the_order_of_q():
    attention = ra.Ring().prepare(9, causal=True)
    fused = torch.randn(BATCH, 9, 3, HEADS, 2 * SIZE)
    for view in (fused[..., :SIZE], fused[..., ::2], fused[:1, ..., SIZE:].expand(3, -1, -1, -1, -1)):
        rows = [x.transpose(1, 2) for x in view.unbind(2)]
        assert torch.equal(attention(*rows), attention(*(x.contiguous() for x in rows)))
        assert attention(*rows).transpose(1, 2).is_contiguous()


def test_strided_inputs_are_not_copied_by_pytorch():
    attention, rows = ra.Ring().prepare(9), [x.requires_grad_() for x in inputs(9)]
    upstream = torch.randn(BATCH, 9, HEADS, VALUE_SIZE).transpose(1, 2)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(attention(*rows), rows, upstream)
    names = {event.name for event in profile.events()}
    assert {"ring_attention::forward", "ring_attention::backward"} <= names
    assert "aten::copy_" not in names


def check_refusals(ring):
    attention = ring.prepare(8)
    q, k, v = (attention.shard(x, 2) for x in inputs(8))
    freed = q.clone()
    freed.untyped_storage().resize_(0)
    for call, text in [
        (lambda: attention(q[0], k, v), r"q is \[4, 4, 8\], k is \[2, 2, 4, 8\]"),
        (lambda: attention(q, None, v), "k is of type NoneType"),
        (lambda: attention(q.to_sparse(), k, v), "q is a nested or sparse tensor"),
        (lambda: attention(freed, k, v), "q has shape .* but its memory is freed"),
        (lambda: attention(*inputs(8)), "q has 8 tokens on axis 2, but rank . holds 4 of the 8"),
        (lambda: attention(q[:, :3], k, v), "k has 2 heads, which does not divide the 3 heads of q"),
        (lambda: attention(q, k.half(), v), "k is f16, but q is f32"),
        (lambda: attention(q.double(), k, v), "q is f64"),
        (lambda: attention(q, k, v.cfloat()), "v is torch.complex64"),
        (
            lambda: attention(q, k, v, bias=torch.zeros(4, 8)),
            r"bias has shape \[4, 8\], but must have 4 axes",
        ),
        (lambda: attention(q, k, v, bias=torch.zeros(1, 1, 4, 7)), r"bias has shape \[1, 1, 4, 7\]"),
        (lambda: attention(q, k, v, visible=torch.ones(1, 1, 1, 8)), "visible is f32, not bool"),
        (lambda: attention(q, k, v, sinks=torch.zeros(2, 2)), r"sinks has shape \[2, 2\]"),
        (lambda: attention(q, k, v, sinks=[0.0] * 4), "sinks is of type list"),
        (lambda: attention(q, k, v, alibi_slopes=torch.ones(4, requires_grad=True)), "has no gradient"),
        (lambda: attention(q, k, v, scale="1"), "scale, softcap and dropout_p must be numbers"),
        (lambda: attention(q, k, v, softcap=-1.0), "the softcap is -1"),
        (lambda: attention(q, k, v, dropout_p=1.0), "dropout is 1"),
        (lambda: attention.shard(q, 2), r"\[2, 4, 4, 8\], whose dim 2 does not hold the 8 tokens"),
        (lambda: attention.gather(q, 3), r"\[2, 4, 4, 8\], whose dim 3 does not hold the 4 tokens"),
        (lambda: attention.gather(q, 4), "has no dim 4"),
        (lambda: ring.prepare(-1), "tokens is -1"),
        (lambda: ring.prepare(2**40), "1099511627776"),
        (lambda: ring.prepare(8.0), "tokens is 8.0, but must be an integer"),
        (lambda: ring.prepare(8, window=4), r"window is 4, but must be \(left, right\)"),
        (lambda: ring.prepare(8, window=(-2, 0)), "a side of window is -2"),
        (lambda: ring.prepare(8, layout="zig"), 'layout is "zig", not one of'),
        (lambda: ring.prepare(8, cu_seqlens=[0, 9]), "cu_seqlens"),
        (lambda: ring.prepare(8, cu_seqlens=[0.0, 8.0]), "cu_seqlens is torch.float32"),
        (lambda: ring.prepare(8, cu_seqlens=[0, 8], position_ids=range(8)), "both give documents"),
        (lambda: ring.prepare(8, key_lengths=[-3]), "key_lengths holds -3"),
        (lambda: ring.prepare(8, position_ids=[[0, 1]]), r"position_ids has shape \[1, 2\], not \[8\]"),
        (lambda: ring.prepare(8, key_ranges=torch.zeros(8, 2).long()), r"key_ranges has shape \[8, 2\]"),
        (lambda: ring.prepare(8, token_ranks=[2] * 8), r"token_ranks\[0\] is 2, but there are 2 ranks"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    assert attention(q, k, v).shape == (BATCH, HEADS, 4, VALUE_SIZE)


def test_bad_input_is_named_and_the_ring_goes_on():
    on_ring(2, check_refusals)


def test_a_tensor_on_another_device_is_refused_by_name():
    attention, (q, k, v) = ra.Ring().prepare(4), inputs(4)
    # The kernel is called by its key, because the dispatcher sends meta tensors elsewhere.
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    arguments = (attention._handle, None, False, q, k.to("meta"), v, *[None] * 6, 0.0)
    with pytest.raises(ValueError, match="k is on meta, but only CPU and CUDA tensors are supported"):
        torch.ops.ring_attention.forward.default.redispatch(keys, *arguments)
