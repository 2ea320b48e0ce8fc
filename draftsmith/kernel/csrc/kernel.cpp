// The CPU kernel's entry points, whose arguments binding.py reads. The headers, from the bottom up:
//
//   vectors.h      vector types, activations, norms and softmax
//   structures.h   what Python hands over, with every memory layout
//   floats.h       the inner loops of products in float32
//   integers.h     the same in 16-bit integers
//   bytes.h        dot products of bytes, for each instruction set
//   groups.h       the inner loops of products with 8-bit and 4-bit weights that have a scale for each group
//   linear.h       products with packed, frozen weights
//   matmul.h       products of two changing matrices, for training
//   batch.h        where the rows of a ragged batch lie in the paged KV cache
//   attention.h    attention over the KV cache
//   delta_net.h    the recurrent layers of a hybrid
//   decoder.h      a forward pass through all layers
//   top_tokens.h   the likeliest tokens of a row of logits
//   draft.h        drafting with a head or a model made of such layers
//   scorer.h       the probability of each candidate, from all that is offered
//   lookup.h       the offers of n-gram lookup and of recycled logits
//   tree.h         one draft tree while it grows
//   networks.h     running a head or a model on the frontiers of the trees
//   trees.h        growing draft trees

#include "matmul.h"
#include "trees.h"

// The floats in a vector, which decide how Python packs weights.
extern "C" Int draftsmith_lanes() {
    return LANES;
}

// Whether products in integers are faster than those in floats.
extern "C" Int draftsmith_fast_integers() {
    return FAST_INTEGERS;
}

// Whether products with grouped weights are faster than those in floats, even for many rows.
extern "C" Int draftsmith_fast_groups() {
    return FAST_GROUPS;
}

// `output` = `left` @ `right`, or += with `add`. See `matmul`.
extern "C" void draftsmith_matmul(const Factor* left, const Factor* right, Int length, float* output, Int add,
                                  Pair* work, Int threads) {
#pragma omp parallel num_threads(threads)
    matmul(*left, *right, length, output, add, work);
}

// A linear layer, from `input` [rows][inputs] to `output` [rows][outputs].
extern "C" void draftsmith_linear(const Matrix* matrix, const float* input, Int rows, float* output, Int threads) {
#pragma omp parallel num_threads(threads)
    project(*matrix, input, rows, output);
}

// All the layers and the final norm. See `Pass`.
extern "C" void draftsmith_forward(const Model* model, const Pass* pass, Int threads) {
    forward(*model, *pass, threads);
}

// Writes positions to a head's cache, and computes no more than that takes. A row reads its state beside its token.
extern "C" void draftsmith_remember(const Draft* draft, Pass* pass, const Int* tokens, Int threads) {
    pass->side = embed(*draft, tokens, pass->rows);
    forward(*draft->model, *pass, threads, /* cache_only */ true);
}

// The draft trees of a batch. See `Growth`.
extern "C" void draftsmith_grow(const Growth* growth, Expand expand, Int threads) {
    TreeGrower(*growth, expand, threads).grow();
}

// `remember` for each sequence of `growth`. The arrays after `sizes` have the nodes of one tree after those of another.
extern "C" void draftsmith_recycle(const Growth* growth, const Int* sizes, const Int* tokens, const Int* parents,
                                   const bool* accepted, const Int* ids, const float* logprobs, Int count) {
    for (Int sequence = 0, at = 0; sequence < growth->sequences; at += sizes[sequence++]) {
        remember(*growth, sequence, tokens + at, parents + at, accepted + at, sizes[sequence], ids + at * count,
                 logprobs + at * count, count);
    }
}

// `top_logprobs` for each row of `logits` [rows][size].
extern "C" void draftsmith_top_logprobs(const float* logits, Int rows, Int size, Int count, Int* ids, float* logprobs,
                                        Int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows > 1)
    for (Int row = 0; row < rows; row++) {
        top_logprobs(logits + row * size, size, count, ids + row * count, logprobs + row * count);
    }
}
