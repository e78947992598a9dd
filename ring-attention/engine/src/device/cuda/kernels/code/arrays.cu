// Kernels that move, add, round or quantize arrays.
#include "segments.cuh"

DEVICE u64 thread_number() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class Word> DEVICE void copy(Move move) {
    *reinterpret_cast<Word*>(move.to) = *reinterpret_cast<const Word*>(move.from);
}

// A thread takes a word of up to 16 bytes.
extern "C" __global__ void copy_segments(const __grid_constant__ Segments p) {
    if (thread_number() >= p.words) return;
    const Move move = p.move(thread_number());
    if (p.word == 16) copy<uint4>(move);
    else if (p.word == 8) copy<u64>(move);
    else if (p.word == 4) copy<u32>(move);
    else if (p.word == 2) copy<u16>(move);
    else copy<u8>(move);
}

extern "C" __global__ void add_segments(const __grid_constant__ Segments p) {
    if (thread_number() >= p.words) return;
    const Move move = p.move(thread_number());
    if (p.word == 16) {
        const float4 a = *reinterpret_cast<float4*>(move.to), b = *reinterpret_cast<const float4*>(move.from);
        *reinterpret_cast<float4*>(move.to) = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    } else {
        for (u32 i = 0; i < p.word / 4; ++i)
            reinterpret_cast<float*>(move.to)[i] += reinterpret_cast<const float*>(move.from)[i];
    }
}

// A warp takes each of `count` rows of `source` to its row of `target`.
struct Convert {
    Array source, target;
    Queries shape;
    u64 count;
    // Numbered through the whole batch.
    u32 first_head;
    u32 columns;
    // What `quantize` writes, and the bytes of its rows.
    u32 storage, row_bytes;

    DEVICE bool has_row() const { return thread_number() / 32 < count; }

    DEVICE Query row() const {
        const u64 number = thread_number() / 32;
        return shape.at(first_head + number / shape.rows, number % shape.rows);
    }
};

extern "C" __global__ void round_rows(const __grid_constant__ Convert p) {
    if (!p.has_row()) return;
    const float* source = p.source.floats(p.row());
    char* target = p.target.row(p.row());
    for (int column = 2 * lane(); column < p.columns; column += 64) {
        store_pairs<ELEMENT, 1>(target, column, p.columns,
                                {{source[column], source[min(column + 1, p.columns - 1)]}}, 1.0f);
    }
}

// Adding this to a small f32 leaves it, rounded to the nearest even integer, in the lowest bits.
constexpr float ROUNDER = 3 << 22;

DEVICE u8 to_e4m3(float value) {
    const u32 bits = __float_as_uint(fabsf(value));
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const u32 subnormal = __float_as_uint(fmaf(fabsf(value), 512.0f, ROUNDER));
    return (__float_as_uint(value) >> 24 & 0x80) | (fabsf(value) < 1.0f / 64 ? subnormal : normal);
}

// It gives the bits of `Quantization::encode` in spec/quantization.rs.
extern "C" __global__ void quantize_rows(const __grid_constant__ Convert p) {
    if (!p.has_row()) return;
    const Element* source = reinterpret_cast<const Element*>(p.source.row(p.row()));
    u32* target = reinterpret_cast<u32*>(p.target.row(p.row()));
    // Among numbers without a sign, the order of the bits puts infinity and NaN last.
    u32 largest = 0;
    for (u32 column = lane(); column < p.columns; column += 32)
        largest = max(largest, __float_as_uint(widen(source[column])) & 0x7fffffff);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    const float size = __uint_as_float(largest), scale = size / (p.storage == INT8 ? 127.0f : 448.0f);
    const bool has_codes = is_finite(size) && scale >= 0x1p-126f;

    for (u32 word = lane(); word < p.row_bytes / 4; word += 32) {
        u32 bits = 0;
        for (u32 column = 4 * word; has_codes && column < min(4 * word + 4, p.columns); ++column) {
            const float value = widen(source[column]) / scale;
            bits |= u32(p.storage == INT8 ? u8(__float_as_uint(value + ROUNDER)) : to_e4m3(value))
                    << column % 4 * 8;
        }
        if (word == (p.columns + 3) / 4)
            bits = has_codes ? __float_as_uint(scale) : is_finite(size) ? 0 : 0x7fc00000;
        target[word] = bits;
    }
}
