// Float32 products. Most checkpoints hold bfloat16 values, so such weights stay in 16 bits and are widened in
// registers: half the traffic, and no rounding that torch's float32 path lacks.
#pragma once

#include "vectors.h"

// ROWS rows of `a` times PANEL columns of `b`. `finish(row, low, high)` receives each row's two vectors.
template <int ROWS, bool NARROW, class Finish>
static inline void tile(const float* a, Int a_stride, const float* b, Int b_stride, Int length, Int first_row,
                        const char* ahead, Int ahead_step, Finish& finish) {
    Floats low[ROWS] = {}, high[ROWS] = {};
    for (Int k = 0; k < length; k++, b += b_stride, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        const Floats left = NARROW ? (Floats)((Bits)at(b) << 16) : at(b);
        const Floats right = NARROW ? (Floats)((Bits)at(b) & 0xffff0000u) : at(b + LANES);
#pragma GCC unroll 16
        for (int row = 0; row < ROWS; row++) {
            low[row] += left * a[row * a_stride + k];
            high[row] += right * a[row * a_stride + k];
        }
    }
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; row++) finish(first_row + row, low[row], high[row]);
}

template <bool NARROW, int ROWS = TILE_ROWS, class... Arguments>
static inline void tile_of(Int rows, Arguments&&... arguments) {
    if (rows == ROWS) return tile<ROWS, NARROW>(arguments...);
    if constexpr (ROWS > 1) tile_of<NARROW, ROWS - 1>(rows, arguments...);
}

// All rows against one panel. The tiles share the prefetching of `ahead`, so memory and arithmetic overlap.
template <bool NARROW, class Finish>
static inline void panel(const float* a, Int a_stride, Int rows, const float* b, Int b_stride, Int length,
                         const float* ahead, Int ahead_bytes_per_step, Finish finish) {
    const Int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, step = (ahead_bytes_per_step + tiles - 1) / tiles;
    for (Int index = 0; index < tiles; index++) {
        const Int first = rows * index / tiles, count = rows * (index + 1) / tiles - first;
        tile_of<NARROW>(count, a + first * a_stride, a_stride, b, b_stride, length, first,
                        reinterpret_cast<const char*>(ahead) + index * step * length, step, finish);
    }
}
