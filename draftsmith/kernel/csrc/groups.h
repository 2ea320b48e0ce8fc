// The inner loops of products with 8-bit and 4-bit weights that have a scale for each GROUP of inputs, as GGUF's Q8_0
// and Q4_0 do. The input rows are quantised to 8 bits in the same groups.
//
// A row's result never depends on the rows beside it. Each row is quantised alone, the sums within a group are whole
// numbers, and the groups are added in their order, with one fused multiply-add each.
#pragma once

#include "vectors.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))

constexpr int GROUP = 32;
// One instruction multiplies a quad of four neighbouring bytes, and adds the products.
constexpr int QUADS = GROUP / 4;
// The rows whose integer sums are in registers together.
constexpr int GROUP_TILE_ROWS = 4;
// From this many rows on, arithmetic takes longer than memory, and a group's weights are held in registers if they fit.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr Int HOLDING_ROWS = 9;
#else
constexpr Int HOLDING_ROWS = INT64_MAX;
#endif
// The weights are read once, in one stream, which is prefetched this many bytes ahead.
constexpr Int GROUP_LOOKAHEAD = 4096;

// `add_quad_dots` adds to each lane of `sums` the dot product of that lane's four `weights` and four `inputs`.
// The inputs are signed. So are the weights, unless UNSIGNED_WEIGHTS.
#if defined(__AVX512VNNI__)
constexpr bool UNSIGNED_WEIGHTS = true;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr bool UNSIGNED_WEIGHTS = true;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
}
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
// Without VNNI, neighbouring products are first added in 16 bits, which saturate.
#define SUMS_BYTES_IN_PAIRS
constexpr bool UNSIGNED_WEIGHTS = false;
#if defined(__AVX512BW__)
static inline Shorts pair_dots(Ints unsigned_bytes, Ints signed_bytes) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
static inline Ints add_pairs(Shorts pairs) {
    return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
static inline Ints with_sign_of(Ints bytes, Ints signs) {
    const __mmask64 negative = _mm512_movepi8_mask((__m512i)signs);
    return (Ints)_mm512_mask_sub_epi8((__m512i)bytes, negative, _mm512_setzero_si512(), (__m512i)bytes);
}
static inline Ints magnitudes(Ints bytes) {
    return (Ints)_mm512_abs_epi8((__m512i)bytes);
}
#else
static inline Shorts pair_dots(Ints unsigned_bytes, Ints signed_bytes) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
static inline Ints add_pairs(Shorts pairs) {
    return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
static inline Ints with_sign_of(Ints bytes, Ints signs) {
    return (Ints)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
}
static inline Ints magnitudes(Ints bytes) {
    return (Ints)_mm256_abs_epi8((__m256i)bytes);
}
#endif
// With the weights' signs moved to the inputs, a pair is at most 2 * 128 * 127, which fits.
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return sums + add_pairs(pair_dots(magnitudes(weights), with_sign_of(inputs, weights)));
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool UNSIGNED_WEIGHTS = false;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}
#elif defined(__aarch64__)
constexpr bool UNSIGNED_WEIGHTS = false;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
    const int16x8_t first = vmull_s8(vget_low_s8((int8x16_t)weights), vget_low_s8((int8x16_t)inputs));
    const int16x8_t second = vmull_high_s8((int8x16_t)weights, (int8x16_t)inputs);
    return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(first, second));
}
#else
constexpr bool UNSIGNED_WEIGHTS = false;
static inline Ints add_quad_dots(Ints sums, Ints weights, Ints inputs) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) {
        // Shifting a signed word to the right extends its sign.
        sums += ((Ints)((Bits)weights << shift) >> 24) * ((Ints)((Bits)inputs << shift) >> 24);
    }
    return sums;
}
#endif

#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__)) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool FAST_GROUPS = true;
#else
constexpr bool FAST_GROUPS = false;
#endif

// What is added to a weight before it is multiplied, to make it unsigned. Four bits are stored so.
template <int BITS>
constexpr int WEIGHT_OFFSET = BITS == 4 ? 8 : (UNSIGNED_WEIGHTS ? 128 : 0);

// A panel's bytes for one group: PANEL scales in float16, and then the weights.
template <int BITS>
constexpr Int GROUP_BYTES = PANEL * (sizeof(uint16_t) + GROUP * BITS / 8);

// One group of one input row.
struct InputGroup {
    int32_t quads[QUADS];
    float scale;         // what the integer 1 is worth
    int32_t correction;  // cancels what WEIGHT_OFFSET adds to a dot product
};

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

// Writes the lowest byte of each lane.
static inline void store_bytes(int8_t* bytes, Ints integers) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i low = _mm256_castsi256_si128((__m256i)integers);
    const __m128i shorts = _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)integers, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes), _mm_packs_epi16(shorts, shorts));
#else
    typedef int8_t LaneBytes __attribute__((vector_size(LANES), aligned(4)));
    *reinterpret_cast<LaneBytes*>(bytes) = __builtin_convertvector(integers, LaneBytes);
#endif
}

// Scales GROUP values so that the largest is 127 or -127, and rounds them.
template <int BITS>
static inline void quantise_group(const float* values, InputGroup& group) {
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

    Ints sums = {};
#pragma GCC unroll 8
    for (int i = 0; i < GROUP; i += LANES) {
        const Floats rounded = multiply_add(at(values + i), Floats{} + inverse_scale, Floats{} + ROUNDER) - ROUNDER;
        const Ints integers = __builtin_convertvector(rounded, Ints);
        store_bytes(reinterpret_cast<int8_t*>(group.quads) + i, integers);
        sums += integers;
    }
    group.scale = largest * (1.f / 127);
    group.correction = -WEIGHT_OFFSET<BITS> * fold_lanes(sums, [](auto a, auto b) { return a + b; });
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

// The dot products of one group, for ROWS rows and a panel's outputs.
template <int BITS, int ROWS, class Weights>
static ALWAYS_INLINE void group_dots(const Weights& weights, const InputGroup* inputs, Prefetcher<BITS>& prefetcher,
                                     Ints* low, Ints* high) {
#if defined(SUMS_BYTES_IN_PAIRS)
    if constexpr (BITS == 4) {
        // A whole group fits in 16 bits: QUADS * 2 * 15 * 127 is 30,480.
        Shorts low_pairs[ROWS] = {};
        Shorts high_pairs[ROWS] = {};
#pragma GCC unroll 8
        for (int quad = 0; quad < QUADS; quad++) {
            prefetcher.step(quad);
            const QuadWeights quad_weights = weights[quad];
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++) {
                const Ints in_every_lane = Ints{} + inputs[row].quads[quad];
                low_pairs[row] += pair_dots(quad_weights.low, in_every_lane);
                high_pairs[row] += pair_dots(quad_weights.high, in_every_lane);
                pin(low_pairs[row]);
                pin(high_pairs[row]);
            }
        }
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            low[row] = add_pairs(low_pairs[row]) + inputs[row].correction;
            high[row] = add_pairs(high_pairs[row]) + inputs[row].correction;
        }
        return;
    }
#endif
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; row++) {
        low[row] = high[row] = Ints{} + (WEIGHT_OFFSET<BITS> ? inputs[row].correction : 0);
    }
#pragma GCC unroll 8
    for (int quad = 0; quad < QUADS; quad++) {
        prefetcher.step(quad);
        const QuadWeights quad_weights = weights[quad];
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            const Ints in_every_lane = Ints{} + inputs[row].quads[quad];
            low[row] = add_quad_dots(low[row], quad_weights.low, in_every_lane);
            high[row] = add_quad_dots(high[row], quad_weights.high, in_every_lane);
            pin(low[row]);
            pin(high[row]);
        }
    }
}

// Adds one group to `sums` [rows][low or high], in tiles of ROWS rows and then in one that fits the rest exactly.
template <int BITS, int ROWS = GROUP_TILE_ROWS, class Weights>
static ALWAYS_INLINE void group_tiles(const Weights& weights, Floats low_scales, Floats high_scales,
                                      const InputGroup* inputs, Int rows, Prefetcher<BITS>& prefetcher, Floats* sums) {
    for (; rows >= ROWS; rows -= ROWS) {
        Ints low[ROWS];
        Ints high[ROWS];
        group_dots<BITS, ROWS>(weights, inputs, prefetcher, low, high);
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            const float scale = inputs[row].scale;
            sums[2 * row] = multiply_add(to_floats(low[row]), low_scales * scale, sums[2 * row]);
            sums[2 * row + 1] = multiply_add(to_floats(high[row]), high_scales * scale, sums[2 * row + 1]);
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
static __attribute__((noinline)) void grouped_panel(const InputGroup* inputs, Int rows, const char* panel, Int groups,
                                                    Floats* sums) {
    const Int prefetch_stride = divide_up(GROUP_BYTES<BITS>, QUADS * divide_up(rows, GROUP_TILE_ROWS));
    std::fill_n(sums, 2 * rows, Floats{});
    for (Int group = 0; group < groups; group++) {
        const uint16_t* scales = reinterpret_cast<const uint16_t*>(panel);
        const Floats low_scales = widen_halves(scales);
        const Floats high_scales = widen_halves(scales + LANES);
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
