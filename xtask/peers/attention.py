"""Times CPU attention from Python, other engines' and ours, for `cargo xtask bench`.

Answers each job on stdin, a line of JSON, with a line of JSON. An argument names the folder
of llama.cpp's ggml libraries.
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


@dataclass
class Job:
    engine: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    tokens: int
    head_dim: int
    dtype: str
    causal: bool
    backward: bool
    threads: int
    repeat: int


# An engine's version, and a call that gives [batch, heads, queries, head size].
Engine = Iterator[tuple[str, Callable[[], torch.Tensor]]]


def passes(
    job: Job, attend: Callable[..., torch.Tensor], *rows: torch.Tensor
) -> Callable[[], torch.Tensor]:
    inputs = [x.detach().requires_grad_(job.backward) for x in rows]
    grad_out = torch.randn_like(rows[0])

    def call() -> torch.Tensor:
        out = attend(*inputs)
        if job.backward:
            torch.autograd.grad(out, inputs, grad_out)
        return out

    return call


@contextmanager
def pytorch(job: Job, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Engine:
    grouped = job.kv_heads < job.heads
    attend = partial(
        scaled_dot_product_attention, is_causal=job.causal, enable_gqa=grouped
    )
    # Fail rather than fall back to the unfused path, which would be an easier peer.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        yield torch.__version__, passes(job, attend, q, k, v)


@contextmanager
def ours(job: Job, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Engine:
    import ring_attention as ra

    with ra.Ring() as ring:
        attend = ring.prepare(job.tokens, queries=job.queries, causal=job.causal)
        yield ra.__version__, passes(job, attend, q, k, v)


@contextmanager
def onnx_runtime(job: Job, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Engine:
    import onnxruntime
    from onnx import TensorProto, helper

    # Its own operators, each on the path that models are optimised into.
    tensors = {"q": q, "k": k, "v": v}
    feeds = {name: x.transpose(1, 2).flatten(2).numpy() for name, x in tensors.items()}
    if job.causal:
        feeds["last"] = torch.full([job.batch], job.tokens - 1).int().numpy()
        feeds["all"] = torch.tensor([job.tokens]).int().numpy()
        inputs, outputs = ["q", "k", "v", "", "", "last", "all"], ["out", "ks", "vs"]
        name, heads = "GroupQueryAttention", {"kv_num_heads": job.kv_heads}
    else:
        name, inputs, outputs, heads = "MultiHeadAttention", list(feeds), ["out"], {}
    domain = "com.microsoft"
    node = helper.make_node(name, inputs, outputs, domain=domain, num_heads=job.heads)
    node.attribute.extend(helper.make_attribute(*pair) for pair in heads.items())
    graph = helper.make_graph(
        [node],
        "attention",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in outputs],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def call() -> torch.Tensor:
        out = torch.from_numpy(session.run(["out"], feeds)[0])
        return out.unflatten(2, (job.heads, -1)).transpose(1, 2)

    yield onnxruntime.__version__, call


class Arena(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("buffer", ctypes.c_void_p),
        ("no_alloc", ctypes.c_bool),
    )


@contextmanager
def llama_cpp(job: Job, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Engine:
    library = ctypes.CDLL(str(Path(sys.argv[1]) / "libggml.so"))

    def ggml(name: str, *arguments: Any, returns: Any = ctypes.c_void_p) -> Any:
        function = getattr(library, f"ggml_{name}")
        function.restype = returns
        result = function(*arguments)
        return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result

    def tensor(x: torch.Tensor) -> Any:
        kind, sizes = int(x.dtype == torch.half), map(ctypes.c_int64, x.shape[::-1])
        made = ggml("new_tensor_4d", arena, kind, *sizes)
        ctypes.memmove(ggml("get_data", made), x.data_ptr(), x.nbytes)
        return made

    ggml("backend_load_all_from_path", sys.argv[1].encode())
    backend = ggml("backend_init_by_type", 0, None)
    registry = ggml("backend_dev_backend_reg", ggml("backend_get_device", backend))
    setter = ggml(
        "backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads"
    )
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter.value)(
        backend, job.threads
    )

    size = 2 * (q.nbytes + k.nbytes + job.queries * job.tokens) + (16 << 20)
    arena, mask = ggml("init", Arena(size, None, False)), None
    if job.causal:
        hidden = torch.full([job.queries, job.tokens], -torch.inf, dtype=torch.half)
        mask = tensor(hidden.triu(1)[None, None])
    numbers = map(ctypes.c_float, [job.head_dim**-0.5, 0, 0])
    out = ggml("flash_attn_ext", arena, *map(tensor, (q, k, v)), mask, *numbers)
    graph = ggml("new_graph", arena)
    ggml("build_forward_expand", graph, out)
    floats = (ctypes.c_float * q.numel()).from_address(ggml("get_data", out).value)

    def call() -> torch.Tensor:
        ggml("backend_graph_compute", backend, graph)
        rows = torch.frombuffer(floats, dtype=torch.float)
        return rows.view(job.batch, job.queries, job.heads, -1).transpose(1, 2)

    yield "ggml " + ggml("version", returns=ctypes.c_char_p).decode(), call
    ggml("free", arena)
    ggml("backend_free", backend)


ENGINES = {
    "PyTorch": pytorch,
    "ONNX Runtime": onnx_runtime,
    "llama.cpp": llama_cpp,
    "ring-attention": ours,
}
DTYPES = {"bf16": torch.bfloat16, "f16": torch.half, "f32": torch.float}


def measure(job: Job) -> dict[str, float | str]:
    torch.set_num_threads(job.threads)
    dtype = DTYPES[job.dtype]
    q = torch.randn(job.batch, job.heads, job.queries, job.head_dim).to(dtype)
    k, v = torch.randn(2, job.batch, job.kv_heads, job.tokens, job.head_dim).to(dtype)
    with ENGINES[job.engine](job, q, k, v) as (version, call):
        # The warm-up also shows that the engine was asked for the right thing.
        row = job.queries // 2
        keys = row + 1 if job.causal else job.tokens
        scores = k[0, -1, :keys].float() @ q[0, -1, row].float() * job.head_dim**-0.5
        exact = scores.softmax(0) @ v[0, -1, :keys].float()
        atol = max(1e-4, torch.finfo(dtype).eps)
        torch.testing.assert_close(call()[0, -1, row].float(), exact, atol=atol, rtol=0)
        times = []
        for _ in range(job.repeat):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "version": version}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(measure(Job(**json.loads(line)))), flush=True)
