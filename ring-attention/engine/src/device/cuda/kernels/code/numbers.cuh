// Elements, and the arrays that hold them. ELEMENT is the dtype of q.
#pragma once

// Everything is inlined, so that arrays stay in registers.
#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// The numbers of dtypes, as `Dtype` in arguments.rs gives them.
constexpr int F32 = 1, F16 = 2, BF16 = 3, INT8 = 4, FP8 = 5;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOWEST = -3.40282347e+38f;
constexpr float LOG2_E = 1.44269504f;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }
DEVICE bool is_finite(float x) { return fabsf(x) < infinity(); }

template <bool FIRST, class A, class B> struct Choice {
    using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
    using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

// How a float dtype lies in memory.
template <int TYPE> using Bits = Either<TYPE == F32, u32, u16>;
using Element = Bits<ELEMENT>;
constexpr int ELEMENT_BYTES = sizeof(Element);

DEVICE int lane() { return threadIdx.x % 32; }

// A warp holds a fragment of 16 × 8 sums as four in each thread. Sum i lies in this row and column.
DEVICE int fragment_row(int i) { return lane() / 4 + i / 2 * 8; }
DEVICE int fragment_column(int i) { return lane() % 4 * 2 + i % 2; }

// The argument stays in natural units until here, so no finite score overflows on the way to base 2.
DEVICE float exponential(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(__fmul_rn(x, LOG2_E)));
    return y;
}

template <int TYPE = ELEMENT> DEVICE float widen(Bits<TYPE> bits) {
    if constexpr (TYPE == F16) {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    } else {
        return __uint_as_float(TYPE == F32 ? bits : u32(bits) << 16);
    }
}

// Rounds two neighbours to 16 bits each.
DEVICE u32 pack(float first, float second) {
    u32 pair;
    if constexpr (ELEMENT == F16) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
}

template <int TYPE = ELEMENT> DEVICE Bits<TYPE> narrow(float x) {
    return TYPE == F32 ? __float_as_uint(x) : pack(x, 0.0f);
}

// Writes `pairs` of neighbours times a `factor`, 8 columns apart from an even `column`, as far as the
// row has `columns`. It may have any alignment.
template <int TYPE, int N>
DEVICE void store_pairs(char* row, int column, int columns, const float (&pairs)[N][2], float factor) {
    Bits<TYPE>* at = reinterpret_cast<Bits<TYPE>*>(row) + column;
    if (columns % 2 == 0 && u64(row) % (2 * sizeof(*at)) == 0) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const float2 pair = {pairs[n][0] * factor, pairs[n][1] * factor};
            if (column + 8 * n >= columns) continue;
            if constexpr (TYPE == F32) *reinterpret_cast<float2*>(at + 8 * n) = pair;
            else *reinterpret_cast<u32*>(at + 8 * n) = pack(pair.x, pair.y);
        }
    } else {
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) {
            const int step = i / 2 * 8 + i % 2;
            if (column + step < columns) at[step] = narrow<TYPE>(pairs[i / 2][i % 2] * factor);
        }
    }
}

// The 16 bytes of a row that one instruction moves.
struct alignas(16) Chunk {
    static constexpr int ELEMENTS = 16 / ELEMENT_BYTES;
    u32 words[4];

    DEVICE float operator[](int i) const {
        return widen(ELEMENT == F32 ? words[i % 4] : words[i / 2] >> i % 2 * 16);
    }

    // The element must still be 0.
    DEVICE void set(int i, Element bits) {
        words[i * 4 / ELEMENTS] |= u32(bits) << i * 8 * ELEMENT_BYTES % 32;
    }

    DEVICE bool is_finite() const {
        // Adding 1 to an exponent that is all ones carries into the place of the sign.
        constexpr u32 EXPONENTS = ELEMENT == F32 ? 0x7f800000 : ELEMENT == F16 ? 0x7c007c00 : 0x7f807f80;
        constexpr u32 ONES = EXPONENTS & ~(EXPONENTS << 1), SIGNS = EXPONENTS + ONES;
        u32 carries = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) carries |= (words[i] & EXPONENTS) + ONES;
        return (carries & SIGNS) == 0;
    }

    // From `column` on, an element at a time, with zeros past the row's `columns`.
    static DEVICE Chunk gather(const char* row, int column, int columns) {
        Chunk chunk = {};
#pragma unroll
        for (int i = 0; i < ELEMENTS; ++i) {
            if (column + i < columns) chunk.set(i, reinterpret_cast<const Element*>(row)[column + i]);
        }
        return chunk;
    }
};

struct Query {
    u32 entry, head, row;
};

// The queries that a rank computes.
struct Queries {
    u32 heads;
    // Of one head.
    u32 rows;

    // `head` is numbered through the whole batch.
    DEVICE Query at(u32 head, u32 row) const { return {head / heads, head % heads, row}; }

    // The `group` of heads that share a K/V head are folded into one list of rows, query by query.
    // So one pass over the keys serves them all.
    DEVICE Query folded(u32 kv_head, u32 row, u32 group) const {
        return at(kv_head * group + row % group, row / group);
    }
};

// `[batch, heads, queries, columns]`, with strides in bytes. The start of an absent one is null.
struct Array {
    char* start;
    i64 strides[3];

    DEVICE i64 offset(Query query) const {
        return query.entry * strides[0] + query.head * strides[1] + query.row * strides[2];
    }
    DEVICE char* row(Query query) const { return start + offset(query); }
    DEVICE float* floats(Query query) const { return reinterpret_cast<float*>(row(query)); }
};
