// The inner loops of products with 8-bit and 4-bit weights that have a scale for each GROUP of inputs, as GGUF's Q8_0
// and Q4_0 do. The input rows are quantised to 8 bits in the same groups.
//
// A row's result never depends on the rows beside it. Each row is quantised alone, the sums within a group are whole
// numbers, and the groups are added in their order, with one fused multiply-add each.
#pragma once

#include "bytes.h"

// The rows whose integer sums are in registers together.
constexpr int GROUP_TILE_ROWS = 4;
// From this many rows on, arithmetic takes longer than memory, and a group's weights are held in registers if they fit.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr Int HOLDING_ROWS = 9;
#else
constexpr Int HOLDING_ROWS = INT64_MAX;
#endif
// The weights are read once, in one stream, which is prefetched this many bytes ahead. With half as many, Zen 5 waits
// for memory and for arithmetic in turn, and a product of 10 rows takes a fifth longer.
constexpr Int GROUP_LOOKAHEAD = 8192;

// A panel's bytes for one group: PANEL scales in float16, and then the weights.
template <int BITS>
constexpr Int GROUP_BYTES = PANEL * (sizeof(uint16_t) + GROUP * BITS / 8);

// Combines a vector's lanes, four at a time and then those four.
template <class Combine>
static inline int32_t fold_lanes(Ints vector, Combine combine) {
    typedef int32_t Four __attribute__((vector_size(16), aligned(4)));
    Four fours[LANES / 4];
    std::memcpy(fours, &vector, sizeof(vector));
    Four folded = fours[0];
#pragma GCC unroll 4
    for (int i = 1; i < LANES / 4; i++) {
        folded = combine(folded, fours[i]);
    }
    return combine(combine(folded[0], folded[1]), combine(folded[2], folded[3]));
}

// Scales GROUP values so that the largest is 127 or -127, and rounds them.
template <int BITS>
static inline void quantise_group(const float* values, InputGroup<BITS>& group) {
    auto larger = [](auto a, auto b) { return a > b ? a : b; };
    // Without their signs, floats are ordered as their bits are. NaN is then the largest, and so is not hidden.
    Ints magnitudes = {};
#pragma GCC unroll 8
    for (int i = 0; i < GROUP; i += LANES) {
        magnitudes = larger(magnitudes, (Ints)at(values + i) & 0x7fffffff);
    }
    const int32_t largest_bits = fold_lanes(magnitudes, larger);
    float largest;
    std::memcpy(&largest, &largest_bits, sizeof(largest));
    const float inverse_scale = 127 / std::max(largest, 1e-30f);

    Ints corrections = {};
#pragma GCC unroll 8
    for (int i = 0; i < GROUP; i += LANES) {
        const Floats rounded = multiply_add(at(values + i), Floats{} + inverse_scale, Floats{} + ROUNDER) - ROUNDER;
        corrections += group.store(i, __builtin_convertvector(rounded, Ints));
    }
    group.scale = largest * (1.f / 127);
    group.correction = fold_lanes(corrections, [](auto a, auto b) { return a + b; });
}

// Emits nothing. It keeps the compiler from reordering integer sums, for which it would run out of registers.
template <class Vector>
static ALWAYS_INLINE void pin(Vector& vector) {
#if defined(__AVX2__)
    asm volatile("" : "+v"(vector));
#endif
}

// The weights of a panel's outputs for one quad of inputs.
struct QuadWeights {
    Ints low;
    Ints high;
};

// A panel's weights for one group, which each tile unpacks as it goes.
template <int BITS>
struct PackedGroup {
    const Bits* vectors;

    ALWAYS_INLINE QuadWeights operator[](int quad) const {
        QuadWeights weights;
        if constexpr (BITS == 4) {
            weights = {(Ints)(vectors[quad] & 0x0f0f0f0fu), (Ints)((vectors[quad] >> 4) & 0x0f0f0f0fu)};
        } else {
            // Flipping a byte's top bit adds 128.
            constexpr uint32_t FLIP = UNSIGNED_WEIGHTS ? 0x80808080u : 0;
            weights = {(Ints)(vectors[2 * quad] ^ FLIP), (Ints)(vectors[2 * quad + 1] ^ FLIP)};
        }
        pin(weights.low);
        pin(weights.high);
        return weights;
    }
};

// Prefetches a group a step at a time. In one burst, the loads would stall the arithmetic behind them.
template <int BITS>
struct Prefetcher {
    const char* ahead;
    Int stride;

    ALWAYS_INLINE void step(int quad) {
        // The stride is at most an eighth of a group. That is a little over whole lines, which the last step makes up.
        constexpr Int LINES = std::max<Int>(1, GROUP_BYTES<BITS> / QUADS / CACHE_LINE_BYTES);
#pragma GCC unroll 2
        for (Int line = 0; line < LINES; line++) {
            prefetch(ahead + line * CACHE_LINE_BYTES);
        }
        ahead += stride;
        if (quad == QUADS - 1 && GROUP_BYTES<BITS> > QUADS * LINES * CACHE_LINE_BYTES) {
            prefetch(ahead - 1);
        }
    }
};

// Adds one group to `sums` [rows][low or high], in tiles of ROWS rows and then in one that fits the rest exactly.
template <int BITS, int ROWS = GROUP_TILE_ROWS, class Weights>
static ALWAYS_INLINE void group_tiles(const Weights& weights, Floats low_scales, Floats high_scales,
                                      const InputGroup<BITS>* inputs, Int rows, Prefetcher<BITS>& prefetcher,
                                      Floats* sums) {
    for (; rows >= ROWS; rows -= ROWS) {
        GroupDots<BITS> low[ROWS];
        GroupDots<BITS> high[ROWS];
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            low[row].start(inputs[row]);
            high[row].start(inputs[row]);
        }
#pragma GCC unroll 8
        for (int quad = 0; quad < QUADS; quad++) {
            prefetcher.step(quad);
            const QuadWeights quad_weights = weights[quad];
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++) {
                low[row].add(quad_weights.low, inputs[row], quad);
                high[row].add(quad_weights.high, inputs[row], quad);
                pin(low[row].sums);
                pin(high[row].sums);
            }
        }
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            const InputGroup<BITS>& input = inputs[row];
            const Floats low_dots = to_floats(low[row].total(input));
            const Floats high_dots = to_floats(high[row].total(input));
            sums[2 * row] = multiply_add(low_dots, low_scales * input.scale, sums[2 * row]);
            sums[2 * row + 1] = multiply_add(high_dots, high_scales * input.scale, sums[2 * row + 1]);
        }
        inputs += ROWS;
        sums += 2 * ROWS;
    }
    if constexpr (ROWS > 1) {
        if (rows > 0) {
            group_tiles<BITS, ROWS - 1>(weights, low_scales, high_scales, inputs, rows, prefetcher, sums);
        }
    }
}

// `inputs` [groups][rows] times one panel, into `sums` [rows][low or high], which stay in the first-level cache.
// So each group of weights comes from memory once, whatever the number of rows, and no row is padded.
// With HOLD it is also unpacked only once, into 16 registers.
template <int BITS, bool HOLD>
static __attribute__((noinline)) void grouped_panel(const InputGroup<BITS>* inputs, Int rows, const char* panel,
                                                    Int groups, Floats* sums) {
    const Int prefetch_stride = divide_up(GROUP_BYTES<BITS>, QUADS * divide_up(rows, GROUP_TILE_ROWS));
    std::fill_n(sums, 2 * rows, Floats{});
    for (Int group = 0; group < groups; group++) {
        const uint16_t* scales = reinterpret_cast<const uint16_t*>(panel);
        const Floats low_scales = at(scales);
        const Floats high_scales = at(scales + LANES);
        const PackedGroup<BITS> packed = {reinterpret_cast<const Bits*>(scales + PANEL)};
        Prefetcher<BITS> prefetcher = {panel + GROUP_LOOKAHEAD, prefetch_stride};
        if constexpr (HOLD) {
            QuadWeights held[QUADS];
#pragma GCC unroll 8
            for (int quad = 0; quad < QUADS; quad++) {
                held[quad] = packed[quad];
            }
            group_tiles<BITS>(held, low_scales, high_scales, inputs, rows, prefetcher, sums);
        } else {
            group_tiles<BITS>(packed, low_scales, high_scales, inputs, rows, prefetcher, sums);
        }
        inputs += rows;
        panel += GROUP_BYTES<BITS>;
    }
}
