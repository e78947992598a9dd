// The backward kernel. A block owns a tile of keys, 16 for each warp, and sweeps over the tiles of
// QUERIES folded rows that see them, last first. It makes all three gradients in five products:
//
//     Sᵀ = K Qᵀ    dPᵀ = V dOᵀ    dV += Pᵀ dO    dK += dSᵀ Q    dQ += dS K
//
// With keys as rows, Pᵀ and dSᵀ are already the left sides of the next products, and stay in registers.
// Only the last product needs all the warps' keys, so dSᵀ also goes through shared memory.
//
// Sums for heads of over 128 columns would not fit the registers, so SLICES blocks each take some.
#include "prepared.cuh"
#include "products.cuh"
#include "turns.cuh"

constexpr int WARPS = THREADS / 32, KEYS = 16 * WARPS, N = QUERIES / 8;
constexpr int K_SLICE = HEAD_COLUMNS / SLICES, V_SLICE = VALUE_COLUMNS / SLICES;
constexpr bool HAS_PLAIN_LOOP = ELEMENT != F32 && STAGED && !HAS_DENSE;

struct Backward {
    Block block;
    Scoring scoring;
    Prepared prepared;
    // Each is null unless it is wanted.
    float* grad_k;
    float* grad_v;
    Dense grad_bias;
    // The next ticket. For each head and slice, a `Turn` follows for each tile of queries, then of keys.
    u32* counters;
    u32 query_tiles, key_tiles;
};

// The warps that share a tile of dQ, down and across. As many as possible work, each on a squarish part.
struct WarpGrid {
    int down = 1, across = 1;

    DEVICE constexpr WarpGrid() {
        for (int d = 1; d <= QUERIES / 16; ++d) {
            for (int a = 1; a * d <= WARPS; ++a) {
                if (QUERIES % (16 * d) == 0 && K_SLICE % (16 * a) == 0 && cost(d, a) < cost(down, across))
                    down = d, across = a;
            }
        }
    }

    static DEVICE constexpr int cost(int d, int a) {
        return QUERIES / d * (K_SLICE / a) + QUERIES / d + K_SLICE / a;
    }
};
constexpr int DOWN = WarpGrid().down, ACROSS = WarpGrid().across;

using KeyTile = Tile<KEYS, HEAD_COLUMNS, KvRows<HEAD_DIM, ELEMENT, 0, false>>;
using ValueTile = Tile<KEYS, VALUE_COLUMNS, KvRows<VALUE_DIM, ELEMENT, 0, false>>;
using QueryTile = Tile<QUERIES, HEAD_COLUMNS, PackedRows<HEAD_COLUMNS>>;
using GradOutTile = Tile<QUERIES, VALUE_COLUMNS, PackedRows<VALUE_COLUMNS>>;
using SlopeTile = Swizzled<KEYS, QUERIES>;
constexpr int BUDGET = HEAD_COLUMNS + VALUE_COLUMNS + QUERIES <= 192 ? 16 : 0;
using OwnKeys = OwnRows<1, ELEMENT == F32 ? HEAD_DIM : HEAD_COLUMNS, BUDGET, KeyTile>;
using OwnValues = OwnRows<1, ELEMENT == F32 ? VALUE_DIM : VALUE_COLUMNS, BUDGET, ValueTile>;

// A stage holds a tile of q, one of dO, and their maxima, factors and deltas.
constexpr u32 STATISTICS_IN_STAGE = QueryTile::BYTES + GradOutTile::BYTES;
constexpr u32 STAGE_BYTES = STATISTICS_IN_STAGE + 16 * QUERIES;
constexpr u32 VALUES_AT = KeyTile::BYTES, SLOPES_AT = VALUES_AT + ValueTile::BYTES;
constexpr u32 STAGES_AT = SLOPES_AT + SlopeTile::BYTES, BIAS_AT = STAGES_AT + STAGES * STAGE_BYTES;
constexpr u32 BIAS_PITCH = KEYS + 4, SPOILED_AT = BIAS_AT + (GRAD_BIAS ? 4 * QUERIES * BIAS_PITCH : 0);
constexpr u32 WORK_AT = SPOILED_AT + KEYS, HELD_AT = WORK_AT + sizeof(Assignment), MASKS_ALL_AT = HELD_AT + 4;
static_assert(MASKS_ALL_AT + THREADS == SHARED_BYTES && sizeof(Backward) == ARGUMENT_BYTES,
              "the host disagrees");

// Passing a turn and waiting for one both stall a warp, so they fall to different warps.
constexpr u32 PASSER = THREADS - 1, NONE = ~0u;

DEVICE int warp() { return threadIdx.x / 32; }

// The gradient of one key's elements of the bias. Neighbouring queries often share an element, and their
// terms are added up first, in f64 so that a long sum does not drift.
struct BiasSum {
    float* element = nullptr;
    double sum = 0.0;

    DEVICE void add(float* target, float term) {
        if (target != element) {
            flush();
            element = target, sum = 0.0;
        }
        sum += term;
    }

    DEVICE void flush() const {
        if (element) add_to(element, float(sum));
    }
};

struct Gradients {
    const Backward& p;
    const Assignment& work = shared_at<Assignment>(WORK_AT);
    const Task& task = work.task;
    KeyTile keys = {0};
    ValueTile values = {VALUES_AT};
    QueryTile queries = {0};
    GradOutTile grad_out = {0};
    SlopeTile slopes = {SLOPES_AT};
    Sums<1, K_SLICE / 8> grad_k;
    Sums<1, V_SLICE / 8> grad_v;
    BiasSum grad_bias;
    // The global positions of this thread's two keys.
    u32 positions[2];
    u32 stage = STAGES_AT;
    // The tile of queries whose turn this block still holds. Only the `PASSER` uses it.
    u32& held = shared_at<u32>(HELD_AT);

    DEVICE Gradients(const Backward& p) : p(p) {
        if (threadIdx.x == PASSER) held = NONE;
        clear(grad_k);
        clear(grad_v);
#pragma unroll
        for (int half = 0; half < 2; ++half) positions[half] = position(own_key(half));
    }

    static DEVICE u32 own_key(int half) { return 16 * warp() + fragment_row(2 * half); }
    DEVICE u64 prepared_row(u32 row) const { return u64(work.head_number) * p.prepared.rows + row; }
    DEVICE int slice() const { return SLICES == 1 ? 0 : work.slice; }
    DEVICE u32 real_rows() const { return p.block.queries.rows * GROUP; }
    DEVICE u32 mark() const { return work.task_number + 1; }

    DEVICE u32 position(u32 key) const {
        return USES_POSITIONS ? p.block.table[work.head.positions + task.first + min(key, task.rows - 1)] : 0;
    }

    DEVICE Facts facts(u32 row) const {
        return USES_POSITIONS ? p.prepared.facts[prepared_row(row)] : Facts{};
    }

    DEVICE Turn turn(u32 number) const {
        const u64 list = (work.head_number - p.block.first_head) * SLICES + slice();
        return {p.counters + 1 + list * (p.query_tiles + p.key_tiles) + number};
    }

    // Passes on the turn that it holds, and notes the one that it will have by the next call.
    DEVICE void pass_turn(u32 next) const {
        if (!ORDERED || threadIdx.x != PASSER) return;
        if (held != NONE) turn(held).pass(mark());
        held = next;
    }

    static DEVICE void place(QueryTile& q, GradOutTile& grad_out, u32 stage) {
        q.start = stage;
        grad_out.start = stage + QueryTile::BYTES;
    }

    // Starts to load the tile of queries from `first`.
    DEVICE void fetch(u32 first, u32 stage) {
        place(queries, grad_out, stage);
        queries.fetch<false>({p.prepared.q + prepared_row(first) * (HEAD_COLUMNS * ELEMENT_BYTES)}, 0,
                             QUERIES);
        grad_out.fetch<false>({p.prepared.grad_out + prepared_row(first) * (VALUE_COLUMNS * ELEMENT_BYTES)},
                              0, QUERIES);
        // The three arrays of statistics are equally far apart.
#pragma unroll
        for (u32 pass = 0; pass < 3 * QUERIES / 4; pass += THREADS) {
            const u32 chunk = pass + threadIdx.x;
            if (chunk >= 3 * QUERIES / 4) break;
            const float* array =
                p.prepared.maxima + chunk / (QUERIES / 4) * (p.prepared.factors - p.prepared.maxima);
            copy_async(stage + STATISTICS_IN_STAGE + 16 * chunk,
                       array + prepared_row(first) + chunk % (QUERIES / 4) * 4, true);
        }
    }

    // For each of this thread's two keys, a bit for each of its queries that sees it.
    DEVICE void mask(u32 first, u32 (&seen)[2]) const {
        seen[0] = seen[1] = 0;
#pragma unroll 2
        for (int j = 0; j < 2 * N; ++j) {
            const u32 row = first + j / 2 * 8 + fragment_column(j);
            if (row >= real_rows()) break;
            const u32 bits = KeyRanges(p.block.table, work.head, row / GROUP).bits(task.first + own_key(0));
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                seen[half] |= (bits >> 8 * half & p.scoring.shows(facts(row), positions[half])) << j;
            }
        }
    }

    // Turns q·k into the weights that reached the values, and dO·v into the gradients of q·k over the scale.
    template <bool MASKED>
    DEVICE void differentiate(Sums<1, N>& weights, Sums<1, N>& gradients, u32 first,
                              const u32 (&seen)[2]) const {
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const auto pair = [&](int array) {
                return shared_at<float2>(stage + STATISTICS_IN_STAGE +
                                         4 * (array * QUERIES + 8 * n + fragment_column(0)));
            };
            const float2 maxima = pair(0), factors = pair(1), deltas = pair(2);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int query = 8 * n + fragment_column(i), half = i / 2;
                const Facts facts = this->facts(first + query);
                Score score = p.scoring.score(weights[0][n][i], facts, positions[half]);
                if (MASKED && shared_at<u8>(SPOILED_AT + own_key(half))) score.value = not_a_number();
                const float below = __fsub_rn(score.value, i % 2 ? maxima.y : maxima.x);
                const float weight = __fmul_rn(exponential(below), i % 2 ? factors.y : factors.x);
                const bool dropped = p.scoring.drops(facts, positions[half]);
                const float pull = !DROPOUT  ? gradients[0][n][i]
                                   : dropped ? 0.0f
                                             : __fmul_rn(gradients[0][n][i], p.scoring.boost);
                const float slope = __fmul_rn(weight, __fsub_rn(pull, i % 2 ? deltas.y : deltas.x));

                const bool counts = !MASKED || seen[half] >> (2 * n + i % 2) & 1;
                weights[0][n][i] = counts && !dropped ? weight : 0.0f;
                gradients[0][n][i] = !counts ? 0.0f : SOFTCAP ? __fmul_rn(slope, score.rate) : slope;
                if (GRAD_BIAS)
                    shared_at<float>(BIAS_AT + 4 * (query * BIAS_PITCH + own_key(half))) =
                        counts ? slope : 0.0f;
            }
        }
    }

    DEVICE void add_to_queries(u32 first) const {
        constexpr int ROWS = QUERIES / DOWN, COLUMNS = K_SLICE / ACROSS;
        if (DOWN * ACROSS < WARPS && warp() >= DOWN * ACROSS) return;
        const int row = warp() / ACROSS * ROWS, column = slice() * K_SLICE + warp() % ACROSS * COLUMNS;
        Sums<ROWS / 16, COLUMNS / 8> sums;
        clear(sums);
#pragma unroll(HAS_PLAIN_LOOP ? WARPS : 1)
        for (int key = 0; key < KEYS; key += 16) {
            Weights square[ROWS / 16];
#pragma unroll
            for (int m = 0; m < ROWS / 16; ++m) square[m] = Weights::transposed(slopes, key, row + 16 * m);
            add_rows(sums, square, keys, key, column);
        }
        float* target = p.prepared.grad_q_fragment(prepared_row(first + row), column);
#pragma unroll
        for (int m = 0; m < ROWS / 16; ++m) {
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; ++n)
                add_fragment(target + 16 * m * HEAD_COLUMNS + 128 * n, sums[m][n]);
        }
    }

    // Several queries may share an element, so one thread does all the additions for its key.
    DEVICE void add_to_bias(u32 first) {
        if (slice() != 0 || threadIdx.x >= task.rows) return;
        const u32 key = position(threadIdx.x);
#pragma unroll 1
        for (u32 row = first; row < min(first + QUERIES, real_rows()); ++row) {
            const Query query = p.block.queries.folded(p.block.first_kv_head + work.head_number, row, GROUP);
            grad_bias.add(reinterpret_cast<float*>(p.grad_bias.array.start + p.grad_bias.offset(query)) + key,
                          shared_at<float>(BIAS_AT + 4 * ((row - first) * BIAS_PITCH + threadIdx.x)));
        }
    }

    // One tile of queries, which is on its way. With one stage, the next loads during the last product only.
    template <bool MASKED>
    DEVICE void step(const OwnKeys& own_keys, const OwnValues& own_values, Sweep<-QUERIES>& sweep) {
        const Run run = sweep.run;
        u32 seen[2];
        if (MASKED) mask(run.first, seen);
        sweep.advance(p.block.table);
        await_copies();
        const bool needed = is_needed<HAS_DENSE>(!MASKED || (seen[0] | seen[1]) != 0);
        const u32 next_stage = STAGES == 1 ? stage : 2 * STAGES_AT + STAGE_BYTES - stage;
        pass_turn(run.first / QUERIES);
        if (STAGES == 2 && sweep.left > 0) fetch(sweep.run.first, next_stage);
        place(queries, grad_out, stage);

        if (needed) {
            Sums<1, N> weights, gradients;
            own_keys.dot(weights, queries, 0);
            own_values.dot(gradients, grad_out, 0);
            differentiate<MASKED>(weights, gradients, run.first, seen);
#pragma unroll
            for (int n = 0; n < N; n += 2)
                Weights::of(gradients[0][n], gradients[0][n + 1]).store(slopes, 16 * warp(), 8 * n);
            add_weighted(grad_v, weights, grad_out, 0, slice() * V_SLICE);
            add_weighted(grad_k, gradients, queries, 0, slice() * K_SLICE);
        }

        if (ORDERED && threadIdx.x == 0) turn(run.first / QUERIES).await(run.after);
        __syncthreads();
        stage = next_stage;
        if (STAGES == 1 && sweep.left > 0) fetch(sweep.run.first, stage);
        if (needed && p.prepared.grad_q) add_to_queries(run.first);
        if (needed && GRAD_BIAS) add_to_bias(run.first);
    }

    template <int COLUMNS, int FRAGMENTS>
    DEVICE void add_sums(float* target, const Sums<1, FRAGMENTS>& sums, float factor) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (!target || own_key(half) >= task.rows) continue;
            float* row = target + (u64(work.head.first_row) + task.first + own_key(half)) * COLUMNS;
#pragma unroll
            for (int j = 0; j < 2 * FRAGMENTS; ++j) {
                const int column = (slice() * FRAGMENTS + j / 2) * 8 + fragment_column(j);
                if (column < COLUMNS) add_to(row + column, sums[0][j / 2][2 * half + j % 2] * factor);
            }
        }
    }

    // A long sweep may be cut into several tasks, which take turns at the keys' gradients.
    DEVICE void write() const {
        const Turn own = turn(p.query_tiles + task.first / KEYS);
        __syncthreads();
        pass_turn(NONE);
        if (threadIdx.x == 0) own.await(task.after);
        __syncthreads();
        add_sums<HEAD_DIM>(p.grad_k, grad_k, p.scoring.scale);
        add_sums<VALUE_DIM>(p.grad_v, grad_v, p.scoring.boost);
        if (GRAD_BIAS) grad_bias.flush();
        __syncthreads();
        if (threadIdx.x == 0) own.pass(mark());
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) differentiate(const __grid_constant__ Backward p) {
    Assignment& work = shared_at<Assignment>(WORK_AT);
    if (threadIdx.x == 0) {
        const u32 ticket = atomicAdd(p.counters, 1);
        work = {p.block, Work(p.block, ticket / SLICES), ticket % SLICES};
    }
    __syncthreads();
    const Task& task = work.task;
    if (!work.exists) return;

    Gradients gradients(p);
    Sweep<-QUERIES> sweep(p.block.table, task, 0, task.steps);
    gradients.keys.fetch({p.block.k + work.head.k, p.block.k_stride}, task.first, task.first + task.rows);
    gradients.values.fetch({p.block.v + work.head.v, p.block.v_stride}, task.first, task.first + task.rows);
    gradients.fetch(sweep.run.first, gradients.stage);
    await_copies();
    __syncthreads();
    // The masked step gives NaN to the queries that do see a key which was scrubbed.
    bool& masks_all = shared_at<bool>(MASKS_ALL_AT + threadIdx.x);
    masks_all = scrub<KEYS>(gradients.keys, &shared_at<u8>(SPOILED_AT));
    const OwnKeys keys(gradients.keys, 16 * warp());
    const OwnValues values(gradients.values, 16 * warp());
    while (sweep.left > 0) {
        while (sweep.left > 0 && (!HAS_PLAIN_LOOP || sweep.run.is_partial || masks_all))
            gradients.step<true>(keys, values, sweep);
        if constexpr (HAS_PLAIN_LOOP) {
            while (sweep.left > 0 && !sweep.run.is_partial) gradients.step<false>(keys, values, sweep);
        }
    }
    gradients.write();
}
