// Drafting with a small model, or with a head that reads its own last state beside the next token's embedding, as in
// the EAGLE-3 paper. In torch one such step is dozens of small operators, which cost more than its products.
#pragma once

#include "decoder.h"
#include "top_tokens.h"

// The embeddings of `tokens` as [rows][width] floats, which last until this thread's next call.
static float* embed(const Draft& draft, const Int* tokens, Int rows) {
    const Embedding& table = draft.embedding;
    const Int width = draft.model->width;
    static thread_local std::vector<float> scratch;
    float* embeddings = reserve(scratch, rows * width);
    for (Int row = 0; row < rows; row++) {
        float* embedding = embeddings + row * width;
        // An id that it lacks is read as its last one, which can only spoil a draft.
        const Int offset = std::min(tokens[row], table.rows - 1) * width;
        const uint16_t* halves = static_cast<const uint16_t*>(table.values) + offset;
        if (table.storage == BFLOAT16) {
            // A bfloat16 is the upper half of a float32.
            for (Int i = 0; i < width; i++) {
                reinterpret_cast<uint32_t&>(embedding[i]) = uint32_t(halves[i]) << 16;
            }
        } else if (table.storage == FLOAT32) {
            std::copy_n(static_cast<const float*>(table.values) + offset, width, embedding);
        }
        for (Int i = 0; i < width; i += LANES) {
            const Floats values = table.storage == FLOAT16 ? at(halves + i) : at(embedding + i);
            store(embedding + i, values * float(table.scale));
        }
    }
    return embeddings;
}

// Runs the rows of `pass`. A head's are states beside `tokens`, and it writes what each hands to its children to
// `pass.features`. `ids` and `probabilities` [rows][count] receive the likeliest tokens after each of `rows`.
static void predict(const Draft& draft, Pass pass, const Int* tokens, const std::vector<Int>& rows, Int count, Int* ids,
                    float* probabilities, Int threads) {
    if (pass.hidden) {
        pass.side = embed(draft, tokens, pass.rows);
        pass.taps = &draft.fed_back;
        pass.tap_count = 1;
    } else {
        pass.hidden = embed(draft, tokens, pass.rows);
    }
    forward(*draft.model, pass, threads);

    const Int width = draft.model->width;
    const Int predicted = rows.size();
    for (Int index = 0; index < predicted; index++) {
        // Scaling a state scales its logits.
        std::transform(pass.hidden + rows[index] * width, pass.hidden + (rows[index] + 1) * width,
                       pass.hidden + index * width, [&](float value) { return value * float(draft.sharpness); });
    }
    static thread_local std::vector<float> scratch;
    float* logits = reserve(scratch, predicted * draft.output->outputs);
#pragma omp parallel num_threads(threads)
    {
        project(*draft.output, pass.hidden, predicted, logits);
#pragma omp for schedule(static)
        for (Int index = 0; index < predicted; index++) {
            const Int first = index * count;
            top_logprobs(logits + index * draft.output->outputs, draft.vocabulary, count, ids + first,
                         probabilities + first);
            for (Int at = first; at < first + count; at++) {
                ids[at] = draft.token_ids ? draft.token_ids[ids[at]] : ids[at];
                probabilities[at] = std::exp(probabilities[at]);
            }
        }
    }
}
