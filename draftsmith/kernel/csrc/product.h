// The product of two float matrices that both change from call to call, as in training, in 16-bit integers.
#pragma once

#include "integers.h"

// A factor as `count` lines along the summed axis. One of the two strides is 1. This mirrors binding.py.
struct Factor {
    const float* values;
    Int count, line_stride, value_stride;
};

// Packs PANEL lines as `[pairs][PANEL]`, when each line is contiguous.
static void pack_lines(const Factor& factor, Int first, Int length, Pair* panel, float* units) {
    const Int pairs = (length + 1) / 2, count = std::min<Int>(PANEL, factor.count - first);
    static thread_local std::vector<Pair> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), PANEL * (pairs + 1)));
    Pair* lines = scratch.data();
    for (Int line = 0; line < count; line++)
        units[line] = quantise_row(factor.values + (first + line) * factor.line_stride, length, lines + line * (pairs + 1));
    for (Int k = 0; k < pairs; k++)
#pragma GCC unroll 32
        for (Int line = 0; line < PANEL; line++) panel[k * PANEL + line] = lines[line * (pairs + 1) + k];
}

// The same when the lines lie side by side. A strip of several panels is read at once, in long runs of memory.
constexpr Int STRIP = 128;
static void pack_strip(const Factor& factor, Int first, Int length, Pair* panels, float* units) {
    const Int pairs = (length + 1) / 2, count = std::min(STRIP, factor.count - first), width = round_up(count, PANEL);
    float squares[STRIP] = {}, scales[STRIP], spare[2][STRIP] = {};
    auto values = [&](Int k) -> const float* {
        const float* from = factor.values + k * factor.value_stride + first;
        for (Int i = 0; i < width; i += 16) __builtin_prefetch(from + 6 * factor.value_stride + i);
        if (k < length && count == width) return from;
        std::fill_n(spare[k % 2], width, 0.f);
        if (k < length) std::copy_n(from, count, spare[k % 2]);
        return spare[k % 2];
    };
    for (Int k = 0; k < length; k++) {
        const float* row = values(k);
        for (Int i = 0; i < width; i += LANES) at(squares + i) += at(row + i) * at(row + i);
    }
    for (Int i = 0; i < width; i++) scales[i] = 1 / (units[i] = unit_of(squares[i]));
    for (Int k = 0; k < pairs; k++) {
        const float *even = values(2 * k), *odd = values(2 * k + 1);
        for (Int i = 0; i < width; i += LANES)
            *reinterpret_cast<Bits*>(panels + (i / PANEL * pairs + k) * PANEL + i % PANEL) =
                (rounded(at(even + i) * at(scales + i)) & 0xffff) | rounded(at(odd + i) * at(scales + i)) << 16;
    }
}

// These are called by every thread of a parallel region, and do not wait for the others.
static void pack_panels(const Factor& factor, Int length, Pair* panels, float* units) {
    const Int pairs = (length + 1) / 2, step = factor.value_stride == 1 ? PANEL : STRIP;
#pragma omp for schedule(dynamic) nowait
    for (Int first = 0; first < factor.count; first += step)
        (factor.value_stride == 1 ? pack_lines : pack_strip)(factor, first, length, panels + first * pairs, units + first);
}

static void pack_rows(const Factor& factor, Int length, Pair* rows, float* units) {
#pragma omp for schedule(dynamic, 16) nowait
    for (Int row = 0; row < factor.count; row++)
        units[row] = quantise_row(factor.values + row * factor.line_stride, length, rows + row * ((length + 1) / 2));
}

// Sets or adds to `output`. `work` holds `length / 2 + 2` words for each line, the factors padded to whole panels.
static void product(const Factor& left, const Factor& right, Int length, float* output, bool add, Pair* work) {
    const Int pairs = (length + 1) / 2, rows = round_up(left.count, PANEL), columns = round_up(right.count, PANEL);
    Pair *a = work, *b = a + rows * pairs;
    float *row_units = reinterpret_cast<float*>(b + columns * pairs), *column_units = row_units + rows;
    (left.value_stride == 1 ? pack_rows : pack_panels)(left, length, a, row_units);
    pack_panels(right, length, b, column_units);
#pragma omp barrier
    // A block of the left factor stays in the second-level cache while the right one streams past.
    const Int block = std::clamp<Int>(40000 / pairs / (3 * PANEL), 1, 2) * 3 * PANEL, span = 16 * PANEL;
#pragma omp for schedule(dynamic) collapse(2)
    for (Int first = 0; first < left.count; first += block)
        for (Int start = 0; start < columns; start += span)
            for (Int column = start; column < std::min(columns, start + span); column += PANEL) {
                const Int count = std::min(block, left.count - first), width = std::min<Int>(PANEL, right.count - column);
                const Pair* panel = b + column * pairs;
                Int top = first;
                auto store = [&](Int i, Floats low, Floats high) {
                    float* to = output + (top + i) * right.count + column;
                    low = low * row_units[top + i] * at(column_units + column);
                    high = high * row_units[top + i] * at(column_units + column + LANES);
                    if (width == PANEL) {
                        at(to) = add ? at(to) + low : low, at(to + LANES) = add ? at(to + LANES) + high : high;
                    } else {
                        for (Int j = 0; j < width; j++) to[j] = (add ? to[j] : 0) + (j < LANES ? low[j] : high[j - LANES]);
                    }
                };
                if (left.value_stride == 1) {
                    integer_panel<false>(a + first * pairs, pairs, count, panel, pairs, panel + PANEL * pairs, store);
                } else {
                    for (; top < first + count; top += PANEL)
                        integer_panel<false, PANEL>(a + top * pairs, 1, std::min<Int>(PANEL, first + count - top), panel,
                                                    pairs, panel + PANEL * pairs, store);
                }
            }
}
