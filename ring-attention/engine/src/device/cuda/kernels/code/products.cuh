// A warp's matrix products, into fragments of f32 sums. 16-bit elements go to the tensor cores. f32
// keeps the same layout, but takes plain multiply-adds, since the tensor cores would drop 13 of its bits.
#pragma once
#include "tiles.cuh"

template <int M, int N> using Sums = float[M][N][4];

template <int M, int N> DEVICE void clear(Sums<M, N>& sums) {
#pragma unroll
    for (int i = 0; i < M * N * 4; ++i) sums[i / 4 / N][i / 4 % N][i % 4] = 0.0f;
}

#if ELEMENT != 1

// 16 × 16 weights in a warp's registers.
struct Weights {
    u32 r[4];

    // From two neighbouring fragments, whose layout is already that of a product's left side.
    static DEVICE Weights of(const float (&left)[4], const float (&right)[4]) {
        return {{pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
                 pack(right[2], right[3])}};
    }

    template <class Tile> DEVICE void store(const Tile& tile, int row, int column) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            shared_at<u32>(tile.offset(row + i % 2 * 8, column / 8 + i / 2, fragment_row(0), 0) +
                           2 * fragment_column(0)) = r[i];
        }
    }

    // The transpose of the square at `row` and `column`.
    template <class Tile> static DEVICE Weights transposed(const Tile& tile, int row, int column) {
        Weights weights;
        tile.template square<ACROSS_FIRST, true>(weights.r, row, column);
        return weights;
    }
};

DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if ELEMENT == 2
#define MMA_TYPES ".f32.f16.f16.f32"
#else
#define MMA_TYPES ".f32.bf16.bf16.f32"
#endif
    asm volatile("mma.sync.aligned.m16n8k16.row.col" MMA_TYPES
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Adds `M` squares, one below the other, times the square `b`, to two columns of fragments from `n`.
template <int M, int N>
DEVICE void multiply(Sums<M, N>& sums, int n, const Weights (&a)[M], const u32 (&b)[4]) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
        mma(sums[m][n], a[m].r, b[0], b[1]);
        mma(sums[m][n + 1], a[m].r, b[2], b[3]);
    }
}

// A warp's own `M` × 16 rows of a tile. They stay in registers if they take no more than `BUDGET`.
template <int M, int DEPTH, int BUDGET, class Tile> struct OwnRows {
    static constexpr bool IS_HELD = STAGED && M * DEPTH / 4 <= BUDGET;
    const Tile& tile;
    int row;
    Weights held[IS_HELD ? DEPTH / 16 : 1][M];

    DEVICE OwnRows(const Tile& tile, int row) : tile(tile), row(row) {
        if constexpr (IS_HELD) {
#pragma unroll
            for (int step = 0; step < DEPTH / 16; ++step) load(held[step], step);
        }
    }

    DEVICE void load(Weights (&a)[M], int step) const {
#pragma unroll
        for (int m = 0; m < M; ++m) tile.template square<DOWN_FIRST, false>(a[m].r, row + 16 * m, 16 * step);
    }

    // The dot product of each with each of the `others` from `first`.
    template <int N, class Others> DEVICE void dot(Sums<M, N>& sums, const Others& others, int first) const {
        clear(sums);
#pragma unroll(!STAGED ? 1 : DEPTH <= 256 ? DEPTH / 16 : 4)
        for (int step = 0; step < DEPTH / 16; ++step) {
            Weights loaded[M];
            if constexpr (!IS_HELD) load(loaded, step);
#pragma unroll
            for (int n = 0; n < N; n += 2) {
                u32 b[4];
                others.template square<ACROSS_FIRST, false>(b, first + 8 * n, 16 * step);
                if constexpr (IS_HELD) multiply(sums, n, held[step], b);
                else multiply(sums, n, loaded, b);
            }
        }
    }
};

// Adds the 16 rows of a tile from `row`, under some `weights`, to sums that start at its `column`.
template <int M, int N, class Tile>
DEVICE void add_rows(Sums<M, N>& sums, const Weights (&weights)[M], const Tile& tile, int row, int column) {
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        u32 b[4];
        tile.template square<DOWN_FIRST, true>(b, row, column + 8 * n);
        multiply(sums, n, weights, b);
    }
}

#else

struct Weights {
    float fragments[2][4];

    static DEVICE Weights of(const float (&left)[4], const float (&right)[4]) {
        return {{{left[0], left[1], left[2], left[3]}, {right[0], right[1], right[2], right[3]}}};
    }

    template <class Tile> DEVICE void store(const Tile& tile, int row, int column) const {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            tile.template at<float2>(row + fragment_row(i % 4), column + i / 4 * 8 + fragment_column(0)) = {
                fragments[i / 4][i % 4], fragments[i / 4][i % 4 + 1]};
        }
    }

    template <class Tile> static DEVICE Weights transposed(const Tile& tile, int row, int column) {
        Weights weights;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            weights.fragments[i / 4][i % 4] =
                tile.template at<float>(row + i / 4 * 8 + fragment_column(i), column + fragment_row(i % 4));
        }
        return weights;
    }
};

template <int M, int DEPTH, int BUDGET, class Tile> struct OwnRows {
    const Tile& tile;
    int row;

    DEVICE OwnRows(const Tile& tile, int row) : tile(tile), row(row) {}

    // The terms are added in the order of their columns, as `prepare` adds those of δ.
    template <int N, class Others> DEVICE void dot(Sums<M, N>& sums, const Others& others, int first) const {
        clear(sums);
#pragma unroll 1
        for (int number = 0; number < (DEPTH + 3) / 4; ++number) {
            Chunk a[M][2];
#pragma unroll
            for (int i = 0; i < 2 * M; ++i)
                a[i / 2][i % 2] = tile.chunk(row + 8 * i + fragment_row(0), number);
#pragma unroll
            for (int j = 0; j < 2 * N; ++j) {
                const Chunk b = others.chunk(first + j / 2 * 8 + fragment_column(j), number);
#pragma unroll
                for (int i = 0; i < 2 * M; ++i) {
                    float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
#pragma unroll
                    for (int term = 0; term < 4; ++term) sum = fmaf(a[i / 2][i % 2][term], b[term], sum);
                }
            }
        }
    }
};

template <int M, int N, class Tile>
DEVICE void add_rows(Sums<M, N>& sums, const Weights (&weights)[M], const Tile& tile, int row, int column) {
    // The four threads that share a row of weights take turns to lend theirs.
#pragma unroll 1
    for (int lender = 0; lender < 4; ++lender) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            float lent[M][2];
#pragma unroll
            for (int i = 0; i < 2 * M; ++i) {
                const float own = weights[i / 2].fragments[j / 2][i % 2 * 2 + j % 2];
                lent[i / 2][i % 2] = __shfl_sync(ALL_LANES, own, lane() / 4 * 4 + lender);
            }
#pragma unroll
            for (int n = 0; n < N; ++n) {
                const float2 b = tile.template at<float2>(row + j / 2 * 8 + 2 * lender + j % 2,
                                                          column + 8 * n + fragment_column(0));
#pragma unroll
                for (int i = 0; i < 4 * M; ++i) {
                    float& sum = sums[i / 4][n][i % 4];
                    sum = fmaf(lent[i / 4][i % 4 / 2], i % 2 == 0 ? b.x : b.y, sum);
                }
            }
        }
    }
}

#endif

// `add_rows` for all the rows from `first` that some fragments of `weights` cover.
template <int M, int N, int K, class Tile>
DEVICE void add_weighted(Sums<M, N>& sums, const Sums<M, K>& weights, const Tile& tile, int first,
                         int column) {
#pragma unroll
    for (int k = 0; k < K; k += 2) {
        Weights square[M];
#pragma unroll
        for (int m = 0; m < M; ++m) square[m] = Weights::of(weights[m][k], weights[m][k + 1]);
        add_rows(sums, square, tile, first + 8 * k, column);
    }
}
