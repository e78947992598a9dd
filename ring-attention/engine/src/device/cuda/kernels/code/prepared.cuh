// What `prepare` makes of a head chunk's queries, once, for the backward pass over all its blocks.
#pragma once
#include "scores.cuh"

// It does not wait for the old value.
DEVICE void add_to(float* sum, float term) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(sum)), "f"(term) : "memory");
}

// The 128 sums of a fragment of dQ lie so that each of a warp's additions covers neighbouring bytes. From
// compute capability 9.0 one addition takes all four of a thread's sums.
constexpr int LANE_STRIDE = __CUDA_ARCH__ >= 900 ? 4 : 1, SUM_STRIDE = __CUDA_ARCH__ >= 900 ? 1 : 32;

DEVICE void add_fragment(float* own, const float (&terms)[4]) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(own)),
                 "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
                 : "memory");
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) add_to(own + i * SUM_STRIDE, terms[i]);
#endif
}

// Each array is `[K/V head of the chunk][folded row]`, with the rows padded to whole tiles.
//
// A row that gives no key any weight, or whose q or output gradient is not finite, has zeros for both.
// So a weight of 0 hides it. The first kind has a maximum of +inf, as padding has, and the second NaN.
struct Prepared {
    // Their columns are padded with zeros to HEAD_COLUMNS and VALUE_COLUMNS.
    char* q;
    char* grad_out;
    // A weight is e^(score - maximum) · factor. δ is dO·O less the gradient of the log-sum-exp.
    float* maxima;
    float* factors;
    float* deltas;
    // Null unless an option uses positions.
    Facts* facts;
    // The unscaled gradients of q, or null. They lie as fragments: `[row / 16][column / 8]`.
    float* grad_q;
    u32 rows, group;

    // This thread's first sum of the fragment that starts there.
    DEVICE float* grad_q_fragment(u64 row, int column) const {
        return grad_q + (row * HEAD_COLUMNS + column * 16) + lane() * LANE_STRIDE;
    }
};
