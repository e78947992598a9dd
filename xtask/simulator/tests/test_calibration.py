"""PTX from another compiler must give f64's answers, or the simulator has misread a layout."""

from ctypes import c_int32, c_int64, c_uint64
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import triton
import triton_kernels as kernels
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from driver import Array, Stream, tensor_map

HALVES = ["fp16", "bf16"]
SWIZZLES = [0, 32, 64, 128]


def encode(values: Array, dtype: str) -> Array:
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype({"fp16": np.float16, "fp32": np.float32}[dtype])


def numbers(*shape: int) -> Array:
    """Every type holds these exactly, and f32 holds the sums of their products."""
    return np.random.default_rng(shape).integers(-127, 128, shape) / 64


@dataclass
class Tensor:
    """With a box, the kernel takes it by a tensor map."""

    values: Array
    dtype: str = "fp32"
    box: tuple[int, ...] = ()
    swizzle: int = 128

    def kind(self) -> str:
        if not self.box:
            return f"*{self.dtype}"
        layout = NVMMASharedLayout(self.swizzle, int(self.dtype[2:]), len(self.box))
        return f"tensordesc<{self.dtype}{list(self.box)},{layout!r}>"


def run(
    kernel: Any, *arguments: Any, arch: int = 90, warps: int = 4, blocks: int = 1
) -> tuple[list[Array], str]:
    """Gives what the tensors hold afterwards, in f64, and the PTX."""
    signature, constants, hints = {}, {}, {}
    for index, (parameter, argument) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", argument
            continue
        signature[parameter.name] = argument.kind() if isinstance(argument, Tensor) else "i32"
        if not argument.box if isinstance(argument, Tensor) else argument % 16 == 0:
            hints[index,] = [["tt.divisibility", 16]]
    source = (GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource)(
        kernel, signature, constants, hints
    )
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": warps, "num_stages": 3})

    stream, maps, tensors = Stream(), iter(compiled.metadata.tensordesc_meta or []), []
    passed: list[Any] = []
    for argument in arguments[: len(arguments) - len(constants)]:
        if not isinstance(argument, Tensor):
            passed.append(c_int32(argument))
            continue
        stored = np.ascontiguousarray(encode(argument.values, argument.dtype))
        address = stream.upload(stored)
        tensors.append((address, stored))
        if not argument.box:
            passed.append(address)
            continue
        # The box and the swizzle are those that Triton's own launcher would encode.
        wanted = next(maps)
        box, swizzle = wanted["block_size"], wanted["swizzle"]
        passed.append(tensor_map(address, argument.dtype, stored.shape, stored.strides, box, swizzle))
        passed += [
            *map(c_int32, stored.shape),
            *(c_int64(step // stored.itemsize) for step in stored.strides),
        ]
    # Every kernel of Triton's also takes two scratch buffers.
    passed += [c_uint64(), c_uint64()]
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    stream.launch(ptx, metadata.name, passed, blocks, 32 * metadata.num_warps, metadata.shared)
    results = [stream.download(address, stored.shape, stored.dtype) for address, stored in tensors]
    widened = [(r.astype(np.uint32) << 16).view(np.float32) if r.dtype == np.uint16 else r for r in results]
    return [result.astype(np.float64) for result in widened], ptx


@pytest.mark.parametrize(
    ("dtype", "flip_a", "flip_b"), [("fp16", False, False), ("bf16", True, True), ("fp32", False, True)]
)
def test_mma_ldmatrix_and_cp_async(dtype: str, flip_a: bool, flip_b: bool) -> None:
    a, b, depth = numbers(64, 128), numbers(128, 64), 112
    factors = Tensor(a.T if flip_a else a, dtype), Tensor(b.T if flip_b else b, dtype)
    (*_, c), ptx = run(
        kernels.pipelined_product, *factors, Tensor(np.zeros((64, 64))), depth, flip_a, flip_b, arch=80
    )
    assert "mma.sync" in ptx and "ldmatrix" in ptx and "cp.async.cg" in ptx
    np.testing.assert_array_equal(c, a[:, :depth] @ b[:depth])


@pytest.mark.parametrize("arch", [80, 90])
def test_attention(arch: int) -> None:
    q, k, v = numbers(3, 150, 64) / 2
    inputs = (Tensor(x, "fp16") for x in (q, k, v))
    (*_, out), _ = run(kernels.attention, *inputs, Tensor(np.zeros_like(q)), 150, arch=arch, blocks=3)
    weights = np.tril(np.exp(q @ k.T))
    # Weights in f16 are within 2^-11 of themselves, and values are below 1.
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), rtol=0, atol=2**-11)


def test_functions() -> None:
    x = np.random.default_rng(0).uniform(0.01, 9, 256).astype(np.float32).astype(np.float64)
    (_, out), _ = run(kernels.functions, Tensor(x), Tensor(np.zeros((10, 256))), arch=80)
    wanted = [np.exp(-x), np.log(x), np.tanh(x), np.log1p(x), np.sin(x), x**1.5, x**-0.5]
    np.testing.assert_allclose(out, [*wanted, np.cumsum(x), np.sort(x), np.log(x)], rtol=4 * 2**-23)


@pytest.mark.parametrize(
    ("dtype", "shape", "swizzle", "a_from", "b_from"),
    [
        ("bf16", (128, 128, 128), 128, "K", "K"),
        ("fp16", (128, 128, 32), 128, "MN", "MN"),
        ("bf16", (64, 64, 64), 128, "registers", "MN"),
        ("fp16", (64, 64, 64), 128, "registers", "K"),
        *[("bf16", (64, 64, 64), swizzle, major, major) for swizzle in (32, 64) for major in ("K", "MN")],
    ],
)
def test_wgmma(dtype: str, shape: tuple[int, int, int], swizzle: int, a_from: str, b_from: str) -> None:
    m, n, k = shape
    a, b = numbers(m, k), numbers(1, k, n)[0]
    tensors = Tensor(a, dtype), Tensor(b, dtype), Tensor(np.zeros((m, n)))
    (*_, c), ptx = run(kernels.warpgroup_product, *tensors, *shape, swizzle, a_from, b_from, warps=m // 16)
    assert f"wgmma.mma_async.sync.aligned.m64n{n}k16" in ptx
    np.testing.assert_array_equal(c, 2 * a @ b)


@pytest.mark.parametrize("flip", [False, True])
def test_stmatrix(flip: bool) -> None:
    x = numbers(64, 64)
    (_, out), ptx = run(kernels.stored_matrices, Tensor(x, "bf16"), Tensor(0 * x, "bf16"), flip)
    assert f"stmatrix.sync.aligned.m8n8.x4{'.trans' if flip else ''}.shared" in ptx
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(
    ("shape", "box", "corner", "swizzle"),
    [
        *[((40, 72), (32, 64), (16, 24), swizzle) for swizzle in SWIZZLES],
        ((40, 72), (64, 128), (-3, -8), 128),
        ((3, 40, 72), (2, 32, 64), (1, 16, 8), 128),
        ((2, 3, 40, 64), (1, 2, 32, 64), (1, 2, 16, 0), 128),
    ],
)
def test_tma_loads_fill_with_zeros_beyond_the_tensor(
    shape: tuple[int, ...], box: tuple[int, ...], corner: tuple[int, ...], swizzle: int
) -> None:
    x, flat = numbers(*shape), (int(np.prod(box[:-1])), box[-1])
    (_, out), _ = run(
        kernels.loaded_box, Tensor(x, "fp16", box, swizzle), Tensor(np.ones(flat)), corner, *flat
    )
    padded = np.pad(x, [(8, size) for size in box])
    wanted = padded[
        tuple(slice(8 + start, 8 + start + size) for start, size in zip(corner, box, strict=True))
    ]
    np.testing.assert_array_equal(out, wanted.reshape(flat))


@pytest.mark.parametrize(("dtype", "adds"), [("bf16", False), ("fp32", True)])
def test_tma_stores_and_reductions_end_at_the_tensor(dtype: str, adds: bool) -> None:
    old, new = numbers(40, 72), numbers(32, 64)
    (out, _), _ = run(kernels.stored_box, Tensor(old, dtype, (32, 64)), Tensor(new, dtype), (16, 24), adds)
    old[16:, 24:] = adds * old[16:, 24:] + new[:24, :48]
    np.testing.assert_array_equal(out, old)


@pytest.mark.parametrize("completion", ["early", "late", "mixed"])
def test_specialised_warps(completion: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SIMULATOR_COMPLETION", completion)
    a, b = numbers(64, 320), numbers(320, 128)
    tensors = Tensor(a, "bf16", (64, 64)), Tensor(b, "bf16", (64, 128)), Tensor(np.zeros((64, 128)))
    (*_, c), ptx = run(kernels.specialised_product, *tensors, 5)
    assert "setmaxnreg" in ptx
    np.testing.assert_array_equal(c, a @ b)
