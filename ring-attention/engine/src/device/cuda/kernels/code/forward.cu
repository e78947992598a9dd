// The forward kernel. A block owns a tile of folded query rows and sweeps over the keys that they see.
//
// Its warps form a grid of ROW_WARPS × KEY_WARPS. Each has WARP_ROWS rows, and WARP_KEYS of a tile's
// keys. Decoding has few rows, so there the warps share the keys instead. Heads are padded to
// HEAD_COLUMNS, and a block makes SLICE_COLUMNS of the output.
#include "parts.cuh"
#include "products.cuh"

constexpr int ROWS = ROW_WARPS * WARP_ROWS, KEYS = KEY_WARPS * WARP_KEYS;
constexpr int M = WARP_ROWS / 16, N = WARP_KEYS / 8, OUT = SLICE_COLUMNS / 8;
constexpr bool IS_SLICED = SLICE_COLUMNS < VALUE_DIM;
// Whether tiles that hide nothing have a loop of their own. Elsewhere the masks cost little by comparison.
constexpr bool HAS_PLAIN_LOOP =
    ELEMENT != F32 && STAGED && IS_WHOLE<HEAD_DIM> && IS_WHOLE<VALUE_DIM> && !HAS_DENSE;

using QueryTile = Tile<ROWS, HEAD_COLUMNS, QueryRows<HEAD_DIM, GROUP>>;
using KeyTile = Tile<KEYS, HEAD_COLUMNS, KvRows<HEAD_DIM, STORAGE, PAGE_ROWS, false>>;
using ValueTile = Tile<KEYS, SLICE_COLUMNS, KvRows<VALUE_DIM, STORAGE, PAGE_ROWS, true>>;
using OwnQueries =
    OwnRows<M, ELEMENT == F32 ? HEAD_DIM : HEAD_COLUMNS, SLICE_COLUMNS <= 128 ? 32 : 0, QueryTile>;

constexpr u32 KEYS_AT = QueryTile::BYTES, VALUES_AT = KEYS_AT + KeyTile::BYTES;
constexpr u32 SPOILED_AT = VALUES_AT + ValueTile::BYTES, WORK_AT = SPOILED_AT + KEYS;
constexpr u32 CARE_AT = WORK_AT + sizeof(Assignment);
static_assert(CARE_AT + 2 * THREADS == SHARED_BYTES && sizeof(Forward) == ARGUMENT_BYTES,
              "the host disagrees");

DEVICE int first_own_row() { return threadIdx.x / 32 / KEY_WARPS * WARP_ROWS; }
DEVICE int key_warp() { return threadIdx.x / 32 % KEY_WARPS; }
DEVICE int first_column() { return IS_SLICED ? blockIdx.z * SLICE_COLUMNS : 0; }

// This thread has 2M rows of the tile.
DEVICE u32 own_row(int i) { return first_own_row() + 8 * i + fragment_row(0); }

struct Attention {
    const Forward& p;
    const Assignment& work = shared_at<Assignment>(WORK_AT);
    const Task& task = work.task;
    KeyTile keys = {KEYS_AT};
    ValueTile values = {VALUES_AT};
    Facts facts[2 * M];
    OnlineSoftmax softmax[M];
    Sums<M, OUT> sums;
    // The first sweep assumes that all values are finite, and that their sums stay so. If one is not, the
    // sweep is repeated with care: it scrubs the values and damps the weights. Wherever the first was
    // right, the second gives its bits.
    bool& is_careful = shared_at<bool>(CARE_AT + threadIdx.x);
    // A bit for each of this thread's rows that has seen a value which was scrubbed.
    u8& spoiled = shared_at<u8>(CARE_AT + THREADS + threadIdx.x);

    DEVICE Attention(const Forward& p) : p(p) {
        is_careful = false, spoiled = 0;
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) facts[i] = USES_POSITIONS ? p.scoring.facts(query(i)) : Facts{};
    }

    DEVICE const u32* pages() const { return p.block.table + work.head.pages; }

    template <bool MASKED> DEVICE void fetch_keys(const Run& run) {
        keys.fetch<MASKED>({p.block.k + work.head.k, p.block.k_stride, pages(), 0}, run.first, run.end);
    }

    template <bool MASKED> DEVICE void fetch_values(const Run& run) {
        values.fetch<MASKED>({p.block.v + work.head.v, p.block.v_stride, pages(), first_column()}, run.first,
                             run.end);
    }

    DEVICE u32 folded_row(int i) const { return task.first + min(own_row(i), task.rows - 1); }

    DEVICE Query query(int i) const {
        return p.block.queries.folded(p.block.first_kv_head + work.head_number, folded_row(i), GROUP);
    }

    // A power of two under which all the weights of a sweep add up to 1 at most. No sum of f16 values
    // comes near the end of f32, and weights in f16 have no range to spare.
    DEVICE float damping() const {
        return ELEMENT == F16 || !is_careful ? 1.0f : __uint_as_float((95 + __clz(work.head.keys)) << 23);
    }

    template <bool MASKED> DEVICE u32 position(const Run& run, int j) const {
        const u32 key = run.first + key_warp() * WARP_KEYS + j / 2 * 8 + fragment_column(j);
        return USES_POSITIONS ? p.block.table[work.head.positions + (MASKED ? min(key, run.end - 1) : key)]
                              : 0;
    }

    // For each of this thread's rows, a bit for each of its keys in the tile that the row sees.
    // It returns whether there is any.
    DEVICE bool mask(const Run& run, u32 (&seen)[2 * M]) const {
        const u32 first = run.first + key_warp() * WARP_KEYS;
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) {
            const KeyRanges ranges(p.block.table, work.head, folded_row(i) / GROUP);
            seen[i] = ranges.fragment_bits(first, min(first + WARP_KEYS, run.end));
        }
#pragma unroll 4
        for (int j = 0; HAS_DENSE && j < 2 * N; ++j) {
            const u32 key = position<true>(run, j);
#pragma unroll
            for (int i = 0; i < 2 * M; ++i) seen[i] &= ~(u32(!p.scoring.shows(facts[i], key)) << j);
        }
        return (seen[0] | seen[1] | seen[2 * M - 2] | seen[2 * M - 1]) != 0;
    }

    // Turns products into scores.
    template <bool MASKED>
    DEVICE void score(Sums<M, N>& scores, const Run& run, const u32 (&seen)[2 * M]) const {
#pragma unroll
        for (int j = 0; j < 2 * N; ++j) {
            const u32 key = position<MASKED>(run, j);
#pragma unroll
            for (int i = 0; i < 2 * M; ++i) {
                float& product = scores[i / 2][j / 2][i % 2 * 2 + j % 2];
                const Score score = p.scoring.score(product, facts[i], key);
                product = !MASKED || seen[i] >> j & 1 ? score.value : -infinity();
            }
        }
    }

    // Replaces the values that are not finite with zeros, and notes which rows see one.
    DEVICE void scrub_values(const u32 (&seen)[2 * M]) {
        const u8* flags = &shared_at<u8>(SPOILED_AT + key_warp() * WARP_KEYS);
        if (!scrub<KEYS>(values, &shared_at<u8>(SPOILED_AT))) return;
        u32 keys = 0;
#pragma unroll 1
        for (int j = 0; j < 2 * N; ++j) keys |= u32(flags[j / 2 * 8 + fragment_column(j)]) << j;
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) spoiled |= u32((seen[i] & keys) != 0) << i;
    }

    // Applies dropout and damping.
    template <bool MASKED> DEVICE void weigh(Sums<M, N>& weights, const Run& run) const {
        const float factor = MASKED ? damping() : 1.0f;
#pragma unroll
        for (int j = 0; j < 2 * N; ++j) {
            const u32 key = position<MASKED>(run, j);
#pragma unroll
            for (int i = 0; i < 2 * M; ++i) {
                float& weight = weights[i / 2][j / 2][i % 2 * 2 + j % 2];
                weight = p.scoring.drops(facts[i], key) ? 0.0f : weight * factor;
            }
        }
    }

    // One tile, whose keys are on their way. Its values load during the first product, and the next
    // tile's keys during the softmax and the second.
    template <bool MASKED> DEVICE void step(const OwnQueries& queries, Sweep<KEYS>& sweep) {
        const Run run = sweep.run;
        const int first_key = key_warp() * WARP_KEYS;
        u32 seen[2 * M];
        const bool sees = !MASKED || mask(run, seen);
        await_copies();
        keys.land();
        if (!is_needed<HAS_DENSE>(sees)) {
            sweep.advance(p.block.table);
            if (sweep.left > 0) fetch_keys<MASKED>(sweep.run);
            return;
        }
        // The test always holds. From compute capability 9.0, ptxas spills unless a branch keeps these
        // addresses out of the product, where every register is taken.
        if (__CUDA_ARCH__ < 900 || work.exists) fetch_values<MASKED>(run);
        sweep.advance(p.block.table);

        Sums<M, N> scores;
        queries.dot(scores, keys, first_key);
        if constexpr (decltype(keys.rows)::IS_BYTES) {
#pragma unroll
            for (int i = 0; i < M * N * 4; ++i) {
                scores[i / 4 / N][i / 4 % N][i % 4] *=
                    keys.scale(first_key + i / 4 % N * 8 + fragment_column(i));
            }
        }

        await_copies();
        values.land();
        __syncthreads();
        if (sweep.left > 0) fetch_keys<MASKED>(sweep.run);
        score<MASKED>(scores, run, seen);
        if (MASKED && is_careful) scrub_values(seen);
        float factors[M][2];
        bool has_risen = false;
#pragma unroll
        for (int m = 0; m < M; ++m) {
            softmax[m].update(scores[m], factors[m]);
            has_risen |= factors[m][0] != 1.0f || factors[m][1] != 1.0f;
        }
        // Late in a long sweep, few tiles raise a maximum.
        if (__any_sync(ALL_LANES, has_risen)) {
#pragma unroll
            for (int m = 0; m < M; ++m) rescale(sums[m], factors[m]);
        }
        weigh<MASKED>(scores, run);
        add_weighted(sums, scores, values, first_key, 0);
    }

    // The host lists the partial tiles first, so a whole tile is followed only by others.
    DEVICE void run(const OwnQueries& queries, Sweep<KEYS> sweep) {
        clear(sums);
#pragma unroll
        for (int m = 0; m < M; ++m) softmax[m] = {};
        while (sweep.left > 0 && (!HAS_PLAIN_LOOP || sweep.run.is_partial || is_careful))
            step<true>(queries, sweep);
        if constexpr (HAS_PLAIN_LOOP) {
            while (sweep.left > 0) step<false>(queries, sweep);
        }
    }

    DEVICE bool is_finite() const {
        float zero = 0.0f;
#pragma unroll
        for (int i = 0; i < M * OUT * 4; ++i) zero = fmaf(sums[i / 4 / OUT][i / 4 % OUT][i % 4], 0.0f, zero);
        return zero == 0.0f;
    }

    DEVICE void write() const {
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) {
            const float gain =
                row_sum(spoiled >> i & 1) > 0.0f ? not_a_number() : p.scoring.boost / damping();
            const Header header = softmax[i / 2].header(i % 2);
            const bool real = own_row(i) < task.rows;
            if constexpr (!HAS_PARTS) {
                end_row<VALUE_DIM>(p.results, query(i), real, header, sums[i / 2], i % 2, gain);
            } else if (real) {
                float* state = p.parts.state(blockIdx.x, blockIdx.y * KEY_WARPS + key_warp(), own_row(i));
                if (first_column() == 0 && lane() % 4 == 0) state[0] = header.max, state[1] = header.total;
                float pairs[OUT][2];
#pragma unroll
                for (int j = 0; j < 2 * OUT; ++j) pairs[j / 2][j % 2] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                store_pairs<F32>(reinterpret_cast<char*>(state + STATE_HEADER),
                                 first_column() + fragment_column(0), VALUE_DIM, pairs,
                                 gain / divisor(header.total));
            }
        }
    }
};

// The grid is tasks × splits × slices.
extern "C" __global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ Forward p) {
    Assignment& work = shared_at<Assignment>(WORK_AT);
    if (threadIdx.x == 0) work = {p.block, Work(p.block, blockIdx.x), blockIdx.z};
    __syncthreads();
    const Task& task = work.task;
    if (!work.exists) return;
    if (HAS_PARTS ? blockIdx.y >= p.parts.splits_of(task)
                  : task.steps == 0 && p.results.has_prior && !p.results.is_last) {
        return;
    }

    QueryTile tile = {0};
    tile.fetch({p.q, p.block.queries, p.block.first_kv_head + work.head_number}, task.first,
               task.first + task.rows);
    Attention attention(p);
    const auto start = [&] {
        const Sweep<KEYS> sweep(p.block.table, task, blockIdx.y * p.parts.span, p.parts.span);
        if (sweep.left > 0) attention.fetch_keys<true>(sweep.run);
        return sweep;
    };
    Sweep<KEYS> sweep = start();
    await_copies();
    __syncthreads();
    const OwnQueries queries(tile, first_own_row());
    for (;; attention.is_careful = true, sweep = start()) {
        attention.run(queries, sweep);
        if (attention.is_careful || !__syncthreads_or(!attention.is_finite())) break;
    }
    attention.write();
}
