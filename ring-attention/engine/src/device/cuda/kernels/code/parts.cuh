// The arguments of a forward launch, and the states over parts of the keys that it may write.
#pragma once
#include "epilogue.cuh"
#include "scores.cuh"
#include "table.cuh"

// Running states as `[place of the task][part][row][column]`, which `merge` then takes.
struct Parts {
    // Null if each task has one part, which goes straight to the results.
    float* states;
    // A task's sweep is split every so many tiles.
    u32 span, splits;
    // So many warps share each tile's keys, and each writes a part.
    u32 key_warps;
    u32 rows, columns, group;

    DEVICE u32 splits_of(const Task& task) const { return task.steps == 0 ? 0 : (task.steps - 1) / span + 1; }
    DEVICE u64 stride() const { return rows * (STATE_HEADER + columns); }

    DEVICE float* state(u32 place, u32 part, u32 row) const {
        return states + (u64(place) * splits * key_warps + part) * stride() + row * (STATE_HEADER + columns);
    }
};

struct Forward {
    Block block;
    Array q;
    Scoring scoring;
    Results results;
    Parts parts;
};
