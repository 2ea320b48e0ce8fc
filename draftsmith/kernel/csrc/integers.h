// Products of 16-bit integers, which x86 processors multiply twice as fast as floats.
//
// Each row of the left factor is scaled to length 32,000, and each column of the right one to at most twice that.
// By Cauchy-Schwarz no sum can then overflow 32 bits. Relative errors are near 3e-4, a tenth of bfloat16's.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "vectors.h"

constexpr float LENGTH = 32000.f;
using Pair = int32_t;  // two neighbouring values along the summed axis
typedef int16_t Shorts __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int8_t Bytes __attribute__((vector_size(2 * LANES), aligned(4)));
typedef int16_t HalfShorts __attribute__((vector_size(2 * LANES), aligned(4)));

// `sum` plus the dot product of each lane's pairs. The empty asm keeps the compiler from batching the products,
// for which there are no registers.
#if defined(__AVX512VNNI__)
constexpr bool FAST_INTEGERS = true;
static inline void add_dots(Ints& sum, Ints a, Ints b) { sum = (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#elif defined(__AVX512BW__)
constexpr bool FAST_INTEGERS = true;
static inline void add_dots(Ints& sum, Ints a, Ints b) { sum += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#elif defined(__AVX2__) && !defined(__AVX512F__)
constexpr bool FAST_INTEGERS = true;
static inline void add_dots(Ints& sum, Ints a, Ints b) {
    Ints next = sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    asm volatile("" : "+x"(next));
    sum = next;
}
#else
constexpr bool FAST_INTEGERS = false;
static inline void add_dots(Ints& sum, Ints a, Ints b) {
    sum += ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

static inline Ints widened(const Pair* bytes) {
#if defined(__AVX512BW__)
    return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#else
    return (Ints) __builtin_convertvector(*reinterpret_cast<const Bytes*>(bytes), Shorts);
#endif
}

// Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
static inline Bits rounded(Floats x) { return (Bits)(x + 12582912.f); }
static inline float unit_of(float squares) { return std::max(std::sqrt(squares), 1e-30f) / LENGTH; }

// Writes `round_up(size, 2)` integers, and returns what one of them is worth.
static inline float quantise_row(const float* row, Int size, Pair* pairs) {
    const Int whole = size / LANES * LANES;
    Floats even = {}, odd = {};
    for (Int i = 0; i < whole; i += LANES) even += at(row + i) * at(row + i), std::swap(even, odd);
    float squares = total(even + odd);
    for (Int i = whole; i < size; i++) squares += row[i] * row[i];
    const float unit = unit_of(squares), scale = 1 / unit;
    int16_t* to = reinterpret_cast<int16_t*>(pairs);
    for (Int i = 0; i < whole; i += LANES)
        *reinterpret_cast<HalfShorts*>(to + i) = __builtin_convertvector(rounded(at(row + i) * scale), HalfShorts);
    for (Int i = whole; i < round_up(size, 2); i++) to[i] = i < size ? int16_t(std::lrint(row[i] * scale)) : 0;
    return unit;
}

// ROWS rows of `a` times one panel `[length][PANEL]` of pairs, which are pairs of bytes with BYTES.
template <int ROWS, bool BYTES, int A_STEP, class Finish>
static inline void integer_tile(const Pair* a, Int a_stride, const Pair* b, Int length, Int first_row, const char* ahead,
                                Int ahead_step, Finish& finish) {
    Ints low[ROWS] = {}, high[ROWS] = {};
#pragma GCC unroll 2
    for (Int k = 0; k < length; k++, a += A_STEP, b += BYTES ? LANES : PANEL, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (LANES == 16 && !BYTES) __builtin_prefetch(ahead + 64, 0, 2);
        const Ints left = BYTES ? widened(b) : *reinterpret_cast<const Ints*>(b);
        const Ints right = BYTES ? widened(b + LANES / 2) : *reinterpret_cast<const Ints*>(b + LANES);
#pragma GCC unroll 16
        for (int row = 0; row < ROWS; row++) {
            const Ints spread = Ints{} + a[row * a_stride];
            add_dots(low[row], left, spread), add_dots(high[row], right, spread);
        }
    }
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; row++)
        finish(first_row + row, __builtin_convertvector(low[row], Floats), __builtin_convertvector(high[row], Floats));
}

template <bool BYTES, int A_STEP, int ROWS = TILE_ROWS, class... Arguments>
static inline void integer_tile_of(Int rows, Arguments&&... arguments) {
    if (rows == ROWS) return integer_tile<ROWS, BYTES, A_STEP>(arguments...);
    if constexpr (ROWS > 1) integer_tile_of<BYTES, A_STEP, ROWS - 1>(rows, arguments...);
}

// All rows against one panel. Pair k of row r is `a[r * a_stride + k * A_STEP]`.
template <bool BYTES, int A_STEP = 1, class Finish>
static inline void integer_panel(const Pair* a, Int a_stride, Int rows, const Pair* b, Int length, const Pair* ahead,
                                 Finish finish) {
    const Int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, step = (4 * (BYTES ? LANES : PANEL) + tiles - 1) / tiles;
    for (Int index = 0; index < tiles; index++) {
        const Int first = rows * index / tiles, count = rows * (index + 1) / tiles - first;
        integer_tile_of<BYTES, A_STEP>(count, a + first * a_stride, a_stride, b, length, first,
                                       reinterpret_cast<const char*>(ahead) + index * step * length, step, finish);
    }
}
