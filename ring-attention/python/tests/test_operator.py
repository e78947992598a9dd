"""The operators under PyTorch's own machinery."""

import gc

import pytest
import torch
from ranks import on_ring
from test_attention import HEADS, inputs
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ring_attention as ra

OPERATORS = torch.ops.ring_attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck_passes(dtype):
    attention = ra.Ring().prepare(9, causal=True)
    plan, seed = attention._handle, torch.tensor(5)
    tensors = [*inputs(9, dtype), torch.randn(HEADS), torch.randn(1, 1, 9, 9)]
    rest = (torch.rand(1, 1, 1, 9) < 0.9, torch.rand(HEADS), 0.3, 5.0, 0.2)
    torch.library.opcheck(OPERATORS.forward, (plan, None, False, *tensors[:3], *[None] * 6, 0.0))

    out, lse, *state = OPERATORS.forward(plan, seed, True, *tensors, *rest)
    wanted = [True, False, True, True, True]
    torch.library.opcheck(OPERATORS.backward, (plan, wanted, out, lse, out, *state, *tensors, *rest))

    tensors = [x.requires_grad_() for x in tensors]
    torch.library.opcheck(OPERATORS.forward, (plan, seed, True, *tensors, *rest))
    torch.library.opcheck(OPERATORS.gather, (plan, tensors[0], 2, False, attention.positions, 9))


def block(attention, q, k, v, sinks):
    own = [attention.shard(x, 2) for x in (q * 2, k, v)]
    out, lse = attention(*own, sinks=sinks, softcap=4.0, return_lse=True)
    return attention.gather(out, 2).sin().sum() + attention.gather(lse, 2).sum()


def check_compiled(ring, backend):
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for tokens, options in [(22, {}), (22, {"window": (3, 0)}), (30, {"strategy": "ulysses"})]:
        torch.manual_seed(tokens)
        attention = ring.prepare(tokens, causal=True, **options)
        given = [x.requires_grad_() for x in (*inputs(tokens), torch.randn(HEADS))]
        got, want = compiled(attention, *given), block(attention, *given)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(torch.autograd.grad(got, given), torch.autograd.grad(want, given))
        torch.compiler.set_stance("fail_on_recompile")


@pytest.mark.parametrize(("ranks", "backend"), [(2, "aot_eager"), (1, "inductor")])
def test_one_compiled_graph_serves_every_plan(ranks, backend):
    on_ring(ranks, check_compiled, backend)


def test_autocast_computes_in_its_dtype():
    attention, rows = ra.Ring().prepare(9), [x.requires_grad_() for x in inputs(9)]
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(rows[0], rows[1].half(), rows[2])
    assert torch.equal(out, attention(rows[0].bfloat16(), rows[1].half().bfloat16(), rows[2].bfloat16()))
    out.sum().backward()
    assert [x.grad.dtype for x in rows] == [torch.float32] * 3


def check_dropout(ring):
    torch.manual_seed(0)
    whole = inputs(20)

    def run(ring, wrap, seed):
        attention = ring.prepare(20, causal=True)
        rows = [attention.shard(x, 2).requires_grad_() for x in whole]
        torch.manual_seed(seed)
        out = wrap(lambda *rows: attention(*rows, dropout_p=0.5), *rows)
        torch.rand(3)
        out.square().sum().backward()
        return [attention.gather(x, 2) for x in (out.detach(), *(x.grad for x in rows))]

    def call(function, *rows):
        return function(*rows)

    # Only rank 0's generator counts.
    plain = run(ring, call, ring.rank)
    alone = ra.Ring(torch.distributed.new_subgroups(1)[0])
    torch.testing.assert_close(plain, run(alone, call, 0))
    assert not torch.equal(plain[0], run(ring, call, 7)[0])
    for wrap in (
        lambda *arguments: checkpoint(*arguments, use_reentrant=True),
        lambda *arguments: checkpoint(*arguments, use_reentrant=False),
    ):
        torch.testing.assert_close(run(ring, wrap, ring.rank), plain)


def test_dropout_follows_the_generator_and_checkpointing_repeats_it():
    on_ring(2, check_dropout)


def test_dropout_compiles_with_no_graph_break():
    attention, (q, k, v) = ra.Ring().prepare(20), inputs(20)
    compiled = torch.compile(lambda v: attention(q, k, v, dropout_p=0.5), backend="aot_eager", fullgraph=True)
    out = compiled(v.requires_grad_())
    assert not torch.equal(out, compiled(v))
    # The output is linear in v, so this holds only if both passes drop the same weights.
    torch.testing.assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())


def test_saved_tensors_can_be_offloaded_and_outlive_their_plan():
    rows = [x.requires_grad_() for x in inputs(9)]
    want = torch.autograd.grad(ra.Ring().prepare(9)(*rows).sum(), rows)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        out = ra.Ring().prepare(9)(*rows)
    gc.collect()
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), rows, retain_graph=True), want, atol=0, rtol=0
        )


def test_a_plan_is_freed_with_its_last_graph():
    owners = ra._operators._owners
    gc.collect()
    before = len(owners)
    out = ra.Ring().prepare(9)(*(x.requires_grad_() for x in inputs(9)))
    assert len(owners) == before + 1
    del out
    assert len(owners) == before


def test_a_second_derivative_is_an_error():
    rows = [x.requires_grad_() for x in inputs(9)]
    first = torch.autograd.grad(ra.Ring().prepare(9)(*rows).square().sum(), rows, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first[0].sum().backward()


def test_whatever_watches_pytorchs_calls_sees_the_operator():
    attention, rows = ra.Ring().prepare(9), inputs(9)
    want, other = attention(*rows), inputs(9)
    graph = make_fx(lambda *rows: attention(*rows))(*rows)
    assert torch.equal(graph(*other), attention(*other))
    assert torch.equal(attention(torch._neg_view(-rows[0]), *rows[1:]), want)
    assert attention(*(x.to("meta") for x in rows)).shape == want.shape

    rows = [x.requires_grad_() for x in rows]
    direct = torch.autograd.grad(attention(*rows).square().sum(), rows)
    with torch.profiler.profile():
        dispatched = torch.autograd.grad(attention(*rows).square().sum(), rows)
    torch.testing.assert_close(dispatched, direct, atol=0, rtol=0)
