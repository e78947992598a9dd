// What both kernels have in common. A block stays on its multiprocessor and takes one task after another.
// Its first warpgroup loads, and the other two compute.
#pragma once
#include "copies.cuh"
#include "scores.cuh"
#include "wgmma.cuh"

constexpr int WARPGROUP = 128, BLOCK_THREADS = 3 * WARPGROUP, COMPUTING_WARPS = 8;

// A launch gives each thread 168 registers. The loaders keep so many, and hand over the rest.
template <int KEPT> struct Registers {
    static DEVICE void give() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(KEPT)); }
    static DEVICE void take() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(168 + (168 - KEPT) / 2)); }
};

// The block's shared memory, which the swizzle needs to start at a multiple of 1,024 bytes.
template <class Shared> DEVICE Shared& shared_as() {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host disagrees");
    return shared_at<Shared>(0);
}

template <int ROWS, int COLUMNS> struct alignas(1024) TileMemory {
    Element elements[ROWS * COLUMNS];

    DEVICE u32 address() const { return shared_offset(this); }
    DEVICE Operand<ROWS> operand() const { return Operand<ROWS>::at(address()); }
    DEVICE Swizzled<ROWS, COLUMNS> swizzled() const { return {address() - shared_address(0)}; }
};

// What the loaders tell the other warps of a task. They keep two, so one can be written while the
// results of the other are.
struct Job {
    Task task;
    u32 head_number, task_number;
    // Of its head.
    u32 first_row, keys;
    // Whether there is no task left. The rest then means nothing.
    u32 is_end;

    DEVICE void set(const Block& block, const Work& work) {
        *this = {work.task(block), work.head_number, work.task_number, work.head->first_row, work.head->keys, false};
    }
};

// The first COUNT threads of the block.
template <int COUNT> struct Loaders {
    static constexpr int WARPS = COUNT / 32;

    static DEVICE NamedBarrier<COUNT> barrier() { return {1}; }
    static DEVICE bool leads() { return threadIdx.x == 0; }

    // Calls `each` with every task that this block draws. The host lists the longest first.
    template <class Each> static DEVICE void draw(const Block& block, u32* tickets, u32& drawn, Each each) {
        for (;;) {
            if (leads()) drawn = atomicAdd(tickets, 1);
            barrier().sync();
            const u32 place = uniform(drawn);
            barrier().sync();
            if (place >= block.heads * block.tasks) return;
            const Work work(block, place);
            if (work.exists()) each(work);
        }
    }
};

// A bit for each of COUNT neighbouring keys.
template <int COUNT> struct alignas(COUNT / 8) KeyBits {
    u32 words[COUNT / 32];

    // Those from `first` to `end` that a query sees.
    static DEVICE KeyBits seen(const KeyRanges& ranges, u32 first, u32 end) {
        KeyBits bits = {};
        ranges.for_each(first, min(end, first + COUNT), [&](u32 start, u32 stop) {
#pragma unroll
            for (int i = 0; i < COUNT / 32; ++i) {
                const auto below = [&](u32 key) { return KeyRanges::low_bits(min(max(int(key - first) - 32 * i, 0), 32)); };
                bits.words[i] |= below(stop) ^ below(start);
            }
        });
        return bits;
    }
};

// Whether some chunks of a row of a tile are all finite.
template <class Tile> DEVICE bool is_finite(const Tile& tile, u32 row, u32 first_chunk, int chunks) {
    bool finite = true;
#pragma unroll 4
    for (int number = 0; number < chunks; ++number) finite &= Chunk(tile.chunk(row, first_chunk + number)).is_finite();
    return finite;
}

// Sets every pair of elements in a row of a tile.
template <class Tile> DEVICE void fill(const Tile& tile, u32 row, u32 pair) {
#pragma unroll 1
    for (int number = 0; number < Tile::CHUNKS; ++number) tile.chunk(row, number) = {{pair, pair, pair, pair}};
}
