// The inner loops of float32 products. Most checkpoints hold 16-bit values, so such weights stay in 16 bits and are
// widened in registers: half the memory traffic, and no rounding that torch's float32 path lacks.
//
// The caller's `finish(row, low, high)` receives the two vectors of results for each row. So a bias, a residual or an
// activation is applied while they are still in registers.
#pragma once

#include "structures.h"

// ROWS rows of `left` times one panel, summed over `length` steps. Each step also prefetches from `ahead`.
template <int ROWS, int STORAGE, class Finish>
static inline void float_tile(const float* left, Int left_stride, const float* panel, Int panel_stride, Int length,
                              Int first_row, const char* ahead, Int ahead_stride, Finish& finish) {
    Floats low_sums[ROWS] = {};
    Floats high_sums[ROWS] = {};
    for (Int k = 0; k < length; k++) {
        prefetch(ahead);
        Floats low;
        Floats high;
        if constexpr (STORAGE == BFLOAT16) {
            // A bfloat16 is the upper half of a float32, and each word holds two.
            const Bits words = (Bits)at(panel);
            low = (Floats)(words << 16);
            high = (Floats)(words & 0xffff0000u);
        } else if constexpr (STORAGE == FLOAT16) {
            low = at(reinterpret_cast<const uint16_t*>(panel));
            high = at(reinterpret_cast<const uint16_t*>(panel) + LANES);
        } else {
            low = at(panel);
            high = at(panel + LANES);
        }
        // Unrolling in full is what keeps the sums in registers.
#pragma GCC unroll 16
        for (int row = 0; row < ROWS; row++) {
            const Floats in_every_lane = left[row * left_stride + k] - Floats{};
            low_sums[row] = multiply_add(low, in_every_lane, low_sums[row]);
            high_sums[row] = multiply_add(high, in_every_lane, high_sums[row]);
        }
        panel += panel_stride;
        ahead += ahead_stride;
    }
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; row++) {
        finish(first_row + row, low_sums[row], high_sums[row]);
    }
}

// Calls the `float_tile` that was compiled for this number of rows.
template <int STORAGE, int ROWS = TILE_ROWS, class... Arguments>
static inline void dispatch_float_tile(Int rows, Arguments&&... arguments) {
    if (rows == ROWS) {
        float_tile<ROWS, STORAGE>(arguments...);
    } else if constexpr (ROWS > 1) {
        dispatch_float_tile<STORAGE, ROWS - 1>(rows, arguments...);
    }
}

// `left` [rows][length] times `panel` [length][PANEL], in tiles of nearly equal height. Strides count 32-bit words.
//
// Meanwhile `length * ahead_bytes_per_step` bytes from `ahead` on are prefetched for the next call. Each tile takes
// a share of them, so that memory and arithmetic overlap throughout.
template <int STORAGE, class Finish>
static inline void float_panel(const float* left, Int left_stride, Int rows, const float* panel, Int panel_stride,
                               Int length, const float* ahead, Int ahead_bytes_per_step, Finish finish) {
    const Int tiles = divide_up(rows, TILE_ROWS);
    const Int ahead_stride = divide_up(ahead_bytes_per_step, tiles);
    for (Int tile = 0; tile < tiles; tile++) {
        const Int first_row = rows * tile / tiles;
        const Int tile_rows = rows * (tile + 1) / tiles - first_row;
        const float* tile_left = left + first_row * left_stride;
        const char* tile_ahead = reinterpret_cast<const char*>(ahead) + tile * ahead_stride * length;
        dispatch_float_tile<STORAGE>(tile_rows, tile_left, left_stride, panel, panel_stride, length, first_row,
                                     tile_ahead, ahead_stride, finish);
    }
}
