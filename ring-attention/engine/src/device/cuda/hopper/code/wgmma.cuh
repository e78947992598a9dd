// The matrix products of a warpgroup, which is four warps. They run beside the code that starts them.
//
// Sums have 64 rows, 16 for each warp, and lie in the same fragments as those of `mma.sync`.
#pragma once
#include "tiles.cuh"

// How a product reads a tile in shared memory: the low word of its descriptors, which count 16 bytes.
// The tile lies as `Swizzled` puts it, in panels of 64 columns, at a multiple of 1,024 bytes.
template <int ROWS> struct Operand {
    static constexpr u32 ROW = 128 / 16, PANEL = ROWS * ROW;
    // The high word: groups of 8 rows are 1,024 bytes apart, and the swizzle is that of 128 bytes.
    static constexpr u32 LAYOUT = 8 * ROW | 1 << 30;
    u32 start;

    static DEVICE Operand at(u32 address) { return {address / 16}; }
    DEVICE Operand from_row(u32 row) const { return {start + row * ROW}; }
    DEVICE Operand from_panel(u32 panel) const { return {start + panel * PANEL}; }

    // For a sum along each row: its 16 terms from column 16 · `step`.
    DEVICE u32 across(int step) const { return start + (step / 4 * PANEL + step % 4 * 2 + (1 << 16)); }
    // For a sum down each column: its 16 terms from row 16 · `step`.
    DEVICE u32 down(int step) const { return start + (step * 16 * ROW + (PANEL << 16)); }
};

#if ELEMENT == 2
#define TYPES ".f32.f16.f16 "
#else
#define TYPES ".f32.bf16.bf16 "
#endif

#define NAMES_32                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
             "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_4(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3)
#define SUMS_32 SUMS_16(0), SUMS_16(4)
#define SUMS_64 SUMS_32, SUMS_16(8), SUMS_16(12)

// 16 terms of each sum, with both sides in shared memory. Unless it `adds`, it replaces the sums.
template <bool DOWN, int N> DEVICE void multiply(float (&sums)[N][4], u32 left, u32 right, bool adds) {
    static_assert(N == 8 || N == 16, "a product has 64 or 128 columns");
#define INPUTS "r"(left), "r"(right), "n"(Operand<0>::LAYOUT), "r"(u32(adds)), "n"(int(DOWN))
    if constexpr (N == 8) {
        asm volatile("{ .reg .b64 a, b; .reg .pred p; mov.b64 a, {%32, %34}; mov.b64 b, {%33, %34}; setp.ne.u32 p, %35, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n64k16" TYPES "{" NAMES_32 "}, a, b, p, 1, 1, %36, %36; }"
                     : SUMS_32 : INPUTS);
    } else {
        asm volatile("{ .reg .b64 a, b; .reg .pred p; mov.b64 a, {%64, %66}; mov.b64 b, {%65, %66}; setp.ne.u32 p, %67, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n128k16" TYPES "{" NAMES_64 "}, a, b, p, 1, 1, %68, %68; }"
                     : SUMS_64 : INPUTS);
    }
#undef INPUTS
}

// Adds 16 terms, with the left side in registers and the right one read down its columns.
template <int N> DEVICE void multiply(float (&sums)[N][4], const u32 (&left)[4], u32 right) {
    static_assert(N == 8 || N == 16, "a product has 64 or 128 columns");
#define INPUTS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right), "n"(Operand<0>::LAYOUT)
    if constexpr (N == 8) {
        asm volatile("{ .reg .b64 b; .reg .pred p; mov.b64 b, {%36, %37}; setp.eq.u32 p, 0, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n64k16" TYPES "{" NAMES_32 "}, {%32, %33, %34, %35}, b, p, 1, 1, 1; }"
                     : SUMS_32 : INPUTS);
    } else {
        asm volatile("{ .reg .b64 b; .reg .pred p; mov.b64 b, {%68, %69}; setp.eq.u32 p, 0, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n128k16" TYPES "{" NAMES_64 "}, {%64, %65, %66, %67}, b, p, 1, 1, 1; }"
                     : SUMS_64 : INPUTS);
    }
#undef INPUTS
}

// The compiler knows nothing of products in flight. This keeps its own uses of `sums` on their side of
// the neighbouring fence or wait.
template <int N> DEVICE void pin(float (&sums)[N][4]) {
#pragma unroll
    for (int n = 0; n < N; ++n) asm volatile("" : SUMS_4(n) :: "memory");
}

// Sums that are rounded to 16 bits, as the left side of a later product.
template <int COLUMNS> struct Rounded {
    u32 squares[COLUMNS / 16][4];

    DEVICE void set(const float (&sums)[COLUMNS / 8][4]) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; ++i) {
            squares[i / 4][i % 4] = pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
            asm volatile("" : "+r"(squares[i / 4][i % 4]) :: "memory");
        }
    }

    // Writes the warp's 16 rows, from `row` and `column` on.
    template <class Tile> DEVICE void store(const Tile& tile, u32 row, int column) const {
#pragma unroll
        for (int i = 0; i < COLUMNS / 16; ++i) {
            const u32 (&r)[4] = squares[i];
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         :: "r"(shared_address(tile.offset(row, column / 8 + 2 * i, lane() % 16, lane() / 16))),
                            "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                         : "memory");
        }
    }
};

// Starts the products that `each` makes for so many steps of 16 terms, as one group.
template <int STEPS, int N, class Each> DEVICE void start_group(float (&sums)[N][4], Each each) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < STEPS; ++step) each(step);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// sums = left · rightᵀ, over the COLUMNS of both. If it `adds`, that goes on top of the sums.
template <int COLUMNS, int N, int LEFT, int RIGHT>
DEVICE void start_dots(float (&sums)[N][4], Operand<LEFT> left, Operand<RIGHT> right, bool adds = false) {
    start_group<COLUMNS / 16>(sums, [&](int step) {
        multiply<false>(sums, left.across(step), right.across(step), adds || step > 0);
    });
}

// sums = leftᵀ · right, over the ROWS of both, for one panel of each.
template <int ROWS> DEVICE void start_transposed(float (&sums)[8][4], Operand<ROWS> left, Operand<ROWS> right) {
    start_group<ROWS / 16>(sums, [&](int step) { multiply<true>(sums, left.down(step), right.down(step), step > 0); });
}

// sums += weights · rows.
template <int N, int TERMS, int ROWS>
DEVICE void start_weighted(float (&sums)[N][4], const Rounded<TERMS>& weights, Operand<ROWS> rows) {
    start_group<TERMS / 16>(sums, [&](int step) { multiply(sums, weights.squares[step], rows.down(step)); });
}

// Waits until only the LATER newest groups may still run. The group that wrote `sums` must be older.
template <int LATER, int N> DEVICE void await_product(float (&sums)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(LATER) : "memory");
    pin(sums);
}
