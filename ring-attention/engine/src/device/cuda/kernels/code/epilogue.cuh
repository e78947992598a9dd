// What becomes of a query's sums: they merge into its running state, or after the last block into
// its results. "The merge" in docs/architecture.md has the formula.
#pragma once
#include "softmax.cuh"

constexpr int STATE_HEADER = 2;

struct Results {
    Array state, out, lse;
    // Only training has these.
    Array softmax, unrounded;
    // One for each head, or null.
    const float* sinks;
    // Whether `state` holds the result of earlier blocks, and whether to write the outputs instead of it.
    u32 has_prior, is_last;

    DEVICE Header prior(Query query) const {
        if (!has_prior) return {};
        const float* row = state.floats(query);
        return {row[0], row[1]};
    }
};

// The total of a `part`, under the maximum of the whole.
DEVICE float total_under(Header part, float max) { return part.total * exponential(part.max - max); }

DEVICE float divisor(float total) { return total == 0.0f ? 1.0f : total; }

// Writes a query's row, once its header over all the keys so far is known.
struct RowWriter {
    const Results& results;
    Query query;
    // The weight of all the keys together, which turns their mean value into the output.
    float share = 1.0f;

    // One of the threads that share the row must be the `leader`, and all must have read its prior header.
    DEVICE RowWriter(const Results& results, Query query, Header header, bool leader)
        : results(results), query(query) {
        if (!results.is_last) {
            float* state = results.state.floats(query);
            if (leader) state[0] = header.max, state[1] = header.total;
            return;
        }
        // This is `Softmax::finalize` of spec/softmax.rs.
        const float sink = results.sinks ? results.sinks[query.head] : -infinity();
        const float top = fmaxf(header.max, sink);
        const float of_keys = header.max == top ? 1.0f : exponential(header.max - top);
        const float of_sink = sink == top ? 1.0f : exponential(sink - top);
        const float sum = fmaf(header.total, of_keys, of_sink);
        share = header.total * of_keys / divisor(sum);
        if (!leader) return;
        *results.lse.floats(query) = top + logf(sum);
        if (results.softmax.start) {
            float* softmax = results.softmax.floats(query);
            softmax[0] = header.max;
            softmax[1] = header.total == 0.0f ? 0.0f : of_keys / divisor(sum);
            softmax[2] = of_sink / divisor(sum);
        }
    }

    // Takes the means of the values, in pairs that are 8 columns apart, from an even `column`.
    template <int N> DEVICE void write(int column, int columns, const float (&means)[N][2]) const {
        // The state, or else the unrounded output.
        char* wide =
            results.is_last ? results.unrounded.row(query) : results.state.row(query) + 4 * STATE_HEADER;
        if (!results.is_last || results.unrounded.start)
            store_pairs<F32>(wide, column, columns, means, share);
        if (results.is_last) store_pairs<ELEMENT>(results.out.row(query), column, columns, means, share);
    }
};

// Ends one of a thread's two rows, which is `half` of each fragment. The `sums` times `gain` are
// those of the weighted values. The whole warp must call it, even for a row that is not `real`.
template <int COLUMNS, int N>
DEVICE void end_row(const Results& results, Query query, bool real, Header own, const float (&sums)[N][4],
                    int half, float gain) {
    const Header prior = real ? results.prior(query) : Header{};
    __syncwarp();
    if (!real) return;
    const float max = fmaxf(prior.max, own.max), of_own = exponential(own.max - max);
    const float of_prior = total_under(prior, max), total = fmaf(own.total, of_own, of_prior);
    const float own_share = of_own / divisor(total) * gain, prior_share = of_prior / divisor(total);

    // All loads come before the first store, so that they are in flight together.
    float means[N][2];
    const float* earlier = results.state.floats(query) + STATE_HEADER;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
        const int column = i / 2 * 8 + fragment_column(i);
        const float before = results.has_prior && column < COLUMNS ? earlier[column] : 0.0f;
        means[i / 2][i % 2] = fmaf(before, prior_share, __fmul_rn(sums[i / 2][2 * half + i % 2], own_share));
    }
    RowWriter(results, query, {max, total}, lane() % 4 == 0).write(fragment_column(0), COLUMNS, means);
}
