// The compiler's vector types, at the widest that this processor has.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif
constexpr int PANEL = 2 * LANES;  // output columns that are stored together

using Int = int64_t;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));

static inline Floats& at(float* address) { return *reinterpret_cast<Floats*>(address); }
static inline Floats at(const float* address) { return *reinterpret_cast<const Floats*>(address); }
static inline Int round_up(Int value, Int step) { return (value + step - 1) / step * step; }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where a degree-7 Taylor series is exact to float32.
static inline Floats exponential(Floats x) {
    const Floats zero = {};
    const Ints vanishes = x < -80.f;
    x = vanishes ? zero : (x > 80.f ? zero + 80.f : x);
    const Floats n = (x * 1.44269504f + 12582912.f) - 12582912.f;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = zero + 1.f / 5040;
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
    return vanishes ? zero : series * (Floats)((__builtin_convertvector(n, Ints) + 127) << 23);
}

static inline float total(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

// Turn scores into unnormalised weights in place, and return the highest score and the sum.
static std::pair<float, float> softmax(float* scores, Int size) {
    Floats highest = at(scores), sum = {};
    for (Int i = LANES; i < size; i += LANES) highest = at(scores + i) > highest ? at(scores + i) : highest;
    float peak = highest[0];
    for (int lane = 1; lane < LANES; lane++) peak = std::max(peak, highest[lane]);
    for (Int i = 0; i < size; i += LANES) sum += at(scores + i) = exponential(at(scores + i) - peak);
    return {peak, total(sum)};
}
