// Products with packed weights.
#pragma once

#include "floats.h"
#include "integers.h"

constexpr int ROW_BLOCK = 128;  // input rows that stay in cache while the weights stream past

// This mirrors binding.py.
enum Storage : Int { FLOAT32, BFLOAT16, INT16, INT8 };
struct Matrix {
    const float* panels;  // PANEL outputs at a time, laid out as in linear.py
    const float *bias, *units;
    Int inputs, outputs;
    Storage storage;
};

// Called by every thread of a parallel region. `finish(row, column, low, high)` stores the results.
template <class Finish>
static void multiply(const Matrix& matrix, const float* input, Int rows, Finish finish) {
    const Int inputs = matrix.inputs, pairs = inputs / 2;
    const Int words = inputs * PANEL / (matrix.storage == FLOAT32 ? 1 : matrix.storage == INT8 ? 4 : 2);
    // Each thread rounds the rows for itself, which is cheaper than waiting for the others.
    static thread_local std::vector<Pair> integers;
    float units[ROW_BLOCK];
    for (Int first = 0; first < rows; first += ROW_BLOCK) {
        const Int count = std::min<Int>(ROW_BLOCK, rows - first);
        const float* a = input + first * inputs;
        if (matrix.storage >= INT16) {
            integers.resize(std::max<size_t>(integers.size(), count * pairs));
            for (Int row = 0; row < count; row++) units[row] = quantise_row(a + row * inputs, inputs, &integers[row * pairs]);
        }
#pragma omp for schedule(static) nowait
        for (Int column = 0; column < matrix.outputs; column += PANEL) {
            const float* b = matrix.panels + column / PANEL * words;
            const float* ahead = b + (count > TILE_ROWS ? words : 2048);
            auto store = [&](Int row, Floats low, Floats high) {
                if (matrix.bias) low += at(matrix.bias + column), high += at(matrix.bias + column + LANES);
                finish(first + row, column, low, high);
            };
            auto scale = [&](Int row, Floats low, Floats high) {
                store(row, low * units[row] * at(matrix.units + column), high * units[row] * at(matrix.units + column + LANES));
            };
            const Pair *whole = reinterpret_cast<const Pair*>(b), *next = reinterpret_cast<const Pair*>(ahead);
            switch (matrix.storage) {
                case FLOAT32: panel<false>(a, inputs, count, b, PANEL, inputs, ahead, 4 * PANEL, store); break;
                case BFLOAT16: panel<true>(a, inputs, count, b, LANES, inputs, ahead, 4 * LANES, store); break;
                case INT16: integer_panel<false>(integers.data(), pairs, count, whole, pairs, next, scale); break;
                case INT8: integer_panel<true>(integers.data(), pairs, count, whole, pairs, next, scale); break;
            }
        }
    }
#pragma omp barrier
}

static void project(const Matrix& matrix, const float* input, Int rows, float* output) {
    multiply(matrix, input, rows, [&](Int row, Int column, Floats low, Floats high) {
        float* to = output + row * matrix.outputs + column;
        at(to) = low, at(to + LANES) = high;
    });
}

static void project_and_add(const Matrix& matrix, const float* input, Int rows, float* output) {
    multiply(matrix, input, rows, [&](Int row, Int column, Floats low, Floats high) {
        float* to = output + row * matrix.outputs + column;
        at(to) += low, at(to + LANES) += high;
    });
}
