// Products with packed, frozen weights. Every thread of a parallel region calls these, and they share out the panels.
#pragma once

#include "floats.h"
#include "integers.h"
#include "structures.h"

// This many input rows stay in cache while the weights stream past.
constexpr int ROW_BLOCK = 128;
// A single tile reads each weight once, so it prefetches a short way ahead in the same stream: this many words.
// Several tiles read a panel again and again, and prefetch the next panel instead.
constexpr Int SINGLE_TILE_LOOKAHEAD = 2048;

// How many weights a 32-bit word holds.
static inline Int weights_per_word(Storage storage) {
    if (storage == FLOAT32) {
        return 1;
    }
    return storage == INT8 ? 4 : 2;
}

// `input` [rows][inputs] times the matrix, plus its bias. `finish(row, column, low, high)` stores PANEL results.
// All threads have finished when it returns.
template <class Finish>
static void multiply(const Matrix& matrix, const float* input, Int rows, Finish finish) {
    const Int inputs = matrix.inputs;
    const Int pairs = inputs / 2;
    const Int panel_words = inputs * PANEL / weights_per_word(matrix.storage);
    // Each thread quantises the rows for itself, which is cheaper than waiting for the others.
    static thread_local std::vector<Pair> scratch;
    Pair* quantised = nullptr;  // [block_rows][pairs]
    float row_scales[ROW_BLOCK];

    for (Int first_row = 0; first_row < rows; first_row += ROW_BLOCK) {
        const Int block_rows = std::min<Int>(ROW_BLOCK, rows - first_row);
        const float* block = input + first_row * inputs;
        if (matrix.storage == INT16 || matrix.storage == INT8) {
            quantised = reserve(scratch, block_rows * pairs);
            for (Int row = 0; row < block_rows; row++) {
                row_scales[row] = quantise_row(block + row * inputs, inputs, quantised + row * pairs);
            }
        }

#pragma omp for schedule(static) nowait
        for (Int column = 0; column < matrix.outputs; column += PANEL) {
            auto add_bias = [&](Int row, Floats low, Floats high) {
                if (matrix.bias) {
                    low += at(matrix.bias + column);
                    high += at(matrix.bias + column + LANES);
                }
                finish(first_row + row, column, low, high);
            };
            auto dequantise = [&](Int row, Floats low, Floats high) {
                low = low * row_scales[row] * at(matrix.scales + column);
                high = high * row_scales[row] * at(matrix.scales + column + LANES);
                add_bias(row, low, high);
            };

            const float* panel = matrix.panels + column / PANEL * panel_words;
            const float* ahead = panel + (block_rows > TILE_ROWS ? panel_words : SINGLE_TILE_LOOKAHEAD);
            const Pair* pair_panel = reinterpret_cast<const Pair*>(panel);
            const Pair* pairs_ahead = reinterpret_cast<const Pair*>(ahead);
            switch (matrix.storage) {
                case FLOAT32:
                    float_panel<false>(block, inputs, block_rows, panel, PANEL, inputs, ahead, 2 * VECTOR_BYTES,
                                       add_bias);
                    break;
                case BFLOAT16:
                    float_panel<true>(block, inputs, block_rows, panel, LANES, inputs, ahead, VECTOR_BYTES, add_bias);
                    break;
                case INT16:
                    integer_panel<false>(quantised, pairs, block_rows, pair_panel, pairs, pairs_ahead, dequantise);
                    break;
                case INT8:
                    integer_panel<true>(quantised, pairs, block_rows, pair_panel, pairs, pairs_ahead, dequantise);
                    break;
            }
        }
    }
#pragma omp barrier
}

// Writes the product to `output` [rows][outputs].
static void project(const Matrix& matrix, const float* input, Int rows, float* output) {
    multiply(matrix, input, rows, [&](Int row, Int column, Floats low, Floats high) {
        float* results = output + row * matrix.outputs + column;
        at(results) = low;
        at(results + LANES) = high;
    });
}

// Adds the product to `output` [rows][outputs], as a residual connection does.
static void project_and_add(const Matrix& matrix, const float* input, Int rows, float* output) {
    multiply(matrix, input, rows, [&](Int row, Int column, Floats low, Floats high) {
        float* results = output + row * matrix.outputs + column;
        at(results) += low;
        at(results + LANES) += high;
    });
}
