// The score options. One that is off is not compiled: SOFTCAP, ALIBI and DROPOUT are 0 or 1, BIAS is
// its dtype or 0, and VISIBLE the bytes in an element of the dense mask or 0.
//
// Every rounding is written out, so that both passes get the same bits for a score.
#pragma once
#include "numbers.cuh"

constexpr bool HAS_DENSE = BIAS || VISIBLE;
constexpr bool USES_POSITIONS = HAS_DENSE || ALIBI || DROPOUT;

// An array that broadcasts to `[batch, heads, queries, all keys]`.
struct Dense {
    Array array;
    // Which row each query reads, or null for its own.
    const u32* rows;
    // The elements from one key's to the next one's.
    u64 step;

    DEVICE i64 offset(Query query) const {
        if (rows) query.row = rows[query.row];
        return array.offset(query);
    }

    template <class T> DEVICE T at(i64 offset, u32 position) const {
        return reinterpret_cast<const T*>(array.start + offset)[position * u32(step)];
    }
};

// What the options need to know of a query.
struct alignas(16) Facts {
    u32 hash[2];
    float slope;
    int place;
    // The bytes before its row of the bias, and of the dense mask.
    i64 bias, visible;
};

struct Score {
    float value;
    // The softcap's derivative.
    float rate;
};

// `x` after the softcap, whose reciprocal is `inverse`.
DEVICE Score capped(float x, float cap, float inverse) {
    const float squashed = tanhf(__fmul_rn(x, inverse));
    return {__fmul_rn(squashed, cap), fmaf(-squashed, squashed, 1.0f)};
}

// Folds a word into a hash, as `mix` in spec/dropout.rs does.
DEVICE u64 mix(u64 hash, u64 word) {
    u64 x = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15 + word + 1;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

struct Scoring {
    Dense bias, visible;
    // ALiBi's slope for each head, and the key position of each query, as arrays of one column.
    Array slopes, places;
    // For dropout, the global position of each query.
    const u32* queries;
    u64 seed;
    u32 first_head, threshold;
    float boost, scale, softcap, inverse_softcap;

    // It goes by the arrays that are there, so that a kernel need not be compiled for each option.
    DEVICE Facts facts(Query query) const {
        Facts facts = {};
        if (queries) {
            const u64 hash = mix(mix(mix(seed, query.entry), first_head + query.head), queries[query.row]);
            facts.hash[0] = u32(hash);
            facts.hash[1] = u32(hash >> 32);
        }
        if (slopes.start) {
            facts.slope = *slopes.floats(query);
            facts.place = *reinterpret_cast<const int*>(places.row(query));
        }
        facts.bias = bias.offset(query);
        facts.visible = visible.offset(query);
        return facts;
    }

    // Whether neither the bias nor the dense mask hides the key at a global `position`.
    DEVICE bool shows(const Facts& query, u32 position) const {
        bool shows = true;
        if constexpr (BIAS != 0)
            shows = widen<BIAS>(bias.at<Bits<BIAS>>(query.bias, position)) != -infinity();
        if constexpr (VISIBLE != 0)
            shows &= visible.at<Either<VISIBLE == 1, u8, u32>>(query.visible, position) != 0;
        return shows;
    }

    // From q·k.
    DEVICE Score score(float product, const Facts& query, u32 position) const {
        Score score = {__fmul_rn(product, scale), 1.0f};
        if constexpr (SOFTCAP) score = capped(score.value, softcap, inverse_softcap);
        if constexpr (BIAS != 0) {
            score.value = __fadd_rn(score.value, widen<BIAS>(bias.at<Bits<BIAS>>(query.bias, position)));
        }
        if constexpr (ALIBI) {
            const float distance = fabsf(float(int(u32(query.place) - position)));
            score.value = fmaf(-query.slope, distance, score.value);
        }
        return score;
    }

    // The hash is that of `Dropout` in spec/dropout.rs.
    DEVICE bool drops(const Facts& query, u32 position) const {
        if constexpr (!DROPOUT) return false;
        u32 x = position * 0x9e3779b9;
        x = query.hash[0] + (x ^ x >> 15);
        x = (x ^ x >> 16) * 0x21f0aaad ^ query.hash[1];
        return (x ^ x >> 15) * 0x735a2d97 < threshold;
    }
};
