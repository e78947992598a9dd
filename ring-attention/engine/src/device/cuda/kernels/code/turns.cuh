// Sums over blocks in a fixed order.
//
// A block draws a ticket when it starts, and takes the task at that place in the launch's order. A task
// waits only for tasks before it. Those have all started, so the earliest that is unfinished can always
// go on, whichever blocks the hardware runs first and however few it runs at once.
#pragma once
#include "numbers.cuh"

// Holds the mark of the last task that added to some sums: its number within its head, plus 1.
struct Turn {
    u32* mark;

    // Whether the task with the mark `after` has passed it on. No task has the mark 0.
    DEVICE bool has_come(u32 after) const {
        if (after == 0) return true;
        u32 seen;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(seen)
                     : "l"(__cvta_generic_to_global(mark))
                     : "memory");
        return seen == after;
    }

    // One thread calls it, before a barrier that the additions follow.
    DEVICE void await(u32 after) const {
        // That many polls take minutes. Then the launch fails, where it would otherwise hang the card.
#pragma unroll 1
        for (u32 polls = 0; polls < 1u << 29; ++polls) {
            if (has_come(after)) return;
            __nanosleep(40);
        }
        __trap();
    }

    // One thread calls it, after a barrier that follows the additions. The release covers those of the
    // whole block, because the barrier has ordered them before it.
    DEVICE void pass(u32 own) const {
        asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(mark)), "r"(own)
                     : "memory");
    }
};
