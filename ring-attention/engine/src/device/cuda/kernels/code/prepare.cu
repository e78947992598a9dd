// What a backward pass does for a head chunk's queries before its first block, and after its last.
#include "prepared.cuh"
#include "rows.cuh"

// So many threads share a row. In f32 it is one, which adds the terms of δ in the order that the backward
// kernel uses for dO·v. So where one key has all the weight, the two cancel exactly.
constexpr int LANES = ELEMENT == F32 ? 1 : 8;

struct Prepare {
    Prepared prepared;
    Scoring scoring;
    Array q, grad_out, out, softmax, grad_lse;
    // If it is there, each query's softmax, dO·O and gradient of the log-sum-exp go to it, for the host.
    Array terms;
    Queries queries;
    u32 first_kv_head, padding;
};

struct RoundQueries {
    Prepared prepared;
    Array grad_q;
    Queries queries;
    u32 first_kv_head;
    float scale;
};

static_assert(sizeof(Prepare) == ARGUMENT_BYTES && sizeof(Facts) == FACTS_BYTES && LANES == ROW_THREADS,
              "the host disagrees");

// The chunks of a row that this thread takes.
template <int COLUMNS, int PADDED> struct OwnChunks {
    const char* row;

    template <class Each> DEVICE void for_each(Each each) const {
        const KvRows<COLUMNS, ELEMENT, 0, false> rows = {};
#pragma unroll 2
        for (int column = threadIdx.x % LANES * Chunk::ELEMENTS; column < PADDED;
             column += LANES * Chunk::ELEMENTS) {
            each(column, row ? read_chunk(rows, row, column) : Chunk{});
        }
    }

    DEVICE void copy_to(char* packed, u64 number) const {
        for_each([&](int column, Chunk chunk) {
            *reinterpret_cast<Chunk*>(packed + (number * PADDED + column) * ELEMENT_BYTES) = chunk;
        });
    }
};

// The blocks cover the padded rows exactly.
extern "C" __global__ void prepare(const __grid_constant__ Prepare p) {
    const Prepared& made = p.prepared;
    const u64 number = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
    const u32 row = number % made.rows, rows = p.queries.rows * made.group;
    const Query query =
        p.queries.folded(p.first_kv_head + number / made.rows, min(row, rows - 1), made.group);
    OwnChunks<HEAD_DIM, HEAD_COLUMNS> q = {p.q.row(query)};
    OwnChunks<VALUE_DIM, VALUE_COLUMNS> grad_out = {p.grad_out.row(query)};

    u32 finite = true;
    float product = 0.0f;
    const float* out = p.out.floats(query);
    q.for_each([&](int, Chunk chunk) { finite &= chunk.is_finite(); });
    grad_out.for_each([&](int column, Chunk chunk) {
        finite &= chunk.is_finite();
#pragma unroll
        for (int i = 0; i < Chunk::ELEMENTS; ++i) {
            if (column + i < VALUE_DIM) product = fmaf(out[column + i], chunk[i], product);
        }
    });
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        finite &= __shfl_xor_sync(ALL_LANES, finite, distance);
        product += __shfl_xor_sync(ALL_LANES, product, distance);
    }

    const float* softmax = p.softmax.floats(query);
    const bool weighs = row < rows && softmax[1] != 0.0f;
    if (!weighs || !finite) q.row = grad_out.row = nullptr;
    q.copy_to(made.q, number);
    grad_out.copy_to(made.grad_out, number);
    if (threadIdx.x % LANES != 0) return;

    const float grad_lse = *p.grad_lse.floats(query);
    made.maxima[number] = !weighs ? infinity() : finite ? softmax[0] : not_a_number();
    made.factors[number] = weighs ? softmax[1] : 0.0f;
    made.deltas[number] = weighs ? product - grad_lse : 0.0f;
    if (made.facts) made.facts[number] = p.scoring.facts(query);
    if (p.terms.start && row < rows) {
        float* terms = p.terms.floats(query);
        terms[0] = softmax[0], terms[1] = softmax[1], terms[2] = softmax[2], terms[3] = product,
        terms[4] = grad_lse;
    }
}

// Scales and rounds the sums of dQ, and unfolds their rows. A warp takes 16 rows.
extern "C" __global__ void round_queries(const __grid_constant__ RoundQueries p) {
    const Prepared& made = p.prepared;
    const u64 first = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32 * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 row = first % made.rows + fragment_row(2 * half);
        if (row >= p.queries.rows * made.group) return;
        char* target = p.grad_q.row(p.queries.folded(p.first_kv_head + first / made.rows, row, made.group));
#pragma unroll 8
        for (int column = 0; column < HEAD_DIM; column += 8) {
            const float* sums = made.grad_q_fragment(first, column) + 2 * half * SUM_STRIDE;
            store_pairs<ELEMENT, 1>(target, column + fragment_column(0), HEAD_DIM,
                                    {{sums[0], sums[SUM_STRIDE]}}, p.scale);
        }
    }
}
