// Kernels on running states, with a block for each row.
#include "parts.cuh"
#include "segments.cuh"

// Merges a query's prior state with `count` others, which lie `stride` floats apart, in their order.
DEVICE void merge_row(const Results& results, Query query, const float* parts, u32 count, u64 stride,
                      int columns) {
    const auto header = [&](u32 part) { return Header{parts[part * stride], parts[part * stride + 1]}; };
    // Every warp works out the header for itself.
    const Header prior = results.prior(query);
    float max = prior.max, total = 0.0f;
    for (u32 part = lane(); part < count; part += 32) max = fmaxf(max, header(part).max);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
        max = fmaxf(max, __shfl_xor_sync(ALL_LANES, max, distance));
    for (u32 part = lane(); part < count; part += 32) total += total_under(header(part), max);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    total += total_under(prior, max);
    __syncthreads();

    const RowWriter writer(results, query, {max, total}, threadIdx.x == 0);
    const float inverse = 1.0f / divisor(total);
    for (int column = 2 * threadIdx.x; column < columns; column += 2 * blockDim.x) {
        float first = 0.0f, second = 0.0f;
        const auto add = [&](const float* state, Header header) {
            const float share = total_under(header, max) * inverse;
            first = fmaf(state[STATE_HEADER + column], share, first);
            second = fmaf(state[STATE_HEADER + min(column + 1, columns - 1)], share, second);
        };
        if (results.has_prior) add(results.state.floats(query), prior);
#pragma unroll 8
        for (u32 part = 0; part < count; ++part) add(parts + part * stride, header(part));
        writer.write<1>(column, columns, {{first, second}});
    }
}

// Follows an `attend` that wrote parts. The grid is tasks × rows.
extern "C" __global__ void merge_parts(const __grid_constant__ Forward p) {
    const Work work(p.block, blockIdx.x);
    if (!work.exists()) return;
    const Task& task = work.task(p.block);
    if (blockIdx.y >= task.rows) return;
    const Parts& parts = p.parts;
    const Query query = p.block.queries.folded(p.block.first_kv_head + work.head_number,
                                               task.first + blockIdx.y, parts.group);
    merge_row(p.results, query, parts.state(blockIdx.x, 0, blockIdx.y),
              parts.splits_of(task) * parts.key_warps, parts.stride(), parts.columns);
}

struct Finalize {
    Results results;
    Queries queries;
    // Numbered through the whole batch.
    u32 first_head;
    u32 columns;
};

// Ends queries that have seen all their keys, or none.
extern "C" __global__ void finalize(const __grid_constant__ Finalize p) {
    const Query query = p.queries.at(p.first_head + blockIdx.x / p.queries.rows, blockIdx.x % p.queries.rows);
    merge_row(p.results, query, nullptr, 0, 0, p.columns);
}

// Each word of the segments is a running state.
extern "C" __global__ void merge_segments(const __grid_constant__ Segments p) {
    const Move move = p.move(blockIdx.x);
    Results results = {};
    results.state.start = move.to;
    results.has_prior = true;
    merge_row(results, {}, reinterpret_cast<const float*>(move.from), 1, 0, p.word / 4 - STATE_HEADER);
}
