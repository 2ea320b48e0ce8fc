// A forward pass through decoder layers like those of Llama, Gemma or Qwen3.5.
// States and attention are always float32. So is the cache, unless the weights are quantised.
//
// The whole pass is one parallel region. Each stage shares its work among the threads, and ends when all are done.
#pragma once

#include "attention.h"
#include "delta_net.h"
#include "linear.h"

constexpr Int NO_TAP = -1;

// Applies to one query or key head, in place, its norm if it has one, and RoPE. As in transformers, RoPE pairs each
// value of the first half of what it turns with one of the second half. `angles` is where they begin in the tables.
static void norm_and_rotate(float* head, const float* norm, const Model& model, const Pass& pass, Int angles) {
    const Int half = model.rotary_dim / 2;
    const float* cos = pass.cos + angles;
    const float* sin = pass.sin + angles;
    if (norm) {
        rms_norm(head, norm, model.head_dim, model.epsilon, head);
    }
    Int i = 0;
    for (; i + LANES <= half; i += LANES) {
        const Floats first = at(head + i);
        const Floats second = at(head + half + i);
        store(head + i, first * at(cos + i) - second * at(sin + i));
        store(head + half + i, second * at(cos + i) + first * at(sin + i));
    }
    for (; i < half; i++) {
        const float first = head[i];
        head[i] = first * cos[i] - head[half + i] * sin[i];
        head[half + i] = head[half + i] * cos[i] + first * sin[i];
    }
}

// Rotates the queries and keys in `qkv` [rows][qkv.outputs], and writes keys and values to the cache.
template <class Value>
static void rotate_and_cache(const Model& model, const Pass& pass, const Batch& batch, Int layer_index, float* qkv) {
    const Layer& layer = model.layers[layer_index];
    const Int head_dim = model.head_dim;
#pragma omp for schedule(static)
    for (Int index = 0; index < pass.rows; index++) {
        const Row& row = batch.rows[index];
        const Int position = pass.positions ? pass.positions[index] : row.position;
        const Int angles = (layer.rope_table * pass.rope_positions + position) * model.rotary_dim;
        float* queries = qkv + index * layer.qkv.outputs;
        for (Int head = 0; head < model.heads; head++) {
            norm_and_rotate(queries + head * head_dim, layer.query_norm, model, pass, angles);
        }

        for (Int kv_head = 0; kv_head < model.kv_heads; kv_head++) {
            float* key = queries + (model.heads + kv_head) * head_dim;
            const float* value = key + model.kv_heads * head_dim;
            norm_and_rotate(key, layer.key_norm, model, pass, angles);

            const CachedHead<Value> cached(model, pass, *row.segment, layer_index, kv_head);
            Value* cached_key = cached.key(row.column);
            for (Int i = 0; i < head_dim; i += LANES) {
                store(cached.value(row.column) + i, at(value + i));
                alignas(float) Value channels[LANES];
                store(channels, at(key + i));
                for (Int lane = 0; lane < LANES; lane++) {
                    cached_key[(i + lane) * BLOCK_SIZE] = channels[lane];
                }
            }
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

// Scales `attended` [rows][heads * head_dim] by the gates that follow the values in `qkv`.
static void gate_attention(const Model& model, const Layer& layer, const float* qkv, Int rows, float* attended) {
    const Int size = model.heads * model.head_dim;
#pragma omp for schedule(static)
    for (Int row = 0; row < rows; row++) {
        const float* gates = qkv + row * layer.qkv.outputs + size + 2 * model.kv_heads * model.head_dim;
        for (Int i = 0; i < size; i += LANES) {
            store(attended + row * size + i, at(attended + row * size + i) * sigmoid(at(gates + i)));
        }
    }
}

// Writes activation(gate) * up to `output` [rows][MLP width]. Each panel gives one vector of it.
static void project_gated(const Model& model, const Layer& layer, const float* input, Int rows, float* output) {
    multiply(layer.gate_up, input, rows, [&](Int row, Int column, Floats gate, Floats up) {
        store(output + row * layer.down.inputs + column / 2, (model.gelu ? gelu(gate) : silu(gate)) * up);
    });
}

// Adds a product to the states. With a `norm` it is normed first, in `spare` [rows][width].
static void add_to_states(const Model& model, const Pass& pass, const Matrix& matrix, const float* input,
                          const float* norm, float* spare) {
    if (!norm) {
        project_and_add(matrix, input, pass.rows, pass.hidden);
        return;
    }
    project(matrix, input, pass.rows, spare);
#pragma omp for schedule(static)
    for (Int row = 0; row < pass.rows; row++) {
        float* update = spare + row * model.width;
        rms_norm(update, norm, model.width, model.epsilon, update);
        for (Int i = 0; i < model.width; i += LANES) {
            add_to(pass.hidden + row * model.width + i, at(update + i));
        }
    }
}

// With `cache_only`, the last layer stops once its keys and values are written, and the states mean nothing.
static void forward(const Model& model, const Pass& pass, Int threads, bool cache_only = false) {
    const Int rows = pass.rows;
    const Batch batch(pass);
    const Attention attention(model, pass, batch, threads);
    const auto cache = model.half_cache ? rotate_and_cache<uint16_t> : rotate_and_cache<float>;
    const auto attend = model.half_cache ? &Attention::run<uint16_t> : &Attention::run<float>;

    // Three buffers, each with room for the widest rows of any stage.
    Int widest = 0;
    for (const Layer* layer = model.layers; layer < model.layers + model.layer_count; layer++) {
        widest = std::max({widest, layer->qkv.inputs, layer->qkv.outputs, layer->down.inputs});
    }
    const Int buffer_size = rows * widest;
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
            if (layer.delta_net.convolution) {
                DeltaNetLayer(model, pass, layer).run(batch, projected, attended);
            } else {
                cache(model, pass, batch, index, projected);
                if (cache_only && index + 1 == model.layer_count) {
                    break;
                }
                (attention.*attend)(index, projected, shared_scores, attended);
                if (model.gated_attention) {
                    gate_attention(model, layer, projected, rows, attended);
                }
            }
            add_to_states(model, pass, layer.out, attended, layer.attention_output_norm, normed);

            tap_and_norm(model, pass, NO_TAP, layer.mlp_norm, normed);
            project_gated(model, layer, normed, rows, projected);
            add_to_states(model, pass, layer.down, projected, layer.mlp_output_norm, normed);
        }
        const Int tap_before_norm = model.layer_count + 1;
        const Int tap_after_norm = model.layer_count;
        tap_and_norm(model, pass, tap_before_norm, model.final_norm, pass.hidden);
        tap_and_norm(model, pass, tap_after_norm, model.final_norm, normed);  // for the tap alone
    }
}
