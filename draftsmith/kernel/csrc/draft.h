// Drafting with a head that reads its own last state beside the next token's embedding, as in the EAGLE-3 paper.
// In torch one such step is dozens of small operators, which cost more than its products.
#pragma once

#include "decoder.h"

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

// Each row reads the state that `inputs` [rows] points to, and beside it the embedding of its token.
static void load_inputs(const Draft& draft, Pass& pass, const float* const* inputs, const Int* tokens) {
    const Int width = draft.model->width;
    for (Int row = 0; row < pass.rows; row++) {
        std::copy_n(inputs[row], width, pass.hidden + row * width);
    }
    pass.side = embed(draft, tokens, pass.rows);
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
