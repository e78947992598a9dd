// The online softmax, on scores that lie in fragments.
#pragma once
#include "numbers.cuh"

// The start of a running state: the largest score, and the sum of e^(score - max).
struct Header {
    float max = LOWEST, total = 0.0f;
};

// Over the four threads that share a row of a fragment.
DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float row_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// A thread's two rows of a line of fragments.
struct OnlineSoftmax {
    // Until the end, a total covers only this thread's columns.
    Header rows[2];

    // Turns `scores`, which are -inf where hidden, into weights. Each row's earlier sums must then be
    // multiplied by its factor.
    template <int N> DEVICE void update(float (&scores)[N][4], float (&factors)[2]) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Header& row = rows[half];
            float top = row.max;
#pragma unroll
            for (int n = 0; n < N; ++n) {
                top = fmaxf(top, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
            }
            top = row_max(top);
            factors[half] = exponential(__fsub_rn(row.max, top));
            // A tile is summed apart, which keeps the error of a long total small.
            float sum;
#pragma unroll
            for (int i = 0; i < 2 * N; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = exponential(__fsub_rn(score, top));
                sum = i == 0 ? score : __fadd_rn(sum, score);
            }
            row = {top, fmaf(row.total, factors[half], sum)};
        }
    }

    // The whole warp must call it.
    DEVICE Header header(int half) const { return {rows[half].max, row_sum(rows[half].total)}; }
};

template <int N> DEVICE void rescale(float (&sums)[N][4], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], factors[i % 4 / 2]);
}
