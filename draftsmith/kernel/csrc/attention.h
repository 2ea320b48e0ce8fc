// Grouped-query attention over the KV cache, with a causal, tree or sliding-window mask.
//
// With few rows there is too little work to go round, so a long context is cut into splits, as in Flash-Decoding.
// `attend` gives each split an unnormalised result, and `merge_splits` combines them. Every thread of a parallel
// region calls both.
#pragma once

#include <numeric>

#include "floats.h"
#include "structures.h"

// A task takes a chunk of up to this many rows of one sequence.
constexpr Int CHUNK_ROWS = 8;
// With this many tasks for each thread, the work is even enough without splits.
constexpr Int ENOUGH_TASKS_PER_THREAD = 4;
constexpr Int SHORTEST_SPLIT = 2 * PANEL;

// A split's result for one query head is `head_dim` weighted values, followed by these.
enum SplitTotal : Int { MAX_SCORE, WEIGHT_SUM, SPLIT_TOTALS };

// Where one head's keys start in `pass.keys`, and its values in `pass.values`.
static Int cache_offset(const Model& model, const Pass& pass, Int layer_index, Int sequence, Int kv_head) {
    const Int slot = pass.first_slot + sequence;
    const Int head_index = (layer_index * pass.slots + slot) * model.kv_heads + kv_head;
    return head_index * pass.capacity * model.head_dim;
}

static Int count_splits(const Model& model, const Pass& pass, Int threads) {
    // Splitting changes the rounding. A batch is never split, so that a sequence's results do not depend on how many
    // others run beside it.
    const Int tasks = pass.sequences * model.kv_heads * divide_up(pass.rows, CHUNK_ROWS);
    if (pass.slots > 1 || tasks >= ENOUGH_TASKS_PER_THREAD * threads) {
        return 1;
    }
    const Int splits_for_even_shares = threads / std::gcd(tasks, threads);
    return std::clamp<Int>(pass.starts[0] / SHORTEST_SPLIT, 1, splits_for_even_shares);
}

// Masks what one row of a sequence may not see, among its scores for the first `size` cache rows.
static void apply_mask(float* scores, Int size, const Pass& pass, Int sequence, Int row, Int window) {
    const Int start = pass.starts[sequence];
    const Int position = pass.positions[sequence * pass.rows + row];
    const Int causal_end = start + row + 1;
    std::fill(scores + causal_end, scores + size, MASKED);

    // Before the tree, if there is one, a cache row's index is its position.
    const Int tree_start = pass.ancestors ? start + pass.rows - pass.pending : causal_end;
    if (window) {
        const Int window_start = std::clamp<Int>(position - window + 1, 0, tree_start);
        std::fill(scores, scores + window_start, MASKED);
    }
    for (Int node = 0; node < causal_end - tree_start; node++) {
        const bool on_path = pass.ancestors[row * pass.pending + node];
        if (!on_path || (window && position - pass.pending_positions[node] >= window)) {
            scores[tree_start + node] = MASKED;
        }
    }
}

// Reads the rotated queries in `qkv` [sequences * rows][qkv.outputs], and the cache, which has the new rows already.
// Writes `split_results` [sequences * rows][heads][splits][head_dim + SPLIT_TOTALS].
//
// The query heads that share a KV head are folded into the rows of one product, so each key is read once for them all.
static void attend(const Model& model, const Pass& pass, Int layer_index, const float* qkv, Int splits,
                   float* split_results) {
    const Layer& layer = model.layers[layer_index];
    const Int head_dim = model.head_dim;
    const Int group = model.heads / model.kv_heads;
    const Int chunks = divide_up(pass.rows, CHUNK_ROWS);
    const float scale = 1.f / std::sqrt(float(head_dim));
    static thread_local std::vector<float> scratch;
    float* queries = reserve(scratch, CHUNK_ROWS * group * (head_dim + pass.capacity + LANES));

#pragma omp for schedule(dynamic)
    for (Int task = 0; task < pass.sequences * model.kv_heads * chunks * splits; task++) {
        // The tasks are numbered as [sequences][kv_heads][chunks][splits].
        const Int split = task % splits;
        const Int chunk = task / splits % chunks;
        const Int kv_head = task / splits / chunks % model.kv_heads;
        const Int sequence = task / splits / chunks / model.kv_heads;

        const Int first_row = chunk * CHUNK_ROWS;  // within the sequence
        const Int first_pass_row = sequence * pass.rows + first_row;
        const Int rows = std::min(CHUNK_ROWS, pass.rows - first_row);
        const Int query_count = rows * group;

        // The chunk's last row sees `context` cache rows. This split takes whole panels of them, from `begin` to `end`.
        const Int context = pass.starts[sequence] + first_row + rows;
        const Int panels = divide_up(context, PANEL);
        const Int begin = panels * split / splits * PANEL;
        const Int end = panels * (split + 1) / splits * PANEL;

        const Int offset = cache_offset(model, pass, layer_index, sequence, kv_head);
        const float* keys = pass.keys + offset;      // [head_dim][capacity]
        const float* values = pass.values + offset;  // [capacity][head_dim]
        // A spare vector, as rows that are a power of two apart would share cache sets.
        const Int score_stride = panels * PANEL + LANES;
        float* scores = queries + query_count * head_dim;  // [query_count][score_stride]
        auto result_of = [&](Int query) {
            const Int row = first_pass_row + query / group;
            const Int head = kv_head * group + query % group;
            return split_results + ((row * model.heads + head) * splits + split) * (head_dim + SPLIT_TOTALS);
        };

        // 1. Gather the queries as [rows][group][head_dim].
        for (Int row = 0; row < rows; row++) {
            const float* group_queries = qkv + (first_pass_row + row) * layer.qkv.outputs + kv_head * group * head_dim;
            std::memcpy(queries + row * group * head_dim, group_queries, group * head_dim * sizeof(float));
        }

        // 2. Score the keys, a panel at a time. Meanwhile, prefetch the next keys, and the values for step 4.
        for (Int column = begin; column < end; column += PANEL) {
            if (column + PANEL < end) {
                for (Int i = 0; i < head_dim; i++) {
                    const float* next_keys = keys + i * pass.capacity + column + PANEL;
                    prefetch(next_keys);
                    prefetch(next_keys + LANES);
                }
            }
            auto store_scores = [&](Int query, Floats low, Floats high) {
                float* panel_scores = scores + query * score_stride + column;
                at(panel_scores) = low * scale;
                at(panel_scores + LANES) = high * scale;
            };
            float_panel<false>(queries, head_dim, query_count, keys + column, pass.capacity, /* length */ head_dim,
                               /* ahead */ values + column * head_dim, PANEL * sizeof(float), store_scores);
        }

        // 3. Turn the scores into weights.
        for (Int query = 0; query < query_count; query++) {
            float* query_scores = scores + query * score_stride;
            apply_mask(query_scores, panels * PANEL, pass, sequence, first_row + query / group, layer.window);
            const SoftmaxTotals totals = unnormalised_softmax(query_scores + begin, end - begin);
            float* result = result_of(query);
            result[head_dim + MAX_SCORE] = totals.max_score;
            result[head_dim + WEIGHT_SUM] = totals.weight_sum;
        }

        // 4. Sum the values by those weights. The cache rows past the context hold stale values, and are not read.
        const Int length = std::min(context, end) - begin;
        for (Int column = 0; column < head_dim; column += PANEL) {
            auto store_values = [&](Int query, Floats low, Floats high) {
                float* result = result_of(query) + column;
                at(result) = low;
                at(result + LANES) = high;
            };
            const float* panel = values + begin * head_dim + column;
            float_panel<false>(scores + begin, score_stride, query_count, panel, head_dim, length,
                               /* ahead */ panel + LANES, head_dim * sizeof(float), store_values);
        }
    }
}

// Brings the splits of each head to one maximum, sums and normalises them. `output` is [rows][heads][head_dim].
static void merge_splits(const Model& model, Int rows, Int splits, float* split_results, float* output) {
    const Int head_dim = model.head_dim;
    const Int stride = head_dim + SPLIT_TOTALS;
#pragma omp for schedule(static)
    for (Int head = 0; head < rows * model.heads; head++) {
        float* begin = split_results + head * splits * stride;
        float* end = begin + splits * stride;

        float max_score = MASKED;
        for (float* split = begin; split < end; split += stride) {
            max_score = std::max(max_score, split[head_dim + MAX_SCORE]);
        }
        // From here on, the place of a split's maximum holds the factor that corrects its weights.
        const Int correction = head_dim + MAX_SCORE;
        float weight_sum = 0;
        for (float* split = begin; split < end; split += stride) {
            split[correction] = std::exp(split[head_dim + MAX_SCORE] - max_score);
            weight_sum += split[head_dim + WEIGHT_SUM] * split[correction];
        }
        for (Int i = 0; i < head_dim; i += LANES) {
            Floats weighted = {};
            for (float* split = begin; split < end; split += stride) {
                weighted += at(split + i) * split[correction];
            }
            at(output + head * head_dim + i) = weighted / weight_sum;
        }
    }
}
