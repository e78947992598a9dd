"""What NVRTC makes of plain CUDA C++ gives the results of Python's integers and NumPy's floats."""

import numpy as np

from driver import Array, Stream, nvrtc


def run(stream: Stream, kernel: str, inputs: Array) -> Array:
    threads = len(inputs)
    out = stream.allocate(threads * 64 * 8)
    stream.launch(nvrtc("instructions.cu"), kernel, [stream.upload(inputs), out], threads // 128)
    return stream.download(out, [threads, 64], np.uint64)


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def test_integers(stream: Stream) -> None:
    inputs = np.random.default_rng(0).integers(0, 2**64, (256, 2), np.uint64)
    inputs[:4] = [[0, 0], [2**64 - 1, 2**64 - 1], [2**63, 2**63], [2**32 - 1, 1]]
    for (x, y), results in zip(inputs.tolist(), run(stream, "integers", inputs).tolist(), strict=True):
        a, b, c, word = x % 2**32, y % 2**32, x >> 32, 2**32 - 1
        both, divisor = b << 32 | a, signed(y, 64) >> 40 | 1
        wanted = [
            x // (y >> 20 | 1),
            signed(x, 64) - quotient(signed(x, 64), divisor) * divisor,
            quotient(signed(a, 32), signed(b, 32) >> 20 | 1),
            x * y >> 64,
            signed(x, 64) * signed(y, 64) >> 64,
            a * b >> 32,
            signed(a, 32) * signed(b, 32) + y,
            signed(x, 64) >> b % 64,
            x << b % 64,
            min(signed(a, 16), signed(b, 16)),
            signed(a, 16) >> b % 16,
            signed(a >> 8, 8),
            x.bit_count(),
            32 - (a >> b % 32).bit_length(),
            int(f"{a:032b}"[::-1], 2),
            (a & -a).bit_length(),
            both << c % 32 >> 32 & word,
            sum((both >> 8 * (c >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4)),
            signed(signed(a, 32) >> b % 32, 7) & word,
            b & ~(31 << 9) | (a & 31) << 9,
            a & b | ~a & c,
            a << b % 64 & word,
            x + y + (x + y >> 64),
            [2, 3, 5, -7][a % 4],
        ]
        assert results[: len(wanted)] == [value % 2**64 for value in wanted]


def nearest(values: Array, grid: Array) -> Array:
    """Among magnitudes in the order of their bits, so that a tie goes to an even place."""
    above = np.searchsorted(grid, abs(values)).clip(1, len(grid) - 1)
    excess = abs(values) - (grid[above - 1] + grid[above]) / 2
    rounded = grid[above - ((excess < 0) | (excess == 0) & (above % 2 == 1))]
    return np.where(np.isnan(values), np.nan, np.copysign(rounded, values))


@np.errstate(all="ignore")
def test_floats(stream: Stream) -> None:
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(2048, 2)) * 2.0 ** random.integers(-28, 20, (2048, 2))).astype(np.float32)
    # These have ties in every narrow format.
    inputs[:1024] = random.integers(-4096, 4096, (1024, 2)) >> random.integers(0, 9, (1024, 2))
    inputs[:5] = [[np.inf, 1], [-np.inf, 2], [np.nan, 3], [65520, 1e-40], [-126.5, 3e38]]
    results = np.ascontiguousarray(run(stream, "floats", inputs).T.astype(np.uint32))
    halves, singles = results.view(np.float16).reshape(64, -1, 2), results.view(np.float32)
    a, b = inputs.T.astype(np.float64)
    pairs, same = inputs[:, ::-1].astype(np.float16), np.testing.assert_array_equal

    same(halves[0], pairs)
    same(halves[1, :, 0], pairs[:, 1])
    bf16 = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    same((results[2] << 16).view(np.float32), np.where(np.isinf(a), a, nearest(a, bf16)))
    same((results[3] << 16).view(np.float32), (inputs[:, 0].view(np.uint32) >> 16 << 16).view(np.float32))
    same(singles[4], pairs[:, 0])
    same(halves[5], pairs * pairs)
    e4m3 = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])
    same(halves[6], nearest(inputs[:, ::-1].astype(np.float64), e4m3))
    product = (a * b).astype(np.float32)
    same(singles[7], np.where(product > a * b, np.nextafter(product, np.float32(-np.inf)), product))
    same(singles[8], np.where(product < a * b, np.nextafter(product, np.float32(np.inf)), product))
    same(results[9].view(np.int32), np.nan_to_num(np.rint(a)).clip(-(2**31), 2**31 - 1))
    same(singles[10], np.fmax(a, b))
    same(singles[11], np.nan_to_num(a).clip(0, 1))
    same(results[12:14], [a < b, ~(a >= b)])
    np.testing.assert_allclose(singles[14], np.where(a < -126, 0, np.exp2(a)).astype(np.float32), rtol=2**-23)


def test_lanes_meet_again_and_exchange_values(stream: Stream) -> None:
    def steps(value: int) -> int:
        return 0 if value == 1 else 1 + steps(3 * value + 1 if value % 2 else value // 2)

    inputs = np.random.default_rng(0).integers(1, 10_000, 128, np.uint32)
    counts = [steps(value) for value in inputs.tolist()]
    for thread, results in enumerate(run(stream, "lanes", inputs).tolist()):
        own, warp = int(inputs[thread]), range(thread // 32 * 32, thread // 32 * 32 + 32)
        evens = [other for other in warp if inputs[other] % 2 == 0]
        assert results[:11] == [
            counts[thread],
            2**32 - 1,
            sum(1 << other % 32 for other in evens),
            0 if own % 2 else max(counts[other] for other in evens),
            sum(counts),
            sum(inputs % 2),
            counts[thread ^ 5],
            counts[thread - 3 * (thread % 8 >= 3)],
            counts[thread + 3 * (thread % 16 < 13)],
            counts[thread // 4 * 4 + own % 4],
            all(counts[other] > 20 for other in warp),
        ]
