// A forward pass through Llama-style layers. States, attention and the cache are always float32.
//
// The whole pass is one parallel region. Each stage shares its work among the threads, and ends when all are done.
#pragma once

#include "attention.h"
#include "linear.h"

constexpr Int NO_TAP = -1;

// `output` may be `input`.
static void rms_norm(const float* input, const float* weight, Int size, float epsilon, float* output) {
    Floats squares = {};
    for (Int i = 0; i < size; i += LANES) {
        squares += at(input + i) * at(input + i);
    }
    const float scale = 1.f / std::sqrt(sum_lanes(squares) / size + epsilon);
    for (Int i = 0; i < size; i += LANES) {
        at(output + i) = at(input + i) * scale * at(weight + i);
    }
}

// Applies to one query or key head, in place, its norm if it has one, and RoPE. As in transformers, RoPE pairs each
// value of the head's first half with one of its second half.
static void norm_and_rotate(float* head, const float* norm, const Model& model, const Pass& pass, Int position) {
    const Int half = model.head_dim / 2;
    const float* cos = pass.cos + position * model.head_dim;
    const float* sin = pass.sin + position * model.head_dim;
    if (norm) {
        rms_norm(head, norm, model.head_dim, model.epsilon, head);
    }
    for (Int i = 0; i < half; i += LANES) {
        const Floats first = at(head + i);
        const Floats second = at(head + half + i);
        at(head + i) = first * at(cos + i) - second * at(sin + i);
        at(head + half + i) = second * at(cos + i) + first * at(sin + i);
    }
}

// Rotates the queries and keys in `qkv` [rows][qkv.outputs], and writes keys and values to the cache.
static void rotate_and_cache(const Model& model, const Pass& pass, const Batch& batch, Int layer_index, float* qkv) {
    const Layer& layer = model.layers[layer_index];
    const Int head_dim = model.head_dim;
#pragma omp for schedule(static)
    for (Int index = 0; index < pass.rows; index++) {
        const Row& row = batch.rows[index];
        float* queries = qkv + index * layer.qkv.outputs;
        for (Int head = 0; head < model.heads; head++) {
            norm_and_rotate(queries + head * head_dim, layer.query_norm, model, pass, row.position);
        }

        for (Int kv_head = 0; kv_head < model.kv_heads; kv_head++) {
            float* key = queries + (model.heads + kv_head) * head_dim;
            const float* value = key + model.kv_heads * head_dim;
            norm_and_rotate(key, layer.key_norm, model, pass, row.position);

            const CachedHead cached(model, pass, *row.segment, layer_index, kv_head);
            float* cached_key = cached.key(row.cache_row);
            for (Int i = 0; i < head_dim; i++) {
                cached_key[i * PAGE_ROWS] = key[i];
            }
            std::memcpy(cached.value(row.cache_row), value, head_dim * sizeof(float));
        }
    }
}

// Copies the states to the features if the pass asks for `tap`, and norms them into `output` [rows][width].
// With `side_norm`, `output` is [rows][2][width]: the normed side input, and then the normed state.
static void tap_and_norm(const Model& model, const Pass& pass, Int tap, const float* norm, float* output,
                         const float* side_norm = nullptr) {
    const Int width = model.width;
#pragma omp for schedule(static)
    for (Int row = 0; row < pass.rows; row++) {
        const float* state = pass.hidden + row * width;
        for (Int i = 0; i < pass.tap_count; i++) {
            if (pass.taps[i] == tap) {
                std::memcpy(pass.features + (row * pass.tap_count + i) * width, state, width * sizeof(float));
            }
        }
        float* normed = output + row * width;
        if (side_norm) {
            float* normed_side = output + 2 * row * width;
            rms_norm(pass.side + row * width, side_norm, width, model.epsilon, normed_side);
            normed = normed_side + width;
        }
        rms_norm(state, norm, width, model.epsilon, normed);
    }
}

// Writes SwiGLU's silu(gate) * up to `output` [rows][MLP width]. Each panel gives one vector of it.
static void project_swiglu(const Layer& layer, const float* input, Int rows, float* output) {
    multiply(layer.gate_up, input, rows, [&](Int row, Int column, Floats gate, Floats up) {
        const Floats silu = gate / (1.f + exponential(-gate));
        at(output + row * layer.down.inputs + column / 2) = silu * up;
    });
}

// With `cache_only`, the last layer stops once its keys and values are written, and the states mean nothing.
static void forward(const Model& model, const Pass& pass, Int threads, bool cache_only = false) {
    const Int rows = pass.rows;
    const Batch batch(pass);
    const Attention attention(model, pass, batch, threads);

    // Three buffers, each with room for the widest rows of any stage. Only the first layer may have a side input.
    const Layer& first = model.layers[0];
    const Int buffer_size = rows * std::max({first.qkv.inputs, first.qkv.outputs, first.down.inputs});
    static thread_local std::vector<float> scratch;
    float* normed = reserve(scratch, 3 * buffer_size + attention.shared_scores_size());
    float* projected = normed + buffer_size;
    float* attended = projected + buffer_size;
    float* shared_scores = attended + buffer_size;

#pragma omp parallel num_threads(threads)
    {
        for (Int index = 0; index < model.layer_count; index++) {
            const Layer& layer = model.layers[index];
            tap_and_norm(model, pass, index, layer.attention_norm, normed, layer.side_norm);
            project(layer.qkv, normed, rows, projected);
            rotate_and_cache(model, pass, batch, index, projected);
            if (cache_only && index + 1 == model.layer_count) {
                break;
            }
            attention.run(index, projected, shared_scores, attended);
            project_and_add(layer.out, attended, rows, pass.hidden);

            tap_and_norm(model, pass, NO_TAP, layer.mlp_norm, normed);
            project_swiglu(layer, normed, rows, projected);
            project_and_add(layer.down, projected, rows, pass.hidden);
        }
        const Int tap_before_norm = model.layer_count + 1;
        const Int tap_after_norm = model.layer_count;
        tap_and_norm(model, pass, tap_before_norm, model.final_norm, pass.hidden);
        tap_and_norm(model, pass, tap_after_norm, model.final_norm, normed);  // for the tap alone
    }
}
