// A pass through Llama-style layers. States, attention and the cache are always float32.
#pragma once

#include <omp.h>

#include <numeric>

#include "linear.h"

constexpr Int QUERY_ROWS = 8;     // attention takes this many rows at a time
constexpr float HIDDEN = -1e30f;  // finite, so that a part of the keys may be hidden altogether

// These structures mirror those in binding.py.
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
    const float *cos, *sin;  // [position][head_dim]
    float* keys;             // [depth][slots][kv_heads][head_dim][capacity]
    float* values;           // [depth][slots][kv_heads][capacity][head_dim]
    const Int *starts, *positions;
    const uint8_t* ancestors;  // [rows][pending], or null for causal attention
    const Int* pending_positions;
    const Int* taps;
    float* features;  // [sequences * rows][tap_count][width]
    Int sequences, rows, first_slot, slots, capacity, pending, tap_count;
};

static void rms_norm(const float* input, const float* weight, Int size, float epsilon, float* output) {
    Floats squares = {};
    for (Int i = 0; i < size; i += LANES) squares += at(input + i) * at(input + i);
    const float scale = 1.f / std::sqrt(total(squares) / size + epsilon);
    for (Int i = 0; i < size; i += LANES) at(output + i) = at(input + i) * scale * at(weight + i);
}

static void rotate(float* head, const float* norm, const Model& model, const Pass& pass, Int row) {
    const Int half = model.head_dim / 2;
    const float *cos = pass.cos + pass.positions[row] * model.head_dim, *sin = pass.sin + pass.positions[row] * model.head_dim;
    if (norm) rms_norm(head, norm, model.head_dim, model.epsilon, head);
    for (Int i = 0; i < half; i += LANES) {
        const Floats first = at(head + i), second = at(head + half + i);
        at(head + i) = first * at(cos + i) - second * at(sin + i);
        at(head + half + i) = second * at(cos + i) + first * at(sin + i);
    }
}

static void hide(float* scores, Int size, const Pass& pass, Int sequence, Int row, Int window) {
    const Int start = pass.starts[sequence], position = pass.positions[sequence * pass.rows + row];
    const Int committed = pass.ancestors ? start + pass.rows - pass.pending : start + row + 1;
    std::fill(scores + start + row + 1, scores + size, HIDDEN);
    if (window) std::fill(scores, scores + std::clamp<Int>(position - window + 1, 0, committed), HIDDEN);
    for (Int node = 0; node <= start + row - committed; node++)
        if (!pass.ancestors[row * pass.pending + node] || (window && position - pass.pending_positions[node] >= window))
            scores[committed + node] = HIDDEN;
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

// With few rows there is too little work to go round, so a long context is cut into parts that even it out.
// Batches are left whole, so that a row of training data does not depend on its company.
static Int attention_parts(const Model& model, const Pass& pass, Int threads) {
    const Int jobs = pass.sequences * model.kv_heads * ((pass.rows + QUERY_ROWS - 1) / QUERY_ROWS);
    if (pass.slots > 1 || jobs >= 4 * threads) return 1;
    return std::clamp<Int>(pass.starts[0] / (2 * PANEL), 1, threads / std::gcd(jobs, threads));
}

// The query heads that share a key head are folded into the rows, so each key is read once for all of them.
// For each row, head and part, `partial` receives the weighted values, the highest score and the sum of the weights.
static void attend(const Model& model, const Pass& pass, Int index, const float* qkv, Int parts, float* partial) {
    const Layer& layer = model.layers[index];
    const Int size = model.head_dim, group = model.heads / model.kv_heads, chunks = (pass.rows + QUERY_ROWS - 1) / QUERY_ROWS;
    const float scale = 1.f / std::sqrt(float(size));
    static thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), QUERY_ROWS * group * (size + pass.capacity + LANES)));
#pragma omp for schedule(dynamic)
    for (Int task = 0; task < pass.sequences * model.kv_heads * chunks * parts; task++) {
        const Int job = task / parts, part = task % parts, sequence = job / chunks / model.kv_heads, head = job / chunks % model.kv_heads;
        const Int first = job % chunks * QUERY_ROWS, rows = std::min(QUERY_ROWS, pass.rows - first), count = rows * group;
        const Int seen = pass.starts[sequence] + first + rows, padded = round_up(seen, PANEL), stride = padded + LANES;
        const Int begin = padded / PANEL * part / parts * PANEL, end = padded / PANEL * (part + 1) / parts * PANEL;
        const Int offset = cache_offset(model, pass, index, sequence, head), row = sequence * pass.rows + first;
        const float *keys = pass.keys + offset, *values = pass.values + offset;
        float *queries = scratch.data(), *scores = queries + count * size;
        auto result = [&](Int i) { return partial + (((row + i / group) * model.heads + head * group + i % group) * parts + part) * (size + 2); };
        for (Int i = 0; i < rows; i++)
            std::memcpy(queries + i * group * size, qkv + (row + i) * layer.qkv.outputs + head * group * size, 4 * group * size);
        for (Int column = begin; column < end; column += PANEL) {
            for (Int i = 0; i < size && column + PANEL < end; i++)
                for (Int lane : {PANEL, PANEL + LANES}) __builtin_prefetch(keys + i * pass.capacity + column + lane, 0, 2);
            panel<false>(queries, size, count, keys + column, pass.capacity, size, values + column * size, 4 * PANEL,
                         [&](Int i, Floats low, Floats high) {
                             at(scores + i * stride + column) = low * scale;
                             at(scores + i * stride + column + LANES) = high * scale;
                         });
        }
        for (Int i = 0; i < count; i++) {
            hide(scores + i * stride, padded, pass, sequence, first + i / group, layer.window);
            std::tie(result(i)[size], result(i)[size + 1]) = softmax(scores + i * stride + begin, end - begin);
        }
        for (Int column = 0; column < size; column += PANEL) {
            const float* from = values + begin * size + column;
            panel<false>(scores + begin, stride, count, from, size, std::min(seen, end) - begin, from + LANES, 4 * size,
                         [&](Int i, Floats low, Floats high) { at(result(i) + column) = low, at(result(i) + column + LANES) = high; });
        }
    }
}

static void join_parts(const Model& model, Int rows, Int parts, float* partial, float* output) {
    const Int size = model.head_dim, stride = size + 2;
#pragma omp for schedule(static)
    for (Int head = 0; head < rows * model.heads; head++) {
        float *first = partial + head * parts * stride, *last = first + parts * stride, peak = HIDDEN, sum = 0;
        for (float* part = first; part < last; part += stride) peak = std::max(peak, part[size]);
        for (float* part = first; part < last; part += stride) sum += part[size + 1] * (part[size] = std::exp(part[size] - peak));
        for (Int i = 0; i < size; i += LANES) {
            Floats mixed = {};
            for (float* part = first; part < last; part += stride) mixed += at(part + i) * part[size];
            at(output + head * size + i) = mixed / sum;
        }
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

// With `keys_only`, the pass ends once the cache is written.
static void forward(const Model& model, const Pass& pass, Int threads, bool keys_only = false) {
    const Int rows = pass.sequences * pass.rows, parts = attention_parts(model, pass, threads);
    const Layer& first = model.layers[0];
    const Int area = rows * std::max({first.qkv.inputs, first.qkv.outputs, first.down.inputs});
    static thread_local std::vector<float> work;
    work.resize(std::max<size_t>(work.size(), 3 * area + rows * model.heads * parts * (model.head_dim + 2)));
    float *normed = work.data(), *projected = normed + area, *mixed = projected + area, *partial = mixed + area;
#pragma omp parallel num_threads(threads)
    {
        for (Int index = 0; index < model.depth; index++) {
            const Layer& layer = model.layers[index];
            tap_and_norm(model, pass, index, layer.attention_norm, normed, layer.side_norm);
            project(layer.qkv, normed, rows, projected);
            rotate_and_cache(model, pass, index, projected);
            if (keys_only && index + 1 == model.depth) break;
            attend(model, pass, index, projected, parts, partial);
            join_parts(model, rows, parts, partial, mixed);
            project_and_add(layer.out, mixed, rows, pass.hidden);
            tap_and_norm(model, pass, -1, layer.mlp_norm, normed);
            // Each panel holds LANES gate columns and the matching up columns.
            multiply(layer.gate_up, normed, rows, [&](Int row, Int column, Floats gate, Floats up) {
                at(projected + row * layer.down.inputs + column / 2) = gate / (1.f + exponential(-gate)) * up;
            });
            project_and_add(layer.down, projected, rows, pass.hidden);
        }
        // Tap `depth` is the state after the final norm, as in transformers, and `depth + 1` the one before it.
        tap_and_norm(model, pass, model.depth + 1, model.final_norm, pass.hidden);
        tap_and_norm(model, pass, model.depth, model.final_norm, normed);
    }
}
