"""Kernels for Triton to compile. It chooses every layout, address and descriptor in their PTX."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra import libdevice


@triton.jit
def pipelined_product(a, b, c, depth, FLIP_A: tl.constexpr, FLIP_B: tl.constexpr):
    """64 by 64, over a depth of up to 128. A flipped factor is stored transposed."""
    sides, steps = tl.arange(0, 64), tl.arange(0, 32)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        rows, columns = (start + steps)[:, None], (start + steps)[None, :]
        first = a + (sides[:, None] + columns * 64 if FLIP_A else sides[:, None] * 128 + columns)
        second = b + (rows + sides[None, :] * 128 if FLIP_B else rows * 64 + sides[None, :])
        sums = tl.dot(tl.load(first, columns < depth, 0.0), tl.load(second, rows < depth, 0.0), sums)
    tl.store(c + sides[:, None] * 64 + sides[None, :], sums)


@triton.jit
def attention(q, k, v, out, tokens):
    """Causal, with heads of 64 and no scale."""
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    queries = tl.load(q + rows[:, None] * 64 + columns[None, :], rows[:, None] < tokens, 0.0)
    top = tl.full((64,), -float("inf"), tl.float32)
    total, sums = tl.zeros((64,), tl.float32), tl.zeros((64, 64), tl.float32)
    for start in range(0, tl.program_id(0) * 64 + 64, 64):
        keys = start + columns
        places, exists = keys[:, None] * 64 + columns[None, :], keys[:, None] < tokens
        scores = tl.dot(queries, tl.trans(tl.load(k + places, exists, 0.0)))
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + places, exists, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None])
        top, total = higher, total * fade + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * 64 + columns[None, :], sums / total[:, None], rows[:, None] < tokens)


@triton.jit
def functions(x, out):
    """Of 256 positive numbers."""
    places = tl.arange(0, 256)
    values, out = tl.load(x + places), out + places
    tl.store(out, libdevice.exp(-values))
    tl.store(out + 256, libdevice.log(values))
    tl.store(out + 512, libdevice.tanh(values))
    tl.store(out + 768, libdevice.log1p(values))
    tl.store(out + 1024, libdevice.sin(values))
    tl.store(out + 1280, libdevice.pow(values, 1.5))
    tl.store(out + 1536, tl.rsqrt(values))
    tl.store(out + 1792, tl.cumsum(values, 0))
    tl.store(out + 2048, tl.sort(values))
    tl.store(out + 2304, libdevice.log(values.to(tl.float64)).to(tl.float32))


@gluon.jit
def grid_of(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def staged(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWIZZLE: gl.constexpr, FLIP: gl.constexpr):
    """Puts a matrix into shared memory by plain stores, so that no error of TMA can hide one of wgmma."""
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [1, 0])
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16, transposed=FLIP)
    values = gl.load(x + grid_of(ROWS, COLUMNS, plain))
    return gl.allocate_shared_memory(values.dtype, [ROWS, COLUMNS], layout, values)


@gluon.jit
def warpgroup_product(
    a,
    b,
    c,
    M: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    SWIZZLE: gl.constexpr,
    A_FROM: gl.constexpr,
    B_FROM: gl.constexpr,
):
    """Twice the product. A factor is from "registers", or from shared memory, "K"-major or "MN"-major."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, N, 16])
    if A_FROM == "registers":
        first = gl.load(a + grid_of(M, K, gl.DotOperandLayout(0, layout, 2)))
    else:
        first = staged(a, M, K, SWIZZLE, A_FROM == "MN")
    second = staged(b, K, N, SWIZZLE, B_FROM == "K")
    hopper.fence_async_shared()
    sums = gl.full([M, N], 7.0, gl.float32, layout)
    sums = hopper.warpgroup_mma(first, second, sums, use_acc=False, is_async=True)
    sums = hopper.warpgroup_mma(first, second, sums, is_async=True)
    gl.store(c + grid_of(M, N, layout), hopper.warpgroup_mma_wait(0, deps=[sums]))


@gluon.jit
def stored_matrices(x, out, FLIP: gl.constexpr):
    """Copies 64 by 64, from the layout of sums through shared memory."""
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    values = gl.load(x + grid_of(64, 64, sums))
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, transposed=FLIP)
    shared = gl.allocate_shared_memory(values.dtype, [64, 64], layout, values)
    gl.store(out + grid_of(64, 64, plain), shared.load(plain))


@gluon.jit
def loaded_box(source, out, CORNER: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    shared = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    landed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(landed, count=1)
    mbarrier.expect(landed, source.block_type.nbytes)
    tma.async_load(source, CORNER, landed, shared)
    mbarrier.wait(landed, 0)
    mbarrier.invalidate(landed)
    gl.store(out + grid_of(ROWS, COLUMNS, plain), shared.reshape([ROWS, COLUMNS]).load(plain))


@gluon.jit
def stored_box(target, x, CORNER: gl.constexpr, ADDS: gl.constexpr):
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    values = gl.load(x + grid_of(target.block_type.shape[0], target.block_type.shape[1], plain))
    shared = gl.allocate_shared_memory(target.dtype, target.block_type.shape, target.layout, values)
    hopper.fence_async_shared()
    if ADDS:
        tma.async_atomic_add(target, CORNER, shared)
    else:
        tma.async_store(target, CORNER, shared)
    tma.store_wait(0, read_only=not ADDS)


@gluon.jit
def producer(a, b, firsts, seconds, full, empty, STEPS: gl.constexpr):
    for step in range(STEPS):
        stage = step % 2
        mbarrier.wait(empty.index(stage), step // 2 & 1 ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [0, 64 * step], full.index(stage), firsts.index(stage))
        tma.async_load(b, [64 * step, 0], full.index(stage), seconds.index(stage))


@gluon.jit
def consumer(c, firsts, seconds, full, empty, STEPS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    sums = gl.zeros([64, 128], gl.float32, layout)
    for step in range(STEPS):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 & 1)
        sums = hopper.warpgroup_mma(firsts.index(stage), seconds.index(stage), sums)
        mbarrier.arrive(empty.index(stage))
    gl.store(c + grid_of(64, 128, layout), sums)


@gluon.jit
def specialised_product(a, b, c, STEPS: gl.constexpr):
    """64 by 128, with a warp that loads two stages ahead and a warpgroup that multiplies."""
    firsts = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    seconds = gl.allocate_shared_memory(b.dtype, [2, 64, 128], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    parts = (firsts, seconds, full, empty, STEPS)
    gl.warp_specialize([(consumer, (c,) + parts), (producer, (a, b) + parts)], [1], [24])  # noqa: RUF005
