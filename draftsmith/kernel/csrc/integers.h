// The inner loops of products in 16-bit integers, which x86 processors multiply twice as fast as floats.
//
// Each row of the left factor is scaled to an L2 norm of 32,000, so each of its values fits in 16 bits. Each column of
// the right factor is scaled to at most twice that norm. By Cauchy-Schwarz no sum then exceeds 32,000 * 64,000, which
// is below 2^31 with room for rounding. Relative errors are near 3e-4, a tenth of bfloat16's.
//
// The loops have the shape of those in floats.h, which explains `finish` and `ahead`.
#pragma once

#include "vectors.h"

constexpr float QUANTISED_NORM = 32000.f;

// Two 16-bit integers that are neighbours along the summed axis. One instruction multiplies both and adds them.
using Pair = int32_t;
typedef int8_t HalfBytes __attribute__((vector_size(VECTOR_BYTES / 2), aligned(4)));

// `add_dots` adds to each lane of `sums` the dot product of that lane's pairs in `a` and `b`.
// FAST_INTEGERS says whether the processor has an instruction for it.
#if defined(__AVX512VNNI__)
constexpr bool FAST_INTEGERS = true;
static inline void add_dots(Ints& sums, Ints a, Ints b) {
    sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
#elif defined(__AVX512BW__)
constexpr bool FAST_INTEGERS = true;
static inline void add_dots(Ints& sums, Ints a, Ints b) {
    sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
constexpr bool FAST_INTEGERS = true;
static inline void add_dots(Ints& sums, Ints a, Ints b) {
    Ints next = sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    // This emits nothing. It keeps the compiler from batching the products, for which there are no registers.
    asm volatile("" : "+x"(next));
    sums = next;
}
#else
constexpr bool FAST_INTEGERS = false;
static inline void add_dots(Ints& sums, Ints a, Ints b) {
    // Shifting a signed word to the right extends its sign.
    const Ints a_first = (Ints)((Bits)a << 16) >> 16;
    const Ints b_first = (Ints)((Bits)b << 16) >> 16;
    sums += a_first * b_first + (a >> 16) * (b >> 16);
}
#endif

// Reads LANES pairs of 8-bit integers, which take half a vector, as pairs of 16-bit ones.
static inline Ints widen_bytes(const Pair* bytes) {
#if defined(__AVX512BW__)
    return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#else
    return (Ints) __builtin_convertvector(*reinterpret_cast<const HalfBytes*>(bytes), Shorts);
#endif
}

// The nearest integers, each in the low 16 bits of its lane. The high bits mean nothing.
static inline Bits round_into_low_bits(Floats x) {
    return (Bits)(x + ROUNDER);
}

// What the integer 1 is worth in a line with this sum of squares. It is not 0 even for a line of zeros.
static inline float scale_for(float sum_of_squares) {
    return std::max(std::sqrt(sum_of_squares), 1e-30f) / QUANTISED_NORM;
}

// Writes a row as pairs, the last filled up with a zero if `size` is odd, and returns its scale.
static inline float quantise_row(const float* row, Int size, Pair* pairs) {
    const Int in_vectors = size / LANES * LANES;
    // Two sums take turns, so that an addition need not wait for the one before.
    Floats squares = {};
    Floats other_squares = {};
    for (Int i = 0; i < in_vectors; i += LANES) {
        squares += at(row + i) * at(row + i);
        std::swap(squares, other_squares);
    }
    float sum_of_squares = sum_lanes(squares + other_squares);
    for (Int i = in_vectors; i < size; i++) {
        sum_of_squares += row[i] * row[i];
    }

    const float scale = scale_for(sum_of_squares);
    const float inverse_scale = 1 / scale;
    int16_t* integers = reinterpret_cast<int16_t*>(pairs);
    for (Int i = 0; i < in_vectors; i += LANES) {
        const Bits rounded = round_into_low_bits(at(row + i) * inverse_scale);
        *reinterpret_cast<HalfShorts*>(integers + i) = __builtin_convertvector(rounded, HalfShorts);
    }
    for (Int i = in_vectors; i < round_up(size, 2); i++) {
        integers[i] = i < size ? int16_t(std::lrint(row[i] * inverse_scale)) : 0;
    }
    return scale;
}

// The 32-bit words that a panel takes for one pair of inputs.
template <bool INT8_PANEL>
constexpr int WORDS_PER_STEP = INT8_PANEL ? PANEL / 2 : PANEL;

// ROWS rows of `left` times one panel, summed over `pairs` steps.
template <int ROWS, bool INT8_PANEL, int PAIR_STRIDE, class Finish>
static inline void integer_tile(const Pair* left, Int row_stride, const Pair* panel, Int pairs, Int first_row,
                                const char* ahead, Int ahead_stride, Finish& finish) {
    constexpr int WORDS = WORDS_PER_STEP<INT8_PANEL>;
    Ints low_sums[ROWS] = {};
    Ints high_sums[ROWS] = {};
#pragma GCC unroll 2
    for (Int k = 0; k < pairs; k++) {
        prefetch(ahead);
        if constexpr (WORDS * sizeof(Pair) > CACHE_LINE_BYTES) {
            prefetch(ahead + CACHE_LINE_BYTES);
        }
        const Pair* second_half = panel + WORDS / 2;
        const Ints low = INT8_PANEL ? widen_bytes(panel) : *reinterpret_cast<const Ints*>(panel);
        const Ints high = INT8_PANEL ? widen_bytes(second_half) : *reinterpret_cast<const Ints*>(second_half);
#pragma GCC unroll 16
        for (int row = 0; row < ROWS; row++) {
            const Ints in_every_lane = Ints{} + left[row * row_stride];
            add_dots(low_sums[row], low, in_every_lane);
            add_dots(high_sums[row], high, in_every_lane);
        }
        left += PAIR_STRIDE;
        panel += WORDS;
        ahead += ahead_stride;
    }
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; row++) {
        const Floats low = __builtin_convertvector(low_sums[row], Floats);
        const Floats high = __builtin_convertvector(high_sums[row], Floats);
        finish(first_row + row, low, high);
    }
}

// Calls the `integer_tile` that was compiled for this number of rows.
template <bool INT8_PANEL, int PAIR_STRIDE, int ROWS = TILE_ROWS, class... Arguments>
static inline void dispatch_integer_tile(Int rows, Arguments&&... arguments) {
    if (rows == ROWS) {
        integer_tile<ROWS, INT8_PANEL, PAIR_STRIDE>(arguments...);
    } else if constexpr (ROWS > 1) {
        dispatch_integer_tile<INT8_PANEL, PAIR_STRIDE, ROWS - 1>(rows, arguments...);
    }
}

// `left` times `panel` [pairs][PANEL], while as many bytes as the panel has are prefetched from `ahead` on.
// Pair k of row r is `left[r * row_stride + k * PAIR_STRIDE]`. `finish` receives the sums without their scales.
template <bool INT8_PANEL, int PAIR_STRIDE = 1, class Finish>
static inline void integer_panel(const Pair* left, Int row_stride, Int rows, const Pair* panel, Int pairs,
                                 const Pair* ahead, Finish finish) {
    const Int tiles = divide_up(rows, TILE_ROWS);
    const Int ahead_stride = divide_up(WORDS_PER_STEP<INT8_PANEL> * sizeof(Pair), tiles);
    for (Int tile = 0; tile < tiles; tile++) {
        const Int first_row = rows * tile / tiles;
        const Int tile_rows = rows * (tile + 1) / tiles - first_row;
        const Pair* tile_left = left + first_row * row_stride;
        const char* tile_ahead = reinterpret_cast<const char*>(ahead) + tile * ahead_stride * pairs;
        dispatch_integer_tile<INT8_PANEL, PAIR_STRIDE>(tile_rows, tile_left, row_stride, panel, pairs, first_row,
                                                       tile_ahead, ahead_stride, finish);
    }
}
