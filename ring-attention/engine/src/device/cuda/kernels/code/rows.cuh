// Where rows lie in global memory, and how they are stored. Tiles read them only through these.
#pragma once
#include "table.cuh"

// Four 8-bit elements, without their row's scale. Every float dtype holds them exactly.
template <int TYPE> DEVICE float widen_byte(u32 word, int i) {
    if constexpr (TYPE == INT8) {
        // The byte becomes the low bits of 2^23 + 128 + x, which is quicker than a conversion.
        return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + i)) - 8388736.0f;
    } else {
        // The sign, exponent and mantissa move to those of an f32, whose exponent has 120 more of bias.
        return __uint_as_float(int(word << (24 - 8 * i)) >> 4 & 0x87f00000) * 0x1p120f;
    }
}

// Keeps the compiler from taking an address apart. It would otherwise hold a term of each of a tile's
// addresses in registers of its own, where one address and some constants will do.
DEVICE const char* opaque(const char* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// Rows that are whole chunks start at multiples of 16 bytes. Others are read an element at a time.
template <int COLUMNS> constexpr bool IS_WHOLE = COLUMNS % Chunk::ELEMENTS == 0;

// Each kind has `row(first, more, end)`, the address of row `first` + `more`. For a row from `end` on it
// is some address that must not be read. An `end` of 0 is none. `more` is mostly a constant, so rows with a
// stride add it last.

// The folded rows of q that share a K/V head.
template <int COLUMNS, int FOLD> struct QueryRows {
    static constexpr bool IS_ALIGNED = IS_WHOLE<COLUMNS>, IS_BYTES = false;
    Array q;
    Queries queries;
    u32 kv_head;

    DEVICE const char* row(u32 first, u32 more, u32) const {
        return q.row(queries.folded(kv_head, first + more, FOLD));
    }
    DEVICE int columns() const { return COLUMNS; }
};

// Rows of `COLUMNS` elements with no gaps.
template <int COLUMNS> struct PackedRows {
    static constexpr bool IS_ALIGNED = true, IS_BYTES = false;
    const char* start;

    DEVICE const char* row(u32 first, u32 more, u32) const {
        return opaque(start + u64(first) * (COLUMNS * ELEMENT_BYTES)) + more * (COLUMNS * ELEMENT_BYTES);
    }
    DEVICE int columns() const { return COLUMNS; }
};

// A head's keys or values, from some column on. `PAGE` is the rows in a page, or 0 without pages. In
// 8 bits, a row's elements are padded to a multiple of 4 and followed by their f32 scale.
template <int COLUMNS, int TYPE, int PAGE, bool SCALES> struct KvRows {
    static constexpr bool IS_ALIGNED = IS_WHOLE<COLUMNS>, IS_BYTES = TYPE == INT8 || TYPE == FP8;
    // Whether widening applies the scale. Keys leave it to their scores, and so are not rounded again.
    static constexpr bool IS_SCALED = SCALES;
    const char* start;
    i64 stride;
    const u32* pages;
    int first_column;

    DEVICE const char* row(u32 first, u32 more, u32 end) const {
        const char* origin = start + first_column * (IS_BYTES ? 1 : ELEMENT_BYTES);
        if constexpr (PAGE == 0) {
            return opaque(origin + first * stride) + more * stride;
        } else {
            const u32 number = min(first + more, end - 1);
            return origin + (u64(pages[number / PAGE]) * PAGE + number % PAGE) * stride;
        }
    }

    DEVICE int columns() const { return COLUMNS - first_column; }

    DEVICE float scale(const char* row) const {
        return *reinterpret_cast<const float*>(row - first_column + (COLUMNS + 3) / 4 * 4);
    }

    // The bytes that widen to the chunk at `column`.
    DEVICE uint2 bytes(const char* row, int column) const {
        if constexpr (ELEMENT == F32) return {*reinterpret_cast<const u32*>(row + column), 0};
        else return *reinterpret_cast<const uint2*>(row + column);
    }

    DEVICE Chunk widened(uint2 bytes, float scale, int column) const {
        float values[Chunk::ELEMENTS];
#pragma unroll
        for (int i = 0; i < Chunk::ELEMENTS; ++i) {
            values[i] = widen_byte<TYPE>(i < 4 ? bytes.x : bytes.y, i % 4) * (IS_SCALED ? scale : 1.0f);
            if (COLUMNS % Chunk::ELEMENTS != 0 && column + i >= columns()) values[i] = 0.0f;
        }
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if constexpr (ELEMENT == F32) chunk.words[i] = __float_as_uint(values[i]);
            else chunk.words[i] = pack(values[2 * i], values[2 * i + 1]);
        }
        return chunk;
    }
};

// The chunk at `column` of a `row` of some `rows`, with zeros past its end.
template <class Rows> DEVICE Chunk read_chunk(const Rows& rows, const char* row, int column) {
    if (column >= rows.columns()) return {};
    if constexpr (Rows::IS_BYTES) {
        return rows.widened(rows.bytes(row, column), rows.scale(row), column);
    } else if constexpr (Rows::IS_ALIGNED) {
        return *reinterpret_cast<const Chunk*>(row + column * ELEMENT_BYTES);
    } else {
        return Chunk::gather(row, column, rows.columns());
    }
}
