// Grouped-query attention over the paged KV cache, with a causal, tree or sliding-window mask.
//
// A row's result is the same to the last bit in a prompt, in any tree, in any batch and on any number of threads.
// So no sum is ever split: each runs over the positions in their order, and what is masked adds exactly 0.
#pragma once

#include <numeric>

#include "batch.h"
#include "floats.h"

// With this many tasks for each thread, the work is even enough as it is.
constexpr Int ENOUGH_TASKS_PER_THREAD = 4;
// A shorter context is not worth sharing out.
constexpr Int SHORTEST_SHARED_CONTEXT = 128;

// cap * tanh(scores / cap), or with a cap of 0 the scores as they are.
static inline Floats capped(Floats scores, float cap) {
    return cap ? cap - 2 * cap / (exponential(scores * (2 / cap)) + 1.f) : scores;
}

// ROWS rows of `weights` times one panel of the values, from `column` on, summed over the rows `begin` to `end`.
// `begin` starts a block.
template <int ROWS, class Value, class Finish>
static inline void value_tile(const float* weights, Int stride, Int first_query, const CachedHead<Value>& cached,
                              Int column, Int begin, Int end, Finish& finish) {
    Floats low_sums[ROWS] = {};
    Floats high_sums[ROWS] = {};
    weights += first_query * stride;
    for (Int block_start = begin; block_start < end; block_start += BLOCK_SIZE) {
        const Int block_end = std::min(block_start + BLOCK_SIZE, end);
        const Value* value = cached.value(block_start) + column;
        const Value* ahead = cached.value(block_end < end ? block_end : block_start) + column;
        for (Int row = block_start; row < block_end; row++) {
            prefetch(ahead);
            prefetch(ahead + LANES);
            const Floats low = at(value);
            const Floats high = at(value + LANES);
#pragma GCC unroll 16
            for (int query = 0; query < ROWS; query++) {
                const float weight = weights[query * stride + row];
                low_sums[query] += low * weight;
                high_sums[query] += high * weight;
            }
            value += cached.head_dim;
            ahead += cached.head_dim;
        }
    }
#pragma GCC unroll 16
    for (int query = 0; query < ROWS; query++) {
        finish(first_query + query, low_sums[query], high_sums[query]);
    }
}

// Calls the `value_tile` that was compiled for this number of rows.
template <int ROWS = TILE_ROWS, class... Arguments>
static inline void dispatch_value_tile(Int rows, Arguments&&... arguments) {
    if (rows == ROWS) {
        value_tile<ROWS>(arguments...);
    } else if constexpr (ROWS > 1) {
        dispatch_value_tile<ROWS - 1>(rows, arguments...);
    }
}

// Turns one row's scores for the columns `begin` to `end` into unnormalised weights, and returns their sum.
// `begin` and `end` are multiples of LANES.
static float scores_to_weights(float* scores, Int begin, Int end, const Pass& pass, const Row& row, Int window) {
    // A node's ancestors move to their positions, since the order of a sum changes its rounding.
    const Int first_node = tree_start(*row.segment);
    static thread_local std::vector<Int> scratch;
    const Int path_length = row.segment->tree_size ? row.position - first_node + 1 : 0;
    Int* path = reserve(scratch, path_length);
    for (Int depth = path_length - 1, node = row.column - first_node; depth >= 0; depth--) {
        path[depth] = node;
        node = parents_of(pass, *row.segment)[node];
    }
    for (Int depth = 0; depth < path_length; depth++) {
        scores[first_node + depth] = scores[first_node + path[depth]];
    }

    std::fill(scores + row.position + row.sees_ahead + 1, scores + end, MASKED);
    if (window) {
        std::fill(scores + begin, scores + std::max(begin, row.position - window + 1), MASKED);
    }
    const float weight_sum = unnormalised_softmax(scores + begin, end - begin).weight_sum;

    // And back to where their values lie.
    for (Int depth = path_length - 1; depth >= 0; depth--) {
        const float weight = scores[first_node + depth];
        scores[first_node + depth] = 0;
        scores[first_node + path[depth]] = weight;
    }
    return weight_sum;
}

// A chunk of rows, with the query heads that share one KV head. Those are folded into the rows of one product, as
// [rows][group], so that each key is read once for them all.
template <class Value>
struct AttentionTask {
    const Model& model;
    const Pass& pass;
    const Layer& layer;
    const Chunk chunk;
    const Row* const rows;
    const Int kv_head;
    const Int group;
    const Int queries;
    const CachedHead<Value> cached;
    Int begin = 0;  // no row of the chunk sees a column before this, which starts a block
    Int end;        // nor one from this on

    AttentionTask(const Model& model, const Pass& pass, const Batch& batch, Int layer_index, Int index)
        : model(model),
          pass(pass),
          layer(model.layers[layer_index]),
          chunk(batch.chunks[index / model.kv_heads]),
          rows(&batch.rows[chunk.first_row]),
          kv_head(index % model.kv_heads),
          group(model.heads / model.kv_heads),
          queries(chunk.rows * group),
          cached(model, pass, *rows->segment, layer_index, kv_head),
          end(rows[chunk.rows - 1].column + rows[chunk.rows - 1].sees_ahead + 1) {
        if (layer.window) {
            const Int lowest_position = std::min(rows->position, tree_start(*rows->segment));
            begin = std::max<Int>(0, lowest_position - layer.window + 1) / BLOCK_SIZE * BLOCK_SIZE;
        }
    }

    // Writes one of `parts` parts of `scores` [queries][stride], from the rotated queries in `qkv`.
    void score(const float* qkv, Int part, Int parts, float* scores, Int stride) const {
        const Int head_dim = model.head_dim;
        const float scale = 1.f / std::sqrt(float(model.score_divisor));
        const float cap = model.score_cap;
        static thread_local std::vector<float> scratch;
        float* gathered = reserve(scratch, queries * head_dim);
        for (Int row = 0; row < chunk.rows; row++) {
            const float* source = qkv + (chunk.first_row + row) * layer.qkv.outputs + kv_head * group * head_dim;
            std::copy_n(source, group * head_dim, gathered + row * group * head_dim);
        }

        // A panel of keys at a time. Meanwhile the next keys are prefetched, and the values for `mix`.
        const Int panels = divide_up(end - begin, PANEL);
        const Int part_end = begin + panels * (part + 1) / parts * PANEL;
        for (Int column = begin + panels * part / parts * PANEL; column < part_end; column += PANEL) {
            if (column + PANEL < part_end) {
                const Value* next_keys = cached.key(column + PANEL);
                for (Int i = 0; i < head_dim; i++) {
                    prefetch(next_keys + i * BLOCK_SIZE);
                    prefetch(next_keys + i * BLOCK_SIZE + LANES);
                }
            }
            auto store_scores = [&](Int query, Floats low, Floats high) {
                store(scores + query * stride + column, capped(low * scale, cap));
                store(scores + query * stride + column + LANES, capped(high * scale, cap));
            };
            constexpr Storage STORAGE = sizeof(Value) == sizeof(float) ? FLOAT32 : FLOAT16;
            const float* keys = reinterpret_cast<const float*>(cached.key(column));
            const float* ahead = reinterpret_cast<const float*>(cached.value(column));
            float_panel<STORAGE>(gathered, head_dim, queries, keys, BLOCK_SIZE * sizeof(Value) / sizeof(float),
                                 /* length */ head_dim, ahead, PANEL * sizeof(Value), store_scores);
        }
    }

    // Turns `scores` into weights, and writes the columns `first_column` to `end_column` of each query head's result
    // to `output` [rows][heads][head_dim]. The columns from `end` on hold stale values, and are not read.
    void mix(float* scores, Int stride, Int first_column, Int end_column, float* output) const {
        static thread_local std::vector<float> scratch;
        float* weight_sums = reserve(scratch, queries);
        for (Int query = 0; query < queries; query++) {
            weight_sums[query] = scores_to_weights(scores + query * stride, begin, round_up(end, LANES), pass,
                                                   rows[query / group], layer.window);
        }

        const Int tiles = divide_up(queries, TILE_ROWS);
        for (Int column = first_column; column < end_column; column += PANEL) {
            auto store_result = [&](Int query, Floats low, Floats high) {
                const Int head = (chunk.first_row + query / group) * model.heads + kv_head * group + query % group;
                store(output + head * model.head_dim + column, low / weight_sums[query]);
                store(output + head * model.head_dim + column + LANES, high / weight_sums[query]);
            };
            for (Int tile = 0; tile < tiles; tile++) {
                const Int first_query = queries * tile / tiles;
                const Int height = queries * (tile + 1) / tiles - first_query;
                dispatch_value_tile(height, scores, stride, first_query, cached, column, begin, end, store_result);
            }
        }
    }
};

// The attention of one pass. Every thread of a parallel region calls `run`, for each layer.
//
// With few rows there are too few tasks to go round, so each is shared out: its scores by positions, and then its
// results by columns. Flash-Decoding would share both by positions, but that changes the rounding.
class Attention {
  public:
    Attention(const Model& model, const Pass& pass, const Batch& batch, Int threads)
        : model(model),
          pass(pass),
          batch(batch),
          tasks(batch.chunks.size() * model.kv_heads),
          // A spare vector, as rows that are a power of two apart would share cache sets.
          stride(round_up(batch.longest, BLOCK_SIZE) + LANES),
          task_size(CHUNK_ROWS * model.heads / model.kv_heads * stride) {
        const bool uneven = tasks < ENOUGH_TASKS_PER_THREAD * threads && batch.longest >= SHORTEST_SHARED_CONTEXT;
        parts = uneven ? threads / std::gcd(tasks, threads) : 1;
    }

    // The floats that `run` needs for `shared_scores`.
    Int shared_scores_size() const {
        return parts > 1 ? tasks * task_size : 0;
    }

    // Reads the rotated queries in `qkv` [rows][qkv.outputs], and the cache, which has the new rows already.
    // Writes `output` [rows][heads][head_dim].
    template <class Value>
    void run(Int layer_index, const float* qkv, float* shared_scores, float* output) const {
        static thread_local std::vector<float> scratch;
        float* scores = reserve(scratch, task_size);
        if (parts == 1) {
#pragma omp for schedule(dynamic)
            for (Int index = 0; index < tasks; index++) {
                const AttentionTask<Value> task(model, pass, batch, layer_index, index);
                task.score(qkv, 0, 1, scores, stride);
                task.mix(scores, stride, 0, model.head_dim, output);
            }
            return;
        }

#pragma omp for schedule(static)
        for (Int share = 0; share < tasks * parts; share++) {
            const AttentionTask<Value> task(model, pass, batch, layer_index, share / parts);
            task.score(qkv, share % parts, parts, shared_scores + share / parts * task_size, stride);
        }
        const Int panels = model.head_dim / PANEL;
        const Int column_parts = std::min(parts, panels);
#pragma omp for schedule(static)
        for (Int share = 0; share < tasks * column_parts; share++) {
            const Int index = share / column_parts;
            const Int part = share % column_parts;
            const AttentionTask<Value> task(model, pass, batch, layer_index, index);
            // Each share works out the weights for itself, which is cheaper than waiting once more.
            std::copy_n(shared_scores + index * task_size, task.queries * stride, scores);
            const Int first_column = panels * part / column_parts * PANEL;
            const Int end_column = panels * (part + 1) / column_parts * PANEL;
            task.mix(scores, stride, first_column, end_column, output);
        }
    }

  private:
    const Model& model;
    const Pass& pass;
    const Batch& batch;
    const Int tasks;
    const Int stride;     // between the scores of one query and the next
    const Int task_size;  // room for the scores of any task
    Int parts;            // how many shares each task is cut into
};
