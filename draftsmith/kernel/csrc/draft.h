// Drafting with a head that reads its own last state beside the next token's embedding, as in the EAGLE-3 paper.
// In torch one such step is dozens of small operators, which cost more than its products.
//
// The head's cache holds `length` committed positions, the last of which is the root of the tree. The `pending`
// nodes of the growing tree follow them.
#pragma once

#include "decoder.h"

// A long text goes through in chunks of this many rows, which bounds the scratch memory.
constexpr Int PREFILL_ROWS = 4 * ROW_BLOCK;

// The embeddings of `tokens` as [rows][width] floats, which last until this thread's next call.
static const float* embed(const Draft& draft, const Int* tokens, Int rows) {
    const Int width = draft.model->width;
    static thread_local std::vector<float> scratch;
    float* embeddings = reserve(scratch, rows * width);
    for (Int row = 0; row < rows; row++) {
        float* embedding = embeddings + row * width;
        const Int offset = tokens[row] * width;
        if (draft.narrow) {
            // A bfloat16 is the upper half of a float32.
            const uint16_t* halves = static_cast<const uint16_t*>(draft.embedding) + offset;
            for (Int i = 0; i < width; i++) {
                reinterpret_cast<uint32_t&>(embedding[i]) = uint32_t(halves[i]) << 16;
            }
        } else {
            std::copy_n(static_cast<const float*>(draft.embedding) + offset, width, embedding);
        }
    }
    return embeddings;
}

// A causal pass of `rows` rows, which are written to the cache from `*start` on.
static Pass causal_pass(const Draft& draft, float* states, const Int* tokens, const Int* start, const Int* positions,
                        Int rows) {
    Pass pass = {};
    pass.hidden = states;
    pass.side = embed(draft, tokens, rows);
    pass.cos = draft.cos;
    pass.sin = draft.sin;
    pass.keys = draft.keys;
    pass.values = draft.values;
    pass.starts = start;
    pass.positions = positions;
    pass.sequences = 1;
    pass.rows = rows;
    pass.slots = 1;
    pass.capacity = draft.capacity;
    return pass;
}

// Makes a pass save what its rows hand to their children, from row `first` of `draft.states` on.
static void save_states(Pass& pass, const Draft& draft, Int first) {
    pass.taps = &draft.fed_back;
    pass.tap_count = 1;
    pass.features = draft.states + first * draft.model->width;
}

// Commits `rows` positions from `start` on. Each has an input state in `states` [rows][width], and the token after it.
// All but the last need only keys and values. The last is the new root, and its row becomes its normed final state.
static void remember(const Draft& draft, float* states, const Int* tokens, Int start, Int rows, Int threads) {
    const Int width = draft.model->width;
    // Outside a tree, a position is also a cache row.
    std::vector<Int> positions(rows);
    std::iota(positions.begin(), positions.end(), start);

    const Int root = rows - 1;
    for (Int first = 0; first < root; first += PREFILL_ROWS) {
        const Int chunk_rows = std::min(PREFILL_ROWS, root - first);
        const Int* chunk_positions = &positions[first];
        const Pass pass =
            causal_pass(draft, states + first * width, tokens + first, chunk_positions, chunk_positions, chunk_rows);
        forward(*draft.model, pass, threads, /* cache_only */ true);
    }
    Pass pass = causal_pass(draft, states + root * width, tokens + root, &positions[root], &positions[root], 1);
    save_states(pass, draft, 0);
    forward(*draft.model, pass, threads);
}

// Runs the last `rows` of the `pending` nodes, and writes their normed final states to `normed` [rows][width].
// `tokens` is [rows]. `parents` is [pending]: a parent comes before its children, and -1 is the root.
static void step(const Draft& draft, const Int* tokens, const Int* parents, Int length, Int pending, Int rows,
                 float* normed, Int threads) {
    const Int width = draft.model->width;
    const Int first_node = pending - rows;
    const Int start = length + first_node;

    std::vector<Int> positions(pending);
    for (Int node = 0; node < pending; node++) {
        const Int parent = parents[node];
        positions[node] = parent < 0 ? length : positions[parent] + 1;
    }
    std::vector<uint8_t> ancestors(rows * pending);
    for (Int row = 0; row < rows; row++) {
        for (Int node = first_node + row; node >= 0; node = parents[node]) {
            ancestors[row * pending + node] = 1;
        }
        // A node starts from its parent's state. Node i has row i + 1 of `draft.states`, after the root's.
        const Int parent = parents[first_node + row];
        std::copy_n(draft.states + (parent + 1) * width, width, normed + row * width);
    }

    Pass pass = causal_pass(draft, normed, tokens, &start, &positions[first_node], rows);
    pass.ancestors = ancestors.data();
    pass.pending_positions = positions.data();
    pass.pending = pending;
    save_states(pass, draft, first_node + 1);
    forward(*draft.model, pass, threads);
}

// Finds the `top_k` largest of `size` weights, best first, by insertion. Few weights beat the last one kept.
static inline void select_top(const float* weights, Int size, Int top_k, float* top_ids, float* top_weights) {
    std::fill_n(top_weights, top_k, -1.f);  // below every weight
    for (Int id = 0; id < size; id++) {
        const float weight = weights[id];
        Int rank = top_k - 1;
        if (weight > top_weights[rank]) {
            for (; rank > 0 && weight > top_weights[rank - 1]; rank--) {
                top_weights[rank] = top_weights[rank - 1];
                top_ids[rank] = top_ids[rank - 1];
            }
            top_weights[rank] = weight;
            top_ids[rank] = id;
        }
    }
}

// Writes `guesses` [rows][2][top_k] for the states in `normed`: ids in the draft vocabulary, best first, and then
// their probabilities. The ids are floats too, which is exact up to 2^24.
static void guess(const Draft& draft, const float* normed, Int rows, Int top_k, float* guesses, Int threads) {
    const Int padded_vocabulary = draft.output->outputs;
    static thread_local std::vector<float> scratch;
    float* logits = reserve(scratch, rows * padded_vocabulary);
#pragma omp parallel num_threads(threads)
    {
        project(*draft.output, normed, rows, logits);
#pragma omp for schedule(static)
        for (Int row = 0; row < rows; row++) {
            float* weights = logits + row * padded_vocabulary;
            std::fill(weights + draft.vocabulary, weights + padded_vocabulary, MASKED);
            const float weight_sum = unnormalised_softmax(weights, padded_vocabulary).weight_sum;

            float* ids = guesses + 2 * row * top_k;
            float* probabilities = ids + top_k;
            select_top(weights, draft.vocabulary, top_k, ids, probabilities);
            for (Int rank = 0; rank < top_k; rank++) {
                probabilities[rank] /= weight_sum;
            }
        }
    }
}
