// Hopper's backward kernel. A task is 128 keys, 64 for each computing warpgroup, and a sweep over the
// tiles of folded query rows that see them, last first. Each step has the general kernel's five products:
//
//     Sᵀ = K Qᵀ    dPᵀ = V dOᵀ    dV += Pᵀ dO    dQ = dS K    dK += dSᵀ Q
//
// A tile of dQ needs the keys of both warpgroups, so dSᵀ goes through shared memory, and each makes 64 × 64
// of it.
#include "backward_supply.cuh"

struct Computer {
    using Pairs = float[PART / 8][4];

    const Backward& p;
    Shared& shared;
    // Which of the two warpgroups this is, and which of their eight warps.
    u32 side, warp;
    // How many of each it has finished with.
    u32 jobs = 0, tiles = 0;
    float grad_k[HEAD_DIM / 8][4], grad_v[HEAD_DIM / 8][4];

    static DEVICE NamedBarrier<2 * WARPGROUP> both() { return {2}; }

    // Calls `each` with every pair of this thread, and its query's element of `array`.
    template <class T, class Each> static DEVICE void for_each_pair(const T (&array)[PART], Each each) {
        struct alignas(8) Two { T of[2]; };
#pragma unroll
        for (int n = 0; n < PART / 8; ++n) {
            const Two two = reinterpret_cast<const Two*>(array)[4 * n + lane() % 4];
#pragma unroll
            for (int i = 0; i < 4; ++i) each(n, i, two.of[i % 2]);
        }
    }

    // A gradient of 0 does not hide a NaN. So a key that is not finite becomes zeros, and its value NaN.
    // That reaches the gradients of the queries that see it, and no others.
    DEVICE void screen_keys() const {
        const Swizzled<KEYS, HEAD_DIM> keys = shared.k.swizzled();
        const u32 row = 16 * warp + lane() % 16;
        constexpr int HALF = decltype(keys)::CHUNKS / 2;
        const u32 finite = __ballot_sync(ALL_LANES, is_finite(keys, row, lane() / 16 * HALF, HALF));
        __syncwarp();
        if (lane() < 16 && !((finite & finite >> 16) >> lane() & 1)) {
            fill(keys, row, 0);
            fill(shared.v.swizzled(), row, pack(not_a_number(), not_a_number()));
        }
        fence_shared_for_async();
        both().sync();
    }

    // Turns q·k into weights.
    DEVICE void weigh(Pairs& weights, const Notes& notes, u32 flags) const {
        if (__builtin_expect(Notes::has(flags, Notes::HAS_MAXIMA), false)) {
            for_each_pair(notes.maxima, [&](int n, int i, float max) {
                if (max != 0.0f) weights[n][i] = p.scaling.lowered(weights[n][i], max);
            });
        }
        for_each_pair(notes.offsets, [&](int n, int i, float offset) {
            weights[n][i] = p.scaling.weight(weights[n][i], offset);
        });
    }

    // The same under a softcap, whose derivative goes straight into the gradients, for lack of registers.
    DEVICE void weigh_capped(Pairs& weights, Pairs& gradients, const Notes& notes) const {
        for_each_pair(notes.maxima, [&](int n, int i, float max) {
            const Score score = p.scaling.capped_score(weights[n][i]);
            weights[n][i] = __fsub_rn(score.value, max);
            gradients[n][i] = __fmul_rn(gradients[n][i], score.rate);
        });
        for_each_pair(notes.offsets, [&](int n, int i, float offset) {
            weights[n][i] = p.scaling.remaining().weight(weights[n][i], offset);
        });
    }

    DEVICE void hide(Pairs& pairs, const Notes& notes, u32 flags) const {
        if (__builtin_expect(!Notes::has(flags, Notes::PARTIAL), true)) return;
        const u32 own = 1u << warp % 2 * 16 + fragment_row(0);
        for_each_pair(notes.seen[warp / 2], [&](int n, int i, u32 seen) {
            if (!(seen & own << i / 2 * 8)) pairs[n][i] = 0.0f;
        });
    }

    // Makes Pᵀ, and dSᵀ over the scale.
    DEVICE void differentiate(const Notes& notes, Operand<QUERIES> q, Operand<QUERIES> grad_out,
                              Rounded<PART>& rounded_weights, Rounded<PART>& slopes) const {
        Pairs weights, gradients;
        const u32 flags = notes.all_flags();
        start_dots<HEAD_DIM>(weights, shared.k.operand().from_row(64 * side), q);
#pragma unroll
        for (int n = 0; n < PART / 8; ++n) {
            const float4 start = notes.negated_deltas[4 * n + lane() % 4];
            gradients[n][0] = start.x, gradients[n][1] = start.y, gradients[n][2] = start.z, gradients[n][3] = start.w;
        }
        start_dots<HEAD_DIM>(gradients, shared.v.operand().from_row(64 * side), grad_out, true);
        await_product<1>(weights);
        if (!SOFTCAP) {
            weigh(weights, notes, flags);
            // Without a branch here, ptxas moves the next wait up, above the exponentials that should hide it.
            pin(weights);
            hide(weights, notes, flags);
        }
        await_product<0>(gradients);
        if (SOFTCAP) {
            weigh_capped(weights, gradients, notes);
            hide(weights, notes, flags);
        }
#pragma unroll
        for (int i = 0; i < PART / 2; ++i) gradients[i / 4][i % 4] *= weights[i / 4][i % 4];
        hide(gradients, notes, flags);
        rounded_weights.set(weights);
        slopes.set(gradients);
    }

    // Hands this warp's 16 × 64 of dQ to an adder.
    DEVICE void hand_over(const float (&grad_q)[8][4]) const {
        const u32 row = side % PARTS * PART + warp % 4 * 16, column = side / PARTS * 64;
        float4* fragments = shared.grad_q + (row * HEAD_DIM + 16 * column) / 4 + lane();
        shared.additions.await_empty<WATCHED>(tiles + ADDERS - 1);
#pragma unroll
        for (int n = 0; n < 8; ++n) fragments[32 * n] = {grad_q[n][0], grad_q[n][1], grad_q[n][2], grad_q[n][3]};
        fence_shared_for_async();
        shared.additions.full(tiles).arrive_as_warp();
    }

    DEVICE void step() {
        const u32 stage = tiles % STAGES;
        const auto& shared_slopes = shared.slopes[tiles % 2];
        float grad_q[8][4];
        shared.queries.await_full<WATCHED>(tiles);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const auto q = shared.q[stage].operand().from_row(part * PART);
            const auto grad_out = shared.grad_out[stage].operand().from_row(part * PART);
            Rounded<PART> weights, slopes;
            differentiate(shared.notes[stage][part], q, grad_out, weights, slopes);
            start_weighted(grad_v, weights, grad_out);
            slopes.store(shared_slopes.swizzled(), 16 * warp, part * PART);
            // dQ comes before the last of dK, which then hides its way to the adders.
            if (part == PARTS - 1) {
                fence_shared_for_async();
                both().sync();
                start_transposed(grad_q, shared_slopes.operand().from_panel(side % PARTS),
                                 shared.k.operand().from_panel(side / PARTS));
            }
            start_weighted(grad_k, slopes, q);
        }
        await_product<1>(grad_q);
        hand_over(grad_q);
        await_product<0>(grad_k);
        pin(grad_v);
        shared.queries.empty(tiles++).arrive_as_warp();
    }

    DEVICE void add_sums(float* target, const Job& job, const float (&sums)[HEAD_DIM / 8][4], float factor) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 key = 16 * warp + fragment_row(2 * half);
            if (!target || key >= job.task.rows) continue;
            float* row = target + (u64(job.first_row) + job.task.first + key) * HEAD_DIM + fragment_column(0);
#pragma unroll
            for (int n = 0; n < HEAD_DIM / 8; ++n) {
                asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
                             :: "l"(__cvta_generic_to_global(row + 8 * n)), "f"(sums[n][2 * half] * factor),
                                "f"(sums[n][2 * half + 1] * factor)
                             : "memory");
            }
        }
    }

    // A long sweep may be cut into several tasks, which take turns at the keys' gradients.
    DEVICE void write(const Job& job) const {
        const Turn turn = p.turn(job.head_number, p.query_tiles + job.task.first / KEYS);
        const bool leads = threadIdx.x == WARPGROUP;
        if (leads) spin_until<WATCHED>([&] { return turn.has_come(job.task.after); });
        both().sync();
        add_sums(p.grad_k, job, grad_k, p.scaling.scale);
        add_sums(p.grad_v, job, grad_v, 1.0f);
        both().sync();
        if (leads) turn.pass(job.task_number + 1);
    }

    DEVICE void run() {
        for (;; ++jobs) {
            shared.keys.await_full<WATCHED>(jobs);
            const Job& job = shared.jobs[jobs % 2];
            if (uniform(job.is_end)) return shared.keys.empty(jobs).arrive_as_warp();
            screen_keys();
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 2; ++i) grad_k[i / 4][i % 4] = grad_v[i / 4][i % 4] = 0.0f;
            const u32 end = tiles + uniform(job.task.steps);
#pragma unroll 1
            do step();
            while (tiles != end);
            shared.keys.empty(jobs).arrive_as_warp();
            write(job);
        }
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) wgmma_differentiate(const __grid_constant__ Backward p) {
    Shared& shared = shared_as<Shared>();
    if (threadIdx.x == 0) {
        shared.keys.init(2, COMPUTING_WARPS + ADDERS);
        shared.queries.init(Team::WARPS + 2, COMPUTING_WARPS);
        shared.additions.init(COMPUTING_WARPS, 1);
        fence_shared_for_async();
    }
    __syncthreads();
    const u32 warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        Split::give();
        if (warp < Team::WARPS) Loader{p, shared}.run();
        else if (lane() == 0) Adder{p, shared, warp - Team::WARPS}.run();
    } else {
        Split::take();
        Computer{p, shared, warp / 4 - 1, warp - 4}.run();
    }
}
