// How the warps of a block wait for each other and for the copy engine.
#pragma once
#include "numbers.cuh"

// Shared memory is addressed by 32-bit offsets, which is what the instructions take.
DEVICE u32 shared_offset(const void* pointer) {
    return u32(__cvta_generic_to_shared(pointer));
}

// The same in every lane, and the compiler knows it. So what follows from it can live in the uniform
// registers, from which `wgmma` takes its descriptors.
DEVICE u32 uniform(u32 value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Whether a wait traps after PATIENCE_MS, so that a fault fails the launch and does not hang the card.
//
// Only the first warpgroup's waits do, because a trap in the others makes ptxas hold them to 168 registers.
// That is enough: the loaders stay until the others are done, and a trap ends the whole launch.
enum Limit { LIMITED, WATCHED };

template <Limit LIMIT, class Done> DEVICE void spin_until(Done done) {
    if (__builtin_expect(done(), true)) return;
    const u64 start = LIMIT == LIMITED ? nanoseconds() : 0;
    while (!done()) {
        if (LIMIT == LIMITED && i64(nanoseconds() - start) > PATIENCE_MS * 1000000ll) __trap();
    }
}

// An `mbarrier`. A phase ends when enough arrivals have come, and all the bytes that they announced.
struct Barrier {
    u64 word;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_offset(this)), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_offset(this)) : "memory");
    }

    // One arrival for all that the lanes of a warp have read and written.
    DEVICE void arrive_as_warp() {
        __syncwarp();
        if (lane() == 0) arrive();
    }

    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_offset(this)), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of the latest phase that has this parity. On a new barrier, parity 1 is over.
    template <Limit LIMIT> DEVICE void wait(u32 parity) {
        spin_until<LIMIT>([&] {
            u32 over;
            asm volatile(
                "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                : "=r"(over)
                : "r"(shared_offset(this)), "r"(parity)
                : "memory");
            return over != 0;
        });
    }
};

// A ring of buffers between warps that fill them and warps that read them. Each side counts its uses
// from 0, and use `n` has buffer `n % COUNT`.
template <u32 COUNT>
struct Pipeline {
    Barrier filled[COUNT], emptied[COUNT];

    DEVICE void init(u32 fillers, u32 readers) {
        for (u32 stage = 0; stage < COUNT; stage++) {
            filled[stage].init(fillers);
            emptied[stage].init(readers);
        }
    }

    DEVICE Barrier& full(u32 use) { return filled[use % COUNT]; }
    template <Limit LIMIT> DEVICE void await_full(u32 use) { full(use).template wait<LIMIT>(use / COUNT % 2); }
    DEVICE Barrier& empty(u32 use) { return emptied[use % COUNT]; }
    template <Limit LIMIT> DEVICE void await_empty(u32 use) { empty(use).template wait<LIMIT>((use / COUNT + 1) % 2); }
};

// One of the block's 16 hardware barriers, for so many threads. Number 0 is `__syncthreads`.
template <u32 COUNT>
struct NamedBarrier {
    u32 number;

    DEVICE void sync() const {
        asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(COUNT) : "memory");
    }

    DEVICE void arrive() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(COUNT) : "memory");
    }

    // Also tells whether any of the threads has a true `vote`.
    DEVICE bool any(bool vote) const {
        u32 result;
        asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.u32 %0, 1, 0, q; }"
                     : "=r"(result)
                     : "r"(number), "n"(COUNT), "r"(u32(vote))
                     : "memory");
        return result != 0;
    }
};

// Puts this thread's ordinary accesses to shared memory before those of `wgmma` and the copy engine.
DEVICE void fence_shared_for_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's ordinary accesses to global memory with its bulk copies, in both directions.
DEVICE void fence_global_for_async() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}
