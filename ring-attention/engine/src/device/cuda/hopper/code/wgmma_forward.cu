// Hopper's forward kernel. A task is 128 folded rows of queries, 64 for each computing warpgroup, and a
// sweep over the tiles of KEYS keys that they see. Keys and values each go through STAGES buffers.
//
// A warpgroup starts the next tile's scores together with the last tile's weighted values, and does the
// softmax while those run. The two take turns to start, so one's softmax lies under the other's products.
#include "epilogue.cuh"
#include "roles.cuh"
#include "weights.cuh"

constexpr int ROWS = 128;
using Split = Registers<72>;
using Team = Loaders<WARPGROUP>;

struct Forward {
    Block block;
    Array q;
    Results results;
    KvMaps maps;
    u32* tickets;
    Scaling scaling;
};
static_assert(sizeof(Forward) == ARGUMENT_BYTES, "the host disagrees");

struct Shared {
    TileMemory<ROWS, HEAD_DIM> q;
    TileMemory<KEYS, HEAD_DIM> k[STAGES], v[STAGES];
    // Beside each tile of keys: whether it hides any pair, and if so which keys each row sees.
    KeyBits<KEYS> seen[STAGES][ROWS];
    u32 is_partial[STAGES];
    Job jobs[2];
    // Beside each job: the rows that have seen a value which was not finite hold its number, plus 1.
    u32 spoiled_rows[2][ROWS];
    KeyBits<KEYS> spoiled_keys;
    u32 drawn;
    Pipeline<1> queries;
    Pipeline<STAGES> keys, values;
    // For values that the loaders must look at before they hand them over.
    Barrier landed;
};

// Each thread of the loading warpgroup has one row of the queries, and one of a tile of values.
struct Loader {
    const Forward& p;
    Shared& shared;
    // How many of each it has handed over, and how many tiles it has looked at.
    u32 jobs = 0, key_tiles = 0, value_tiles = 0, screened = 0;
    u32 acquired = ~0u;

    DEVICE KeyBits<KEYS> seen(const Work& work, const Run& run) const {
        const Task& task = work.task(p.block);
        const KeyRanges ranges(p.block.table, *work.head, (task.first + min(threadIdx.x, task.rows - 1)) / GROUP);
        return KeyBits<KEYS>::seen(ranges, run.first, run.end);
    }

    DEVICE void load_keys(const Work& work, const Run& run) {
        const u32 stage = key_tiles % STAGES;
        Barrier& full = shared.keys.full(key_tiles);
        shared.keys.await_empty<LIMITED>(key_tiles++);
        if (Team::leads()) {
            p.maps.keys(work.head_number).fetch<KEYS, HEAD_DIM>(shared.k[stage].address(), run.first, full);
            shared.is_partial[stage] = run.is_partial;
        }
        if (run.is_partial) shared.seen[stage][threadIdx.x] = seen(work, run);
        full.arrive_as_warp();
    }

    // A weight of 0 does not hide a NaN. So in a tile that hides some pairs, values that are not finite
    // become zeros, and the rows that do see them are noted.
    DEVICE void screen(const Work& work, const Run& run, const Swizzled<KEYS, HEAD_DIM>& tile) {
        shared.landed.wait<LIMITED>(screened++ % 2);
        const bool spoiled = threadIdx.x < KEYS && !is_finite(tile, threadIdx.x, 0, tile.CHUNKS);
        if (!Team::barrier().any(spoiled)) return;
        if (spoiled) fill(tile, threadIdx.x, 0);
        fence_shared_for_async();
        const u32 word = __ballot_sync(ALL_LANES, spoiled);
        if (threadIdx.x < KEYS && lane() == 0) shared.spoiled_keys.words[threadIdx.x / 32] = word;
        Team::barrier().sync();
        const KeyBits<KEYS> own = seen(work, run);
#pragma unroll
        for (int i = 0; i < KEYS / 32; ++i) {
            if (own.words[i] & shared.spoiled_keys.words[i]) shared.spoiled_rows[(jobs - 1) % 2][threadIdx.x] = jobs;
        }
    }

    DEVICE void load_values(const Work& work, const Run& run) {
        const auto& tile = shared.v[value_tiles % STAGES];
        Barrier& full = shared.values.full(value_tiles);
        shared.values.await_empty<LIMITED>(value_tiles++);
        if (Team::leads()) {
            Barrier& first_stop = run.is_partial ? shared.landed : full;
            p.maps.values(work.head_number).fetch<KEYS, HEAD_DIM>(tile.address(), run.first, first_stop);
            if (run.is_partial) full.arrive();
        }
        if (run.is_partial) screen(work, run, tile.swizzled());
        full.arrive_as_warp();
    }

    // Folded rows are not evenly spaced, so the threads copy them and the copy engine does not.
    DEVICE void load_queries(const Work& work) {
        const Task& task = work.task(p.block);
        shared.queries.await_empty<LIMITED>(jobs);
        if (Team::leads()) shared.jobs[jobs % 2].set(p.block, work);
        const QueryRows<HEAD_DIM, GROUP> rows = {p.q, p.block.queries, p.block.first_kv_head + work.head_number};
        const Swizzled<ROWS, HEAD_DIM> tile = shared.q.swizzled();
#pragma unroll 1
        for (u32 row = threadIdx.x / 8; task.steps > 0 && row < ROWS; row += WARPGROUP / 8) {
            const char* source = rows.row(task.first, min(row, task.rows - 1), 0);
#pragma unroll
            for (int panel = 0; panel < tile.PANELS; ++panel) {
                const u32 chunk = 8 * panel + threadIdx.x % 8;
                copy_async(tile.offset(0, 8 * panel, row, threadIdx.x % 8), source + 16 * chunk, row < task.rows);
            }
        }
        await_copies();
        fence_shared_for_async();
        shared.queries.full(jobs++).arrive_as_warp();
    }

    // Keys stay one tile ahead of values, as the products need them. The first come before the queries,
    // whose one buffer the last task may still be using.
    DEVICE void load(const Work& work) {
        const Task& task = work.task(p.block);
        if (task.steps == 0) {
            if (!p.results.has_prior || p.results.is_last) load_queries(work);
            return;
        }
        if (Team::leads()) p.maps.acquire(work.head_number, acquired);
        Sweep<KEYS> sweep(p.block.table, task, 0, task.steps);
        load_keys(work, sweep.run);
        load_queries(work);
        while (sweep.left > 0) {
            const Run run = sweep.run;
            sweep.advance(p.block.table);
            if (sweep.left > 0) load_keys(work, sweep.run);
            load_values(work, run);
        }
    }

    DEVICE void run() {
        Team::draw(p.block, p.tickets, shared.drawn, [&](const Work& work) { load(work); });
        shared.queries.await_empty<LIMITED>(jobs);
        if (Team::leads()) shared.jobs[jobs % 2].is_end = true;
        shared.queries.full(jobs).arrive_as_warp();
        // This is the limit on the last waits of the others.
        shared.queries.await_empty<LIMITED>(jobs + 1);
    }
};

struct Computer {
    const Forward& p;
    Shared& shared;
    // Which of the two warpgroups this is.
    u32 side;
    // How many of each it has finished with.
    u32 jobs = 0, tiles = 0;
    float scores[KEYS / 8][4], sums[HEAD_DIM / 8][4], factors[2];
    Rounded<KEYS> weights;

    static DEVICE NamedBarrier<2 * WARPGROUP> turn(u32 side) { return {2 + side}; }
    static DEVICE u32 own_row(int half) { return (threadIdx.x / 32 - 4) * 16 + fragment_row(2 * half); }

    DEVICE void start_scores(u32 tile) {
        start_dots<HEAD_DIM>(scores, shared.q.operand().from_row(64 * side), shared.k[tile % STAGES].operand());
    }

    DEVICE void start_sums() {
        shared.values.await_full<WATCHED>(tiles);
        start_weighted(sums, weights, shared.v[tiles % STAGES].operand());
    }

    DEVICE void end_sums() {
        await_product<0>(sums);
        shared.values.empty(tiles++).arrive_as_warp();
    }

    DEVICE void hide(const KeyBits<KEYS> (&seen)[ROWS]) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const KeyBits<KEYS> bits = seen[own_row(half)];
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                const u32 own = bits.words[i / 8] >> fragment_column(0);
                if (!(own & 1u << i / 2 % 4 * 8 + i % 2)) scores[i / 2][2 * half + i % 2] = -infinity();
            }
        }
    }

    // Turns a tile's products into weights, and gives back its keys.
    DEVICE void weigh(FusedSoftmax& softmax, u32 tile, bool is_partial) {
#pragma unroll
        for (int i = 0; SOFTCAP && i < KEYS / 2; ++i) {
            scores[i / 4][i % 4] = p.scaling.capped_score(scores[i / 4][i % 4]).value;
        }
        if (__builtin_expect(is_partial, false)) hide(shared.seen[tile % STAGES]);
        shared.keys.empty(tile).arrive_as_warp();
        softmax.update(p.scaling.remaining(), scores, factors);
    }

    // Returns whether the tile is partial.
    DEVICE bool await_keys(u32 tile) {
        shared.keys.await_full<WATCHED>(tile);
        return shared.is_partial[tile % STAGES];
    }

    DEVICE void sweep(FusedSoftmax& softmax, u32 steps) {
        const u32 last = tiles + steps - 1;
        bool is_partial = await_keys(tiles);
        start_scores(tiles);
        await_product<0>(scores);
        weigh(softmax, tiles, is_partial);
        weights.set(scores);
        if (tiles != last) is_partial = await_keys(tiles + 1);
#pragma unroll 1
        while (tiles != last) {
            turn(side).sync();
            start_scores(tiles + 1);
            start_sums();
            turn(1 - side).arrive();
            await_product<1>(scores);
            weigh(softmax, tiles + 1, is_partial);
            // Without a branch here, ptxas moves the next wait up, above the exponentials that should hide it.
            pin(scores);
            if (tiles + 1 != last) is_partial = await_keys(tiles + 2);
            end_sums();
            weights.set(scores);
            rescale(sums, factors);
        }
        shared.queries.empty(jobs).arrive_as_warp();
        start_sums();
        end_sums();
    }

    DEVICE void write(const FusedSoftmax& softmax, const Job& job) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 row = own_row(half), kv_head = p.block.first_kv_head + job.head_number;
            const Query query = p.block.queries.folded(kv_head, job.task.first + row, GROUP);
            const float gain = shared.spoiled_rows[jobs % 2][row] == jobs + 1 ? not_a_number() : softmax.gain();
            end_row<HEAD_DIM>(p.results, query, row < job.task.rows, softmax.header(half), sums, half, gain);
        }
    }

    DEVICE void run() {
        if (side == 1) turn(0).arrive();
        for (;; ++jobs) {
            shared.queries.await_full<WATCHED>(jobs);
            const Job& job = shared.jobs[jobs % 2];
            if (uniform(job.is_end)) break;
            FusedSoftmax softmax(job.keys);
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 2; ++i) sums[i / 4][i % 4] = 0.0f;
            if (const u32 steps = uniform(job.task.steps)) sweep(softmax, steps);
            else shared.queries.empty(jobs).arrive_as_warp();
            write(softmax, job);
        }
        // The last turn that was offered is taken, so the block leaves no barrier half full.
        if (side == 0) turn(0).sync();
        shared.queries.empty(jobs).arrive_as_warp();
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) wgmma_attend(const __grid_constant__ Forward p) {
    Shared& shared = shared_as<Shared>();
    if (threadIdx.x < 2 * ROWS) shared.spoiled_rows[threadIdx.x / ROWS][threadIdx.x % ROWS] = 0;
    if (threadIdx.x == 0) {
        shared.queries.init(Team::WARPS, COMPUTING_WARPS);
        shared.keys.init(Team::WARPS + 1, COMPUTING_WARPS);
        shared.values.init(Team::WARPS + 1, COMPUTING_WARPS);
        shared.landed.init(1);
        fence_shared_for_async();
    }
    __syncthreads();
    const u32 warpgroup = uniform(threadIdx.x / WARPGROUP);
    if (warpgroup == 0) {
        Split::give();
        Loader{p, shared}.run();
    } else {
        Split::take();
        Computer{p, shared, warpgroup - 1}.run();
    }
}
