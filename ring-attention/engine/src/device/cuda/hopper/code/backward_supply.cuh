// The backward kernel's arguments and shared memory, and its first warpgroup. Two warps of that load, and
// two add the tiles of dQ to their sums.
#pragma once
#include "prepared.cuh"
#include "roles.cuh"
#include "turns.cuh"
#include "weights.cuh"

// A tile of queries is taken a part at a time. It has as many parts as make two squares of dQ.
constexpr int KEYS = 128, PART = 64, PARTS = 128 / HEAD_DIM, QUERIES = PARTS * PART, STAGES = 2, ADDERS = 2;
using Split = Registers<PARTS == 1 ? 40 : 56>;
using Team = Loaders<PART>;

static_assert(LANE_STRIDE == 4, "a thread's four sums of dQ are neighbours");

struct Backward {
    // Of `prepared`.
    TensorMap q, grad_out;
    Block block;
    Prepared prepared;
    KvMaps maps;
    // Each is null unless it is wanted.
    float* grad_k;
    float* grad_v;
    // The next ticket. For each head, a `Turn` follows for each tile of queries, then of keys.
    u32* counters;
    u32 query_tiles, key_tiles;
    // Whether tasks add to dQ in turn.
    u32 is_ordered;
    Scaling scaling;

    DEVICE Turn turn(u32 head_number, u32 number) const {
        return {counters + 1 + u64(head_number) * (query_tiles + key_tiles) + number};
    }
};
static_assert(sizeof(Backward) == ARGUMENT_BYTES, "the host disagrees");

// What a step needs to know of each query of a part.
struct alignas(16) Notes {
    // Of the exponents: see weights.cuh.
    float offsets[PART];
    // The maximum, if it is not part of the offset, and else 0.
    float maxima[PART];
    // -δ, as a fragment has it: each two neighbours twice. The sums of dP start from it.
    float4 negated_deltas[PART / 2];
    // In a partial tile, a bit for each key that it sees.
    u32 seen[KEYS / 32][PART];
    // A byte from each loading warp.
    alignas(2) u8 flags[Team::WARPS];

    static constexpr u32 PARTIAL = 1, HAS_MAXIMA = 2;
    DEVICE u32 all_flags() const { return *reinterpret_cast<const u16*>(flags); }
    static DEVICE bool has(u32 all_flags, u32 flag) { return all_flags & flag * 0x101; }
};

struct Shared {
    TileMemory<KEYS, HEAD_DIM> k, v;
    TileMemory<QUERIES, HEAD_DIM> q[STAGES], grad_out[STAGES];
    // dSᵀ. With two, a warpgroup can write one while the other still reads the last.
    TileMemory<KEYS, QUERIES> slopes[2];
    // In the order of `Prepared::grad_q`.
    float4 grad_q[QUERIES * HEAD_DIM / 4];
    Notes notes[STAGES][PARTS];
    Job jobs[2];
    u32 drawn;
    Pipeline<1> keys;
    Pipeline<STAGES> queries;
    // The adders take the tiles of dQ in turn. There is one buffer, so it is free again once the adder of
    // the previous tile has emptied it.
    Pipeline<ADDERS> additions;
};

struct Loader {
    const Backward& p;
    Shared& shared;
    // How many of each it has handed over.
    u32 jobs = 0, tiles = 0;
    u32 acquired = ~0u;

    // Each thread has one query. With a softcap every maximum is kept apart.
    DEVICE void note(Notes& notes, const Work& work, u32 row, bool is_partial) const {
        const u32 query = threadIdx.x;
        const u64 place = u64(work.head_number) * p.prepared.rows + row;
        const float max = p.prepared.maxima[place], shift = -__log2f(p.prepared.factors[place]);
        const bool apart = SOFTCAP || (fabsf(max) > STEEP && is_finite(max));
        const float2 deltas = reinterpret_cast<const float2*>(p.prepared.deltas)[place / 2];
        reinterpret_cast<float2*>(notes.negated_deltas)[query] = {-deltas.x, -deltas.y};
        notes.offsets[query] = apart ? shift : fmaf(max, LOG2_E, shift);
        notes.maxima[query] = apart ? max : 0.0f;
        const u32 flags = is_partial * Notes::PARTIAL | __any_sync(ALL_LANES, apart) * Notes::HAS_MAXIMA;
        if (lane() == 0) notes.flags[query / 32] = flags;
        if (!is_partial) return;

        const Task& task = work.task(p.block);
        KeyBits<KEYS> bits = {};
        if (row < p.block.queries.rows * GROUP) {
            bits = bits.seen(KeyRanges(p.block.table, *work.head, row / GROUP), task.first, task.first + task.rows);
        }
#pragma unroll
        for (int i = 0; i < KEYS / 32; ++i) notes.seen[i][query] = bits.words[i];
    }

    DEVICE void load_queries(const Work& work, const Run& run) {
        const u32 stage = tiles % STAGES;
        Barrier& full = shared.queries.full(tiles);
        shared.queries.await_empty<LIMITED>(tiles++);
        if (Team::leads()) {
            const MappedHead q = {&p.q, work.head_number}, grad_out = {&p.grad_out, work.head_number};
            q.fetch<QUERIES, HEAD_DIM>(shared.q[stage].address(), run.first, full);
            grad_out.fetch<QUERIES, HEAD_DIM>(shared.grad_out[stage].address(), run.first, full);
        }
        const bool is_partial = run.is_partial || work.task(p.block).rows < KEYS;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            note(shared.notes[stage][part], work, run.first + part * PART + threadIdx.x, is_partial);
        }
        full.arrive_as_warp();
    }

    DEVICE void load_keys(const Work& work) {
        const MappedHead keys = p.maps.keys(work.head_number), values = p.maps.values(work.head_number);
        const u32 first = work.task(p.block).first;
        p.maps.acquire(work.head_number, acquired);
        shared.keys.await_empty<LIMITED>(jobs);
        shared.jobs[jobs % 2].set(p.block, work);
        keys.fetch<KEYS, HEAD_DIM>(shared.k.address(), first, shared.keys.full(jobs));
        values.fetch<KEYS, HEAD_DIM>(shared.v.address(), first, shared.keys.full(jobs));
        ++jobs;
    }

    // The first queries come before the keys, whose one buffer the last task may still be using.
    DEVICE void load(const Work& work) {
        const Task& task = work.task(p.block);
        for (Sweep<-QUERIES> sweep(p.block.table, task, 0, task.steps); sweep.left > 0; sweep.advance(p.block.table)) {
            load_queries(work, sweep.run);
            if (sweep.left == task.steps && Team::leads()) load_keys(work);
            __syncwarp();
        }
    }

    DEVICE void run() {
        Team::draw(p.block, p.counters, shared.drawn, [&](const Work& work) { load(work); });
        if (!Team::leads()) return;
        shared.keys.await_empty<LIMITED>(jobs);
        shared.jobs[jobs % 2].is_end = true;
        shared.keys.full(jobs).arrive();
        shared.keys.full(jobs).arrive();
        // This is the limit on the last waits of the others.
        shared.keys.await_empty<LIMITED>(jobs + 1);
    }
};

// One thread, which takes every other tile of dQ. Waiting for the turn and for the addition to end may
// then take two steps, and hold up nothing.
struct Adder {
    const Backward& p;
    Shared& shared;
    u32 number;

    DEVICE void add(u32 tile, u32 head_number, u32 mark, const Run& run) const {
        const Turn turn = p.turn(head_number, run.first / QUERIES);
        if (p.is_ordered) {
            spin_until<LIMITED>([&] { return turn.has_come(run.after); });
            fence_global_for_async();
        }
        shared.additions.await_full<LIMITED>(tile);
        if (p.prepared.grad_q) {
            float* sums = p.prepared.grad_q + (u64(head_number) * p.prepared.rows + run.first) * HEAD_DIM;
            add_in_bulk(sums, shared_offset(shared.grad_q), sizeof(shared.grad_q));
        }
        shared.additions.empty(tile).arrive();
        if (p.is_ordered) {
            await_additions();
            fence_global_for_async();
            turn.pass(mark);
        }
    }

    DEVICE void run() const {
        for (u32 jobs = 0, tile = 0;; ++jobs) {
            shared.keys.await_full<LIMITED>(jobs);
            const Job& job = shared.jobs[jobs % 2];
            if (job.is_end) {
                await_additions();
                return shared.keys.empty(jobs).arrive();
            }
            const u32 head_number = job.head_number, mark = job.task_number + 1;
            Sweep<-QUERIES> sweep(p.block.table, job.task, 0, job.task.steps);
            shared.keys.empty(jobs).arrive();
            for (; sweep.left > 0; sweep.advance(p.block.table), ++tile) {
                if (tile % ADDERS == number) add(tile, head_number, mark, sweep.run);
            }
        }
    }
};
