// The compiler's vector types, at the widest that this processor has, and arithmetic on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// LANES is the number of floats in a vector. A product keeps two vectors of sums in registers for each of TILE_ROWS
// rows: 16 of AVX-512's 32 registers, or 12 of the 16 that AVX and SSE have.
#if defined(__AVX512F__)
constexpr int LANES = 16;
constexpr int TILE_ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8;
constexpr int TILE_ROWS = 6;
#else
constexpr int LANES = 4;
constexpr int TILE_ROWS = 6;
#endif

// A panel is this many neighbouring output columns, which are stored and computed together: a low and a high vector.
constexpr int PANEL = 2 * LANES;
constexpr int VECTOR_BYTES = 4 * LANES;
constexpr int CACHE_LINE_BYTES = 64;

using Int = int64_t;
// These may lie at the address of any float. A cast from one to another keeps the bits, and
// `__builtin_convertvector` keeps the values.
typedef float Floats __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
typedef int16_t HalfShorts __attribute__((vector_size(VECTOR_BYTES / 2), aligned(4)));

// 1.5 * 2^23. Floats of this size are 1 apart, so adding it rounds to the nearest integer, and leaves that integer
// in the low bits.
constexpr float ROUNDER = 12582912.f;

// The LANES floats from `address` on.
static inline Floats at(const float* address) {
    return *reinterpret_cast<const Floats*>(address);
}

// Not a reference from `at`: clang assumes that a returned reference is aligned to the whole vector.
static inline void store(float* address, Floats values) {
    *reinterpret_cast<Floats*>(address) = values;
}

static inline void add_to(float* address, Floats values) {
    store(address, at(address) + values);
}

static inline Floats to_floats(Ints integers) {
    return __builtin_convertvector(integers, Floats);
}

// The LANES float16 values from `halves` on.
static inline Floats at(const uint16_t* halves) {
#if defined(__AVX512F__)
    return (Floats)_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves)));
#elif defined(__F16C__)
    return (Floats)_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
#elif defined(__aarch64__)
    return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
#else
    // The exponent's bias is 15 in float16, and 127 in float32.
    const Bits bits = (Bits) __builtin_convertvector(*reinterpret_cast<const HalfShorts*>(halves), Ints);
    const Floats magnitudes = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;
    return (Floats)((Bits)magnitudes | (bits & 0x80000000u));
#endif
}

// Rounds to float16. What is too large for it becomes its largest value.
static inline void store(uint16_t* halves, Floats values) {
    constexpr float LARGEST = 65504;
    Floats magnitudes = (Floats)((Bits)values & 0x7fffffff);
    magnitudes = (magnitudes > LARGEST ? Floats{} + LARGEST : magnitudes) * 0x1p-112f;
    const Bits bits = ((Bits)magnitudes + 0x1000) >> 13 | ((Bits)values >> 16 & 0x8000);
    *reinterpret_cast<HalfShorts*>(halves) = __builtin_convertvector(bits, HalfShorts);
}

// a * b + c, rounded once where the processor can. Left to itself, a compiler may fuse one copy of a loop and not
// another, and a row's result would then depend on the tile that it falls in.
static inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif defined(__FMA__)
    return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(__aarch64__)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

static inline Int divide_up(Int value, Int step) {
    return (value + step - 1) / step;
}

static inline Int round_up(Int value, Int step) {
    return divide_up(value, step) * step;
}

// Starts to load a cache line into the second-level cache. The address need not be valid.
static inline __attribute__((always_inline)) void prefetch(const void* address) {
    __builtin_prefetch(address, /* for writing */ 0, /* locality */ 2);
}

// Makes room in a scratch buffer, which never shrinks, so that later calls allocate nothing.
template <class Value>
static inline Value* reserve(std::vector<Value>& scratch, Int size) {
    scratch.resize(std::max<size_t>(scratch.size(), size));
    return scratch.data();
}

static inline float sum_lanes(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) {
        sum += vector[lane];
    }
    return sum;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where a Taylor series of degree 7 is exact to float32.
static inline Floats exponential(Floats x) {
    // Within this limit 2^n is a normal float. Below it the result is exactly 0, as a masked score needs.
    constexpr float LIMIT = 80.f;
    constexpr float LOG2_E = 1.44269504f;
    // ln(2) in two parts, after Cody and Waite. The first has few bits, so its product with n is exact.
    constexpr float LN2_ROUGH = 0.693359375f;
    constexpr float LN2_EXCESS = 2.12194440e-4f;
    constexpr int EXPONENT_BIAS = 127;
    constexpr int MANTISSA_BITS = 23;

    const Floats zero = {};
    const Ints vanishes = x < -LIMIT;
    x = x > LIMIT ? zero + LIMIT : x;
    x = vanishes ? zero : x;

    const Floats n = (x * LOG2_E + ROUNDER) - ROUNDER;
    const Floats r = x - n * LN2_ROUGH + n * LN2_EXCESS;
    // Horner's rule, from 1 / 7! down to 1 / 0!.
    Floats series = zero + 1.f / 5040;
    for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
        series = series * r + coefficient;
    }
    const Floats two_to_the_n = (Floats)((__builtin_convertvector(n, Ints) + EXPONENT_BIAS) << MANTISSA_BITS);
    return vanishes ? zero : series * two_to_the_n;
}

static inline Floats sigmoid(Floats x) {
    return 1.f / (1.f + exponential(-x));
}

static inline Floats silu(Floats x) {
    return x / (1.f + exponential(-x));
}

// GELU by its usual approximation with a tanh, which is a sigmoid of twice the argument.
static inline Floats gelu(Floats x) {
    constexpr float ROOT_OF_8_OVER_PI = 1.59576912f;
    return x * sigmoid(ROOT_OF_8_OVER_PI * (x + 0.044715f * x * x * x));
}

// `size` is a multiple of LANES.
static inline float dot(const float* left, const float* right, Int size) {
    Floats sums = {};
    for (Int i = 0; i < size; i += LANES) {
        sums += at(left + i) * at(right + i);
    }
    return sum_lanes(sums);
}

// `output` may be `input`.
static void rms_norm(const float* input, const float* weight, Int size, float epsilon, float* output) {
    const float scale = 1.f / std::sqrt(dot(input, input, size) / size + epsilon);
    for (Int i = 0; i < size; i += LANES) {
        store(output + i, at(input + i) * scale * at(weight + i));
    }
}

// The score of what must get no weight. It is finite, so that a softmax over masked scores alone gives no NaN.
constexpr float MASKED = -1e30f;

struct SoftmaxTotals {
    float max_score;
    float weight_sum;
};

// Replaces scores with exp(score - max_score), and leaves the division to the caller. `size` is a multiple of LANES.
static SoftmaxTotals unnormalised_softmax(float* scores, Int size) {
    Floats maxima = at(scores);
    for (Int i = LANES; i < size; i += LANES) {
        maxima = at(scores + i) > maxima ? at(scores + i) : maxima;
    }
    float max_score = maxima[0];
    for (int lane = 1; lane < LANES; lane++) {
        max_score = std::max(max_score, maxima[lane]);
    }

    Floats sums = {};
    for (Int i = 0; i < size; i += LANES) {
        const Floats weights = exponential(at(scores + i) - max_score);
        store(scores + i, weights);
        sums += weights;
    }
    return {max_score, sum_lanes(sums)};
}
