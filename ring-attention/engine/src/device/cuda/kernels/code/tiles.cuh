// Tiles of rows, as the products read them. A block has THREADS threads. STAGED is 0 for heads so wide
// that no tiles of them fit shared memory.
#pragma once
#include "rows.cuh"

extern __shared__ __align__(1024) char shared_memory[];

template <class T> DEVICE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }
DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

// Starts a copy of 16 bytes, or writes zeros without reading anything.
DEVICE void copy_async(u32 offset, const void* source, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
                 "l"(__cvta_generic_to_global(source)), "r"(exists ? 16 : 0)
                 : "memory");
}

// Waits for this thread's copies. Other threads may read them after a barrier.
DEVICE void await_copies() { asm volatile("cp.async.commit_group;\ncp.async.wait_group 0;" ::: "memory"); }

// A barrier. The host cannot tell which tiles a dense mask hides, so with one the threads vote here on
// whether any of them `sees` a pair.
template <bool IS_DENSE> DEVICE bool is_needed(bool sees) {
    if constexpr (IS_DENSE) return __syncthreads_or(sees);
    __syncthreads();
    return true;
}

// In which order the four 8 × 8 quarters of a square of 16 × 16 elements fill a thread's registers.
enum Order { DOWN_FIRST, ACROSS_FIRST };

// A tile in shared memory. It is cut into panels of up to 128 bytes across, in which a row's chunks
// are permuted so that one chunk of each of 8 neighbouring rows covers all the banks.
template <int ROWS, int COLUMNS> struct Swizzled {
    static constexpr int CHUNKS = COLUMNS / Chunk::ELEMENTS;
    static constexpr int ACROSS = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;
    static constexpr int PANELS = CHUNKS / ACROSS, PANEL_BYTES = ROWS * ACROSS * 16;
    static constexpr int BYTES = PANELS * PANEL_BYTES;
    u32 start;

    // The offset of chunk `chunk` + `own_chunk` of row `row` + `own_row`. The first of each pair is the
    // same for the warp, so what depends on the thread is worked out once, outside the loops. `row` is a
    // multiple of 8, and the two chunks have no bit in common.
    DEVICE u32 offset(u32 row, u32 chunk, u32 own_row, u32 own_chunk) const {
        const u32 own = (own_row * ACROSS + (own_chunk ^ own_row / (8 / ACROSS) % ACROSS)) * 16;
        return (own ^ chunk % ACROSS * 16) + (start + chunk / ACROSS * PANEL_BYTES + row * ACROSS * 16);
    }

    DEVICE Chunk& chunk(int row, int number) const { return shared_at<Chunk>(offset(0, number, row, 0)); }

    // A T that starts at an element, and ends within its chunk.
    template <class T> DEVICE T& at(int row, int column) const {
        return shared_at<T>(offset(0, column / Chunk::ELEMENTS, row, 0) +
                            column % Chunk::ELEMENTS * ELEMENT_BYTES);
    }

    // The 16-bit square at `row` and `column`, as a matrix product takes it. Each quarter may be transposed.
    template <Order ORDER, bool TRANSPOSED> DEVICE void square(u32 (&r)[4], int row, int column) const {
        const u32 quarter = lane() / 8;
        const u32 down = ORDER == DOWN_FIRST ? quarter % 2 : quarter / 2;
        const u32 across = ORDER == DOWN_FIRST ? quarter / 2 : quarter % 2;
        const u32 address = shared_address(offset(row, column / 8, down * 8 + lane() % 8, across));
        if constexpr (TRANSPOSED) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                         : "r"(address)
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                         : "r"(address)
                         : "memory");
        }
    }
};

// Rows that are copied to shared memory. Between `fetch` and the first read come `await_copies`, `land`
// and a barrier.
template <int ROWS, int COLUMNS, class Rows> struct Staged : Swizzled<ROWS, COLUMNS> {
    using Layout = Swizzled<ROWS, COLUMNS>;
    using Layout::ACROSS, Layout::PANELS, Layout::PANEL_BYTES;
    // The threads cover so many rows of a panel at once.
    static constexpr int PASS = THREADS / ACROSS, PASSES = (ROWS + PASS - 1) / PASS;
    static constexpr int BYTES = Layout::BYTES + (Rows::IS_BYTES ? (ROWS + 31) / 32 * 128 : 0);
    Rows rows;
    // Rows of 8 bits wait in registers, to be widened as they land.
    uint2 bytes[PASSES][PANELS];
    float scales[PASSES];

    DEVICE Staged(u32 start) : Layout{start} {}

    // Calls `each` with the number of every pass, this thread's row in it, and that row's first chunk.
    template <class Each> DEVICE void for_each_pass(Each each) const {
        const u32 own_row = threadIdx.x / ACROSS, own_chunk = threadIdx.x % ACROSS;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u32 row = pass * PASS + own_row;
            if (ROWS % PASS != 0 && row >= ROWS) break;
            each(pass, row,
                 PASS % 8 == 0 ? this->offset(pass * PASS, 0, own_row, own_chunk)
                               : this->offset(0, 0, row, own_chunk));
        }
    }

    static DEVICE int column(int panel) { return (panel * ACROSS + threadIdx.x % ACROSS) * Chunk::ELEMENTS; }

    // Starts to load the rows of `source` from `first`. If it is `BOUNDED`, those from `end` on are zeros,
    // and their memory is not read.
    template <bool BOUNDED = true> DEVICE void fetch(Rows source, u32 first, u32 end) {
        rows = source;
        const u32 own_first = first + threadIdx.x / ACROSS;
        for_each_pass([&](int pass, u32, u32 offset) {
            const bool exists = !BOUNDED || pass * PASS < int(end - own_first);
            const char* row = rows.row(own_first, pass * PASS, BOUNDED ? end : 0);
            const char* chunks = opaque(row + column(0) * ELEMENT_BYTES);
            if constexpr (Rows::IS_BYTES) scales[pass] = exists ? rows.scale(row) : 0.0f;
#pragma unroll(Rows::IS_ALIGNED || Rows::IS_BYTES ? PANELS : 1)
            for (int panel = 0; panel < PANELS; ++panel) {
                const bool within = exists && column(panel) < rows.columns();
                const u32 target = offset + panel * PANEL_BYTES;
                if constexpr (Rows::IS_BYTES) {
                    bytes[pass][panel] = within ? rows.bytes(row, column(panel)) : uint2{0, 0};
                } else if constexpr (Rows::IS_ALIGNED) {
                    copy_async(target, chunks + panel * ACROSS * 16, within);
                } else {
                    shared_at<Chunk>(target) = Chunk::gather(row, column(panel), exists ? rows.columns() : 0);
                }
            }
        });
    }

    DEVICE void land() const {
        if constexpr (Rows::IS_BYTES) {
            for_each_pass([&](int pass, u32 number, u32 offset) {
                if (!Rows::IS_SCALED && threadIdx.x % ACROSS == 0) scale(number) = scales[pass];
#pragma unroll
                for (int panel = 0; panel < PANELS; ++panel) {
                    shared_at<Chunk>(offset + panel * PANEL_BYTES) =
                        rows.widened(bytes[pass][panel], scales[pass], column(panel));
                }
            });
        }
    }

    DEVICE float& scale(int row) const { return shared_at<float>(this->start + Layout::BYTES + 4 * row); }

    DEVICE void clear_row(int row) const {
#pragma unroll 1
        for (int number = 0; number < Layout::CHUNKS; ++number) this->chunk(row, number) = {};
    }

    DEVICE void heed(const u8*) {}
};

// Rows that are read where they lie, again for each product. It is slow, and takes any head size.
template <int ROWS, int COLUMNS, class Rows> struct Unstaged {
    static constexpr int CHUNKS = COLUMNS / Chunk::ELEMENTS, BYTES = 0;
    u32 start;
    Rows rows;
    u32 first = 0, end = 0;
    // Which rows read as zeros, or null.
    const u8* cleared = nullptr;

    DEVICE Unstaged(u32 start) : start(start) {}

    template <bool BOUNDED = true> DEVICE void fetch(Rows source, u32 from, u32 to) {
        rows = source, first = from, end = to, cleared = nullptr;
    }

    DEVICE void land() const {}
    DEVICE void clear_row(int) const {}
    DEVICE void heed(const u8* flags) { cleared = flags; }

    DEVICE float scale(int row) const {
        return first + row < end ? rows.scale(rows.row(first, row, end)) : 0.0f;
    }

    DEVICE Chunk chunk(int row, int number) const {
        if (first + row >= end || (cleared && cleared[row])) return {};
        return read_chunk(rows, rows.row(first, row, end), number * Chunk::ELEMENTS);
    }

    template <class T> DEVICE T at(int row, int column) const {
        const Chunk whole = chunk(row, column / Chunk::ELEMENTS);
        return reinterpret_cast<const T*>(&whole)[column % Chunk::ELEMENTS * ELEMENT_BYTES / sizeof(T)];
    }

    template <Order ORDER, bool TRANSPOSED> DEVICE void square(u32 (&r)[4], int row, int column) const {
#pragma unroll 1
        for (int quarter = 0; quarter < 4; ++quarter) {
            const int top = row + 8 * (ORDER == DOWN_FIRST ? quarter % 2 : quarter / 2);
            const int left = column + 8 * (ORDER == DOWN_FIRST ? quarter / 2 : quarter % 2);
            if constexpr (TRANSPOSED) {
                const auto element = [&](int i) {
                    return at<u16>(top + fragment_column(i), left + fragment_row(0));
                };
                r[quarter] = element(0) | u32(element(1)) << 16;
            } else {
                r[quarter] = at<u32>(top + fragment_row(0), left + fragment_column(0));
            }
        }
    }
};

template <int ROWS, int COLUMNS, class Rows>
using Tile = Either<STAGED, Staged<ROWS, COLUMNS, Rows>, Unstaged<ROWS, COLUMNS, Rows>>;

// A weight of 0 does not hide a NaN. So this turns each row that is not finite into zeros, and notes in
// `spoiled` which those were. It ends with a barrier, and returns whether there was any.
template <int ROWS, class Rows> DEVICE bool scrub(Rows& tile, u8* spoiled) {
    bool any = false;
#pragma unroll 1
    for (int row = threadIdx.x; row < ROWS; row += THREADS) {
        bool finite = true;
#pragma unroll 2
        for (int number = 0; number < Rows::CHUNKS; ++number)
            finite &= Chunk(tile.chunk(row, number)).is_finite();
        if (!finite) tile.clear_row(row);
        spoiled[row] = !finite;
        any |= !finite;
    }
    tile.heed(spoiled);
    return __syncthreads_or(any);
}
