// An EAGLE-3 head, from tokens to guesses. In torch a step is dozens of small operators, which cost more than its products.
#pragma once

#include "decoder.h"

// This mirrors binding.py.
struct Draft {
    const Model* model;
    const Matrix* output;
    const void* embedding;  // [tokens][width], in bfloat16 when `narrow`
    const float *cos, *sin;
    float *keys, *values;
    float* states;  // what each node hands to its children: the root's first, then the pending nodes'
    Int narrow, capacity, vocabulary, fed_back;
};

// One sequence of `rows` rows, which are written to the cache from `*start` on.
static Pass pass_of(const Draft& draft, float* hidden, const Int* tokens, const Int* start, const Int* positions, Int rows) {
    const Int width = draft.model->width;
    static thread_local std::vector<float> side;
    side.resize(rows * width);
    for (Int row = 0; row < rows; row++)
        for (Int i = 0, from = tokens[row] * width; i < width; i++)
            reinterpret_cast<uint32_t&>(side[row * width + i]) =
                draft.narrow ? uint32_t(static_cast<const uint16_t*>(draft.embedding)[from + i]) << 16
                             : static_cast<const uint32_t*>(draft.embedding)[from + i];
    return {hidden, side.data(), draft.cos, draft.sin, draft.keys, draft.values, start, positions, nullptr, nullptr,
            &draft.fed_back, nullptr, 1, rows, 0, 1, draft.capacity, 0, 0};
}

// Takes in `rows` fused states. All but the last need only keys and values; the last becomes the root's normed state.
static void remember(const Draft& draft, float* fused, const Int* tokens, Int start, Int rows, Int threads) {
    std::vector<Int> positions(rows);
    std::iota(positions.begin(), positions.end(), start);
    for (Int first = 0; first < rows - 1; first += 4 * ROW_BLOCK) {
        const Int count = std::min<Int>(4 * ROW_BLOCK, rows - 1 - first), *from = &positions[first];
        forward(*draft.model, pass_of(draft, fused + first * draft.model->width, tokens + first, from, from, count), threads, true);
    }
    const Int* last = &positions[rows - 1];
    Pass pass = pass_of(draft, fused + (rows - 1) * draft.model->width, tokens + rows - 1, last, last, 1);
    pass.features = draft.states, pass.tap_count = 1;
    forward(*draft.model, pass, threads);
}

// For each row of `normed`, writes `count` places in the draft vocabulary, best first, and then their chances.
static void guess(const Draft& draft, const float* normed, Int rows, Int count, float* guesses, Int threads) {
    const Int size = draft.output->outputs;
    static thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), rows * size));
    float* logits = scratch.data();
#pragma omp parallel num_threads(threads)
    {
        project(*draft.output, normed, rows, logits);
#pragma omp for schedule(static)
        for (Int row = 0; row < rows; row++) {
            float *weights = logits + row * size, *places = guesses + 2 * row * count, *chances = places + count;
            std::fill(weights + draft.vocabulary, weights + size, HIDDEN);
            const float sum = softmax(weights, size).second;
            std::fill_n(chances, count, -1.f);
            for (Int token = 0; token < draft.vocabulary; token++) {
                if (!(weights[token] > chances[count - 1])) continue;
                Int rank = count - 1;
                for (; rank && weights[token] > chances[rank - 1]; rank--) chances[rank] = chances[rank - 1], places[rank] = places[rank - 1];
                chances[rank] = weights[token], places[rank] = token;
            }
            for (Int rank = 0; rank < count; rank++) chances[rank] /= sum;
        }
    }
}

// Steps the last `rows` of `pending` nodes after `length` positions. A parent of -1 is the root.
static void step(const Draft& draft, const Int* tokens, const Int* parents, Int length, Int pending, Int rows, float* normed,
                 Int threads) {
    const Int width = draft.model->width, first = pending - rows, start = length + first;
    std::vector<Int> positions(pending);
    std::vector<uint8_t> ancestors(rows * pending);
    for (Int node = 0; node < pending; node++) positions[node] = parents[node] < 0 ? length : positions[parents[node]] + 1;
    for (Int row = 0; row < rows; row++) {
        for (Int node = first + row; node >= 0; node = parents[node]) ancestors[row * pending + node] = 1;
        std::copy_n(draft.states + (parents[first + row] + 1) * width, width, normed + row * width);
    }
    Pass pass = pass_of(draft, normed, tokens, &start, &positions[first], rows);
    pass.ancestors = ancestors.data(), pass.pending_positions = positions.data(), pass.pending = pending;
    pass.features = draft.states + (first + 1) * width, pass.tap_count = 1;
    forward(*draft.model, pass, threads);
}
