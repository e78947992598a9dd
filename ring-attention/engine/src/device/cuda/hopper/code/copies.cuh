// The copy engine (TMA). One thread starts a copy, and a barrier counts its bytes as they land.
#pragma once
#include "barriers.cuh"

// As `cuTensorMapEncodeTiled` writes it: heads of rows, to be read a swizzled panel at a time. Rows past
// the end of a head read as zeros.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// One head of a map.
struct MappedHead {
    const TensorMap* map;
    u32 head;

    // Starts to copy a tile, from row `first`, to an `address` in shared memory. It counts as one arrival.
    template <int ROWS, int COLUMNS> DEVICE void fetch(u32 address, u32 first, Barrier& barrier) const {
        barrier.arrive_expecting(ROWS * COLUMNS * ELEMENT_BYTES);
#pragma unroll
        for (int panel = 0; panel < COLUMNS / 64; ++panel) {
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3, %4}], [%5];"
                         :: "r"(address + panel * ROWS * 128), "l"(map), "r"(64 * panel), "r"(first), "r"(head),
                            "r"(shared_offset(&barrier))
                         : "memory");
        }
    }
};

// Where the keys and values of each K/V head are. maps.rs writes it.
struct KvMaps {
    // For each run of heads, a map of the keys and one of the values.
    const TensorMap* maps;
    // For each head, the number of its run and its own number within that.
    const uint2* places;

    DEVICE MappedHead keys(u32 head) const { return {maps + 2 * places[head].x, places[head].y}; }
    DEVICE MappedHead values(u32 head) const { return {maps + 2 * places[head].x + 1, places[head].y}; }

    // The thread that fetches calls it before each task, and keeps the `latest` run. The copy engine has a
    // cache of maps, which may hold what an earlier launch had at these addresses.
    DEVICE void acquire(u32 head, u32& latest) const {
        if (places[head].x == latest) return;
        latest = places[head].x;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" :: "l"(maps + 2 * latest + i) : "memory");
        }
    }
};

// Adds f32 terms in shared memory to those in global memory, and returns once it has read them.
DEVICE void add_in_bulk(float* sums, u32 address, u32 bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 :: "l"(__cvta_generic_to_global(sums)), "r"(address), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until this thread's bulk additions have been made.
DEVICE void await_additions() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
