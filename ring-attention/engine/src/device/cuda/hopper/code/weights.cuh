// From products q·k to weights, in two instructions each: 2^(product · slope - offset).
//
// The offset holds the row's maximum, rounded. That rounding shifts all the row's exponents, by under
// 2^-14 while the maximum is at most STEEP. A larger one is first subtracted from each rounded score, as
// the general kernels do it. Which way a row goes depends on that row alone.
#pragma once
#include "scores.cuh"
#include "softmax.cuh"

constexpr float STEEP = 256.0f;

DEVICE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// The scale is positive, so the largest product gives the largest score.
struct Scaling {
    float scale, inverse, slope;
    float softcap, inverse_softcap;

    DEVICE Score capped_score(float product) const { return capped(__fmul_rn(product, scale), softcap, inverse_softcap); }

    // What is left to apply to a product, or to a score that has been capped.
    DEVICE Scaling remaining() const { return SOFTCAP ? Scaling{1.0f, 1.0f, LOG2_E} : *this; }

    // The product whose score is that of `product`, less `max`.
    DEVICE float lowered(float product, float max) const {
        return __fmul_rn(__fsub_rn(__fmul_rn(product, scale), max), inverse);
    }

    DEVICE float weight(float product, float offset) const { return power_of_two(fmaf(product, slope, -offset)); }
};

// The online softmax of a thread's two rows.
struct FusedSoftmax {
    // Until the end, a total covers only this thread's columns.
    Header rows[2];
    // Weights are 2^damping times too small.
    float damping;

    // The weights of so many `keys` then add up to 1 at most, so no sum of finite values overflows. No sum
    // of f16 values could, and weights in f16 have no range to spare.
    DEVICE explicit FusedSoftmax(u32 keys) : damping(ELEMENT == F16 ? 0.0f : float(32 - __clz(keys))) {}

    DEVICE float gain() const { return __uint_as_float(127 + int(damping) << 23); }

    // Turns `products`, which are -inf where hidden, into weights. Each row's earlier sums must then be
    // multiplied by its factor.
    template <int N> DEVICE void update(const Scaling& scaling, float (&products)[N][4], float (&factors)[2]) {
        float offsets[2];
        bool steep[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            // Two chains, because each step of one waits for the last.
            float tops[2] = {products[0][2 * half], products[0][2 * half + 1]};
#pragma unroll
            for (int i = 2; i < 2 * N; ++i) tops[i % 2] = fmaxf(tops[i % 2], products[i / 2][2 * half + i % 2]);
            const float max = fmaxf(rows[half].max, __fmul_rn(row_max(fmaxf(tops[0], tops[1])), scaling.scale));
            factors[half] = exponential(__fsub_rn(rows[half].max, max));
            rows[half].max = max;
            offsets[half] = fmaf(max, LOG2_E, damping);
            steep[half] = fabsf(max) > STEEP;
        }
        if (__builtin_expect(__any_sync(ALL_LANES, steep[0] || steep[1]), false)) {
#pragma unroll
            for (int i = 0; i < 4 * N; ++i) {
                float& product = products[i / 4][i % 4];
                if (steep[i % 4 / 2]) product = scaling.lowered(product, rows[i % 4 / 2].max);
            }
            if (steep[0]) offsets[0] = damping;
            if (steep[1]) offsets[1] = damping;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            // A tile is summed apart, which keeps the error of a long total small.
            float sum;
#pragma unroll
            for (int i = 0; i < 2 * N; ++i) {
                float& product = products[i / 2][2 * half + i % 2];
                product = scaling.weight(product, offsets[half]);
                sum = i == 0 ? product : __fadd_rn(sum, product);
            }
            rows[half].total = fmaf(rows[half].total, factors[half], sum);
        }
    }

    // The whole warp must call it.
    DEVICE Header header(int half) const { return {rows[half].max, row_sum(rows[half].total) * gain()}; }
};
