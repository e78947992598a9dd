// Segments of one buffer that go to another, counted in words of some size.
#pragma once
#include "numbers.cuh"

// Segments of one length that are evenly spaced on both sides, as the rows of a strided array are.
struct Series {
    // The words of all the series before it, and of each of its segments.
    u64 before, words;
    // In bytes: where its first segment starts, and the step to the next.
    i64 from, to, from_step, to_step;
};

struct Move {
    const char* from;
    char* to;
};

struct Segments {
    const Series* series;
    const char* source;
    char* target;
    u64 count, words;
    // In bytes.
    u64 word;

    DEVICE Move move(u64 number) const {
        u64 low = 0;
        for (u64 high = count; high - low > 1;) {
            const u64 middle = (low + high) / 2;
            if (series[middle].before <= number) low = middle;
            else high = middle;
        }
        const Series& own = series[low];
        const u64 segment = (number - own.before) / own.words;
        const u64 within = (number - own.before - segment * own.words) * word;
        return {source + own.from + segment * own.from_step + within,
                target + own.to + segment * own.to_step + within};
    }
};
