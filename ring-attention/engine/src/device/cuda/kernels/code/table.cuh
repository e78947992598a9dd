// What the host works out for a K/V block: who sees which keys, and the tiles to work on. table.rs
// writes it. A place in it is counted in words from its start.
#pragma once
#include "numbers.cuh"

// One K/V head.
struct alignas(16) Head {
    // The bytes from the block's keys to its first key, and likewise for values.
    i64 k, v;
    // Its first row among those of the block's gradients, and how many it has.
    u32 first_row, keys;
    u32 tasks, task_count;
    // For each query, its first key and the end of its last.
    u32 hulls;
    // For each query, where its list of ranges starts and ends. It is 0 if no query has one.
    u32 lists;
    // The global position of each key, if an option needs it.
    u32 positions;
    // Its page table, if it has one.
    u32 pages;
};

// The rows that one thread block owns, and the runs of tiles that it sweeps over.
struct alignas(16) Task {
    u32 first, rows;
    u32 runs, steps;
    // The mark of the task that must add to the gradients of its keys before it, or 0.
    u32 after;
    u32 padding[3];
};

// Neighbouring tiles of one kind.
struct alignas(16) Run {
    // The first row of its first tile, and how many tiles it has.
    u32 first, steps;
    // Whether some pairs of its tiles are hidden.
    u32 is_partial;
    union {
        // In a sweep over keys: none from this one on counts.
        u32 end;
        // In a sweep over queries: the mark of the task that must add to their gradients first, or 0.
        u32 after;
    };
};

// A walk over a task's tiles, each `STRIDE` rows from the last within a run.
template <int STRIDE> struct Sweep {
    // What remains of the current run.
    Run run;
    u32 next;
    // How many tiles remain, with the current one.
    u32 left;

    // It leaves out the first `skipped` tiles, and takes at most so many `steps`.
    DEVICE Sweep(const u32* table, const Task& task, u32 skipped, u32 steps)
        : run{}, next(task.runs), left(min(steps, task.steps - skipped)) {
        if (left == 0) return;
        for (load(table); run.steps <= skipped; load(table)) skipped -= run.steps;
        run.first += skipped * u32(STRIDE);
        run.steps -= skipped;
    }

    DEVICE void advance(const u32* table) {
        --left;
        run.first += u32(STRIDE);
        if (--run.steps == 0 && left > 0) load(table);
    }

    DEVICE void load(const u32* table) {
        run = *reinterpret_cast<const Run*>(table + next);
        next += sizeof(Run) / 4;
    }
};

// The keys that one query sees: those of its list of ranges, if it has one, that lie within its hull.
struct KeyRanges {
    const u32* table;
    uint2 hull, list;

    DEVICE KeyRanges(const u32* table, const Head& head, u32 query) : table(table), list{0, 0} {
        hull = reinterpret_cast<const uint2*>(table + head.hulls)[query];
        if (head.lists != 0) list = reinterpret_cast<const uint2*>(table + head.lists)[query];
    }

    // Calls `each` with the start and the end of every range, cut to the keys from `first` to `end`.
    template <class Each> DEVICE void for_each(u32 first, u32 end, Each each) const {
        first = max(first, hull.x);
        end = min(end, hull.y);
        if (first >= end) return;
        if (list.x == list.y) return each(first, end);
        u32 low = list.x;
        for (u32 high = list.y; low < high;) {
            const u32 middle = low + (high - low) / 4 * 2;
            if (table[middle + 1] <= first) low = middle + 2;
            else high = middle;
        }
#pragma unroll 1
        for (; low < list.y && table[low] < end; low += 2) {
            each(max(table[low], first), min(table[low + 1], end));
        }
    }

    // Bit i is set if it sees key `first` + i.
    DEVICE u32 bits(u32 first) const {
        u32 seen = 0;
        for_each(first, first + 32,
                 [&](u32 start, u32 end) { seen |= low_bits(end - first) ^ low_bits(start - first); });
        return seen;
    }

    // The same for this thread's columns in a row of up to 16 fragments, two bits for each.
    DEVICE u32 fragment_bits(u32 first, u32 end) const {
        const auto own_below = [&](u32 key) {
            const int columns = max(int(key - first) - fragment_column(0), 0);
            return low_bits(columns / 8 * 2 + min(columns % 8, 2));
        };
        u32 seen = 0;
        for_each(first, end, [&](u32 start, u32 stop) { seen |= own_below(stop) ^ own_below(start); });
        return seen;
    }

    static DEVICE u32 low_bits(u32 count) { return u32((u64(1) << count) - 1); }
};

// A K/V block, and the heads of it that a launch works on.
struct Block {
    const u32* table;
    const char* k;
    const char* v;
    // The bytes from one row to the next.
    i64 k_stride, v_stride;
    Queries queries;
    // The number, through the whole batch, of the table's first head.
    u32 first_kv_head;
    u32 first_head, heads;
    // The most tasks that a head has.
    u32 tasks;
    // So many heads run side by side. Those of one band fit the L2 cache together.
    u32 band;
    u32 padding;
};

// Which task of which head comes at some place in a launch's order.
struct Work {
    u32 head_number, task_number;
    const Head* head;

    DEVICE Work(const Block& block, u32 place) {
        const u32 first = place / (block.band * block.tasks) * block.band;
        const u32 width = min(block.band, block.heads - first);
        place -= first * block.tasks;
        head_number = block.first_head + first + place % width;
        task_number = place / width;
        head = reinterpret_cast<const Head*>(block.table) + head_number;
    }

    // A head may have fewer tasks than others.
    DEVICE bool exists() const { return task_number < head->task_count; }

    DEVICE const Task& task(const Block& block) const {
        return reinterpret_cast<const Task*>(block.table + head->tasks)[task_number];
    }
};

// A copy of a block's work, for shared memory. The main loops need every register, and seldom need this.
struct Assignment {
    Head head;
    Task task;
    u32 head_number, task_number, slice;
    bool exists;

    DEVICE Assignment(const Block& block, const Work& work, u32 slice)
        : head(*work.head), task(work.exists() ? work.task(block) : Task{}), head_number(work.head_number),
          task_number(work.task_number), slice(slice), exists(work.exists()) {}
};
