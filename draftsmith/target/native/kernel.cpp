// Float32 decoder passes for Llama-family models on CPUs.
//
// Decoding is bound by reading the weights. Most checkpoints hold bfloat16 values, so this kernel keeps them in
// 16 bits and widens them in registers: half the traffic, and no rounding that torch's float32 path lacks.
// It uses the compiler's vector extensions, not the intrinsics of one instruction set.

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif
constexpr int PANEL = 2 * LANES;  // output columns that are stored together
constexpr int ROW_BLOCK = 128;    // input rows that stay in cache while the weights stream past

using Int = int64_t;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));

// These structures mirror those in binding.py.
struct Matrix {
    const float* panels;  // [outputs / PANEL][inputs][PANEL], or two bfloat16 columns to a word when `narrow`
    const float* bias;
    Int inputs, outputs, narrow;
};
struct Layer {
    Matrix qkv, out, gate_up, down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    const float* side_norm;  // with it, attention reads the pass's `side` before the state, as in EAGLE-3
    Int window;
};
struct Model {
    const Layer* layers;
    const float* final_norm;
    Int depth, width, heads, kv_heads, head_dim;
    double epsilon;
};
struct Pass {
    float* hidden;           // [sequences * rows][width]: embeddings in, normed final states out
    const float* side;       // [sequences * rows][width], or null
    const float *cos, *sin;  // [sequences * rows][head_dim]
    float* keys;             // [depth][slots][kv_heads][head_dim][capacity]
    float* values;           // [depth][slots][kv_heads][capacity][head_dim]
    const Int *starts, *positions;
    const uint8_t* ancestors;  // [rows][pending], or null for causal attention
    const Int* pending_positions;
    const Int* taps;
    float* features;  // [sequences * rows][tap_count][width]
    Int sequences, rows, first_slot, slots, capacity, pending, tap_count;
};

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

// Called by every thread of a parallel region. `finish(row, column, low, high)` stores the results.
template <class Finish>
static void multiply(const Matrix& matrix, const float* input, Int rows, Finish finish) {
    const Int inputs = matrix.inputs, stride = matrix.narrow ? LANES : PANEL;
    for (Int first = 0; first < rows; first += ROW_BLOCK) {
        const Int count = std::min<Int>(ROW_BLOCK, rows - first);
        const float* a = input + first * inputs;
#pragma omp for schedule(static) nowait
        for (Int column = 0; column < matrix.outputs; column += PANEL) {
            const float* b = matrix.panels + column / PANEL * inputs * stride;
            const float* ahead = b + (count > TILE_ROWS ? inputs * stride : 2048);
            auto store = [&](Int row, Floats low, Floats high) {
                if (matrix.bias) low += at(matrix.bias + column), high += at(matrix.bias + column + LANES);
                finish(first + row, column, low, high);
            };
            if (matrix.narrow) panel<true>(a, inputs, count, b, stride, inputs, ahead, 4 * stride, store);
            else panel<false>(a, inputs, count, b, stride, inputs, ahead, 4 * stride, store);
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

static inline float total(Floats vector) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

static void rms_norm(const float* input, const float* weight, Int size, float epsilon, float* output) {
    Floats squares = {};
    for (Int i = 0; i < size; i += LANES) squares += at(input + i) * at(input + i);
    const float scale = 1.f / std::sqrt(total(squares) / size + epsilon);
    for (Int i = 0; i < size; i += LANES) at(output + i) = at(input + i) * scale * at(weight + i);
}

static void rotate(float* head, const float* norm, const Model& model, const Pass& pass, Int row) {
    const Int half = model.head_dim / 2;
    const float *cos = pass.cos + row * model.head_dim, *sin = pass.sin + row * model.head_dim;
    if (norm) rms_norm(head, norm, model.head_dim, model.epsilon, head);
    for (Int i = 0; i < half; i += LANES) {
        const Floats first = at(head + i), second = at(head + half + i);
        at(head + i) = first * at(cos + i) - second * at(sin + i);
        at(head + half + i) = second * at(cos + i) + first * at(sin + i);
    }
}

// Turn scores into unnormalised weights in place, and return their sum.
static float softmax(float* scores, Int size) {
    Floats highest = at(scores), sum = {};
    for (Int i = LANES; i < size; i += LANES) highest = at(scores + i) > highest ? at(scores + i) : highest;
    float peak = highest[0];
    for (int lane = 1; lane < LANES; lane++) peak = std::max(peak, highest[lane]);
    for (Int i = 0; i < size; i += LANES) sum += at(scores + i) = exponential(at(scores + i) - peak);
    return total(sum);
}

static void hide(float* scores, Int size, const Pass& pass, Int sequence, Int row, Int window) {
    const Int start = pass.starts[sequence], position = pass.positions[sequence * pass.rows + row];
    const Int committed = pass.ancestors ? start + pass.rows - pass.pending : start + row + 1;
    std::fill(scores + start + row + 1, scores + size, -INFINITY);
    if (window) std::fill(scores, scores + std::clamp<Int>(position - window + 1, 0, committed), -INFINITY);
    for (Int node = 0; node <= start + row - committed; node++)
        if (!pass.ancestors[row * pass.pending + node] || (window && position - pass.pending_positions[node] >= window))
            scores[committed + node] = -INFINITY;
}

static Int cache_offset(const Model& model, const Pass& pass, Int layer, Int sequence, Int kv_head) {
    return ((layer * pass.slots + pass.first_slot + sequence) * model.kv_heads + kv_head) * pass.capacity * model.head_dim;
}

static void rotate_and_cache(const Model& model, const Pass& pass, Int index, float* qkv) {
    const Layer& layer = model.layers[index];
    const Int size = model.head_dim;
#pragma omp for schedule(static)
    for (Int row = 0; row < pass.sequences * pass.rows; row++) {
        float* queries = qkv + row * layer.qkv.outputs;
        for (Int head = 0; head < model.heads; head++) rotate(queries + head * size, layer.query_norm, model, pass, row);
        const Int sequence = row / pass.rows, place = pass.starts[sequence] + row % pass.rows;
        for (Int head = 0; head < model.kv_heads; head++) {
            float* key = queries + (model.heads + head) * size;
            rotate(key, layer.key_norm, model, pass, row);
            const Int offset = cache_offset(model, pass, index, sequence, head);
            float* column = pass.keys + offset + place;
            for (Int i = 0; i < size; i++) column[i * pass.capacity] = key[i];
            std::memcpy(pass.values + offset + place * size, key + model.kv_heads * size, 4 * size);
        }
    }
}

// The query heads that share a key head are folded into the rows, so each key is read once for all of them.
static void attend(const Model& model, const Pass& pass, Int index, const float* qkv, float* output) {
    const Layer& layer = model.layers[index];
    const Int size = model.head_dim, group = model.heads / model.kv_heads, chunk = 8;
    const Int chunks = (pass.rows + chunk - 1) / chunk;
    const float scale = 1.f / std::sqrt(float(size));
    static thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), chunk * group * (size + pass.capacity + LANES + 1)));
#pragma omp for schedule(dynamic)
    for (Int job = 0; job < pass.sequences * model.kv_heads * chunks; job++) {
        const Int sequence = job / chunks / model.kv_heads, head = job / chunks % model.kv_heads;
        const Int first = job % chunks * chunk, rows = std::min(chunk, pass.rows - first), count = rows * group;
        const Int seen = pass.starts[sequence] + first + rows, padded = round_up(seen, PANEL), stride = padded + LANES;
        const Int offset = cache_offset(model, pass, index, sequence, head), row = sequence * pass.rows + first;
        const float *keys = pass.keys + offset, *values = pass.values + offset;
        float *queries = scratch.data(), *scores = queries + count * size, *sums = scores + count * stride;
        for (Int i = 0; i < rows; i++)
            std::memcpy(queries + i * group * size, qkv + (row + i) * layer.qkv.outputs + head * group * size, 4 * group * size);
        for (Int column = 0; column < padded; column += PANEL) {
            for (Int i = 0; i < size && column + PANEL < padded; i++)
                for (Int lane : {PANEL, PANEL + LANES}) __builtin_prefetch(keys + i * pass.capacity + column + lane, 0, 2);
            panel<false>(queries, size, count, keys + column, pass.capacity, size, values + column * size, 4 * PANEL,
                         [&](Int i, Floats low, Floats high) {
                             at(scores + i * stride + column) = low * scale;
                             at(scores + i * stride + column + LANES) = high * scale;
                         });
        }
        for (Int i = 0; i < count; i++) {
            hide(scores + i * stride, padded, pass, sequence, first + i / group, layer.window);
            sums[i] = softmax(scores + i * stride, padded);
        }
        for (Int column = 0; column < size; column += PANEL)
            panel<false>(scores, stride, count, values + column, size, seen, values + column + LANES, 4 * size,
                         [&](Int i, Floats low, Floats high) {
                             float* to = output + ((row + i / group) * model.heads + head * group + i % group) * size + column;
                             at(to) = low / sums[i], at(to + LANES) = high / sums[i];
                         });
    }
}

static void tap_and_norm(const Model& model, const Pass& pass, Int tapped, const float* weight, float* output,
                         const float* side_norm = nullptr) {
    const Int width = model.width;
#pragma omp for schedule(static)
    for (Int row = 0; row < pass.sequences * pass.rows; row++) {
        const float* state = pass.hidden + row * width;
        for (Int tap = 0; tap < pass.tap_count; tap++)
            if (pass.taps[tap] == tapped) std::memcpy(pass.features + (row * pass.tap_count + tap) * width, state, 4 * width);
        if (side_norm) rms_norm(pass.side + row * width, side_norm, width, model.epsilon, output + 2 * row * width);
        rms_norm(state, weight, width, model.epsilon, output + (side_norm ? 2 * row + 1 : row) * width);
    }
}

extern "C" Int draftsmith_lanes() { return LANES; }

extern "C" void draftsmith_linear(const Matrix* matrix, const float* input, Int rows, float* output, Int threads) {
#pragma omp parallel num_threads(threads)
    project(*matrix, input, rows, output);
}

// `work` holds three buffers of `rows * widest` floats.
extern "C" void draftsmith_forward(const Model* model, const Pass* pass, float* work, Int widest, Int threads) {
    const Int rows = pass->sequences * pass->rows;
    float *normed = work, *projected = work + rows * widest, *mixed = work + 2 * rows * widest;
#pragma omp parallel num_threads(threads)
    {
        for (Int index = 0; index < model->depth; index++) {
            const Layer& layer = model->layers[index];
            tap_and_norm(*model, *pass, index, layer.attention_norm, normed, layer.side_norm);
            project(layer.qkv, normed, rows, projected);
            rotate_and_cache(*model, *pass, index, projected);
            attend(*model, *pass, index, projected, mixed);
            project_and_add(layer.out, mixed, rows, pass->hidden);
            tap_and_norm(*model, *pass, -1, layer.mlp_norm, normed);
            // Each panel holds LANES gate columns and the matching up columns.
            multiply(layer.gate_up, normed, rows, [&](Int row, Int column, Floats gate, Floats up) {
                at(projected + row * layer.down.inputs + column / 2) = gate / (1.f + exponential(-gate)) * up;
            });
            project_and_add(layer.down, projected, rows, pass->hidden);
        }
        // Tap `depth` is the state after the final norm, as in transformers, and `depth + 1` the one before it.
        tap_and_norm(*model, *pass, model->depth + 1, model->final_norm, pass->hidden);
        tap_and_norm(*model, *pass, model->depth, model->final_norm, normed);
    }
}
