"""CUDA tensors, on the driver of `cargo xtask simulate`."""

import ctypes
import logging.handlers
import os
import types

import pytest
import simulated
import tiny
import torch
from ranks import on_processes, on_ring, summed
from test_attention import BATCH, HEADS, VALUE_SIZE, causal, inputs, reference
from tiny import assert_near

import ring_attention as ra
from ring_attention._transformers import replicas

pytestmark = pytest.mark.skipif(not simulated.is_present(), reason="needs `cargo xtask simulate`")
TOKENS = 37


def results(attention, device, given, upstream, **options):
    """The output, the log-sum-exp, and the gradients of q, k, v, the sinks and the bias."""
    given = [x.to(device).detach().requires_grad_() for x in given]
    q, k, v, sinks, bias = given
    rows = [attention.shard(x, 2) for x in (q, k, v)]
    own = attention(*rows, sinks=sinks, bias=attention.shard(bias, 2), return_lse=True, **options)
    whole = [attention.gather(x, 2) for x in own]
    gradients = torch.autograd.grad(whole, given, [x.to(device) for x in upstream])
    assert all(x.device == q.device for x in (*whole, *gradients))
    return [x.detach().cpu() for x in whole] + [summed(x.cpu().float()) for x in gradients]


def check_routes():
    gpu, rings = simulated.use_gpu(torch.distributed.get_rank()), [ra.Ring(), ra.Ring(backend="tcp")]
    for dtype, strategy, tolerance in [(torch.float32, "ring", 1e-5), (torch.bfloat16, "ulysses", 2**-6)]:
        torch.manual_seed(0)
        given = [*inputs(TOKENS, dtype), torch.randn(HEADS), torch.randn(1, HEADS, TOKENS, TOKENS)]
        upstream = torch.randn(BATCH, HEADS, TOKENS, VALUE_SIZE).to(dtype), torch.randn(BATCH, HEADS, TOKENS)
        exact = [x.double().requires_grad_() for x in given]
        want = reference(*exact[:3], causal(TOKENS), sinks=exact[3], bias=exact[4])
        want = [*want, *torch.autograd.grad(want, exact, [x.double() for x in upstream])]
        direct, staged = (
            results(ring.prepare(TOKENS, causal=True, strategy=strategy), gpu.device, given, upstream)
            for ring in rings
        )
        for ours, same, theirs in zip(direct, staged, want, strict=True):
            torch.testing.assert_close(ours, same, atol=0, rtol=0)
            assert (ours - theirs).abs().max() <= tolerance * max(1, theirs.abs().max())
    torch.distributed.barrier()
    return True


def test_both_routes_give_the_same_bits_and_those_are_right():
    assert on_processes(2, check_routes) == [True, True]


def check_queue(ring):
    gpu, attention = simulated.use_gpu(ring.rank), ring.prepare(TOKENS, causal=True, strategy="ring")
    torch.manual_seed(0)
    # Each starts 4 bytes past a multiple of 16.
    given = [torch.nn.functional.pad(attention.shard(x, 2), (1, 0)) for x in inputs(TOKENS)]
    upstream = torch.randn(BATCH, HEADS, len(attention.positions), VALUE_SIZE)

    def prepared(device):
        rows, gradient = [x.to(device)[..., 1:].requires_grad_() for x in given], upstream.to(device)

        def step():
            out = attention(*rows)
            return out, *torch.autograd.grad(out, rows, gradient)

        return step

    want, step = prepared("cpu")(), prepared(gpu.device)
    step()
    gpu.synchronize()
    # A step that waited for the stream would hang.
    release, allocations = ctypes.c_uint32(0), gpu.allocations
    gpu.call("standInHold", gpu.stream, ctypes.byref(release))
    got = step()
    release.value = 1
    assert gpu.allocations > allocations
    torch.testing.assert_close([x.cpu() for x in got], list(want))


def test_a_step_joins_the_current_stream_with_pytorchs_memory_and_does_not_wait_for_it():
    on_ring(2, check_queue)


def check_fallback():
    os.environ["COMM_NCCL_LIBRARY"] = "/no/libnccl.so.2"
    logging.getLogger("ring_attention").addHandler(log := logging.handlers.BufferingHandler(100))
    with ra.Ring() as ring:
        device, attention = simulated.use_gpu(ring.rank).device, ring.prepare(TOKENS)
        for _ in range(2):
            attention(*(attention.shard(x, 2).to(device) for x in inputs(TOKENS))).cpu()
    return [record.getMessage() for record in log.buffer]


def test_a_ring_without_nccl_goes_on_and_says_why_once():
    (warning,), silent = on_processes(2, check_fallback)
    assert "through host memory" in warning and "/no/libnccl.so.2" in warning and not silent


def check_refusals(ring):
    gpu, attention = simulated.use_gpu(0), ring.prepare(TOKENS)
    q, k, v = inputs(TOKENS)
    with pytest.raises(ValueError, match="k is on cpu, but the call is on cuda:0"):
        attention(q.to(gpu.device), k, v.to(gpu.device))
    with pytest.raises(ValueError, match="v is on cuda:0, but the call is on cpu"):
        attention(q, k, v.to(gpu.device))
    torch.cuda.is_current_stream_capturing = lambda: True
    with pytest.raises(ValueError, match="cannot be captured"):
        attention(*(x.to(gpu.device) for x in (q, k, v)))
    attention(q, k, v)


def test_tensors_on_two_devices_and_cuda_graphs_are_refused():
    on_ring(1, check_refusals)


def check_model(ring):
    device = simulated.use_gpu(ring.rank).device
    plain = tiny.model()
    # Rank 0's weights must replace the others. That is done for plain parameters, which these pose as.
    replicas.nn = types.SimpleNamespace(Parameter=simulated.OnGpu)
    split = ra.parallelize(tiny.model(seed=ring.rank).to(device), ring)
    for name, batch in tiny.batches().items():
        got = split(**{key: x.to(device) for key, x in batch.items()}, use_cache=False).loss
        want = plain(**batch, use_cache=False).loss
        assert_near(got.cpu(), want, name)
        got.backward()
        want.backward()
    for (name, got), want in zip(split.named_parameters(), plain.parameters(), strict=True):
        assert_near(got.grad.cpu(), want.grad, name)

    options = {"max_new_tokens": 3, "do_sample": True}
    torch.manual_seed(0)
    want = plain.eval().generate(tiny.tokens(), **options)
    torch.manual_seed(ring.rank)
    assert split.eval().generate(tiny.tokens().to(device), **options).tolist() == want.tolist()


def test_a_parallel_model_trains_and_samples_as_on_the_cpu():
    on_ring(2, check_model)
