// The CPU kernel's entry points, which binding.py declares to ctypes. The headers, from the bottom up:
//
//   vectors.h      vector types, exp and softmax
//   structures.h   what Python hands over, with every memory layout
//   floats.h       the inner loops of products in float32
//   integers.h     the same in 16-bit integers
//   linear.h       products with packed, frozen weights
//   product.h      products of two changing matrices, for training
//   attention.h    attention over the KV cache
//   decoder.h      a forward pass through Llama-style layers
//   draft.h        drafting with a head made of such layers

#include "draft.h"
#include "product.h"

// The floats in a vector, which decide how Python packs weights.
extern "C" Int draftsmith_lanes() {
    return LANES;
}

// Whether products in integers are faster than those in floats.
extern "C" Int draftsmith_fast_integers() {
    return FAST_INTEGERS;
}

// `output` = `left` @ `right`, or += with `add`. See `product`.
extern "C" void draftsmith_product(const Factor* left, const Factor* right, Int length, float* output, Int add,
                                   Pair* work, Int threads) {
#pragma omp parallel num_threads(threads)
    product(*left, *right, length, output, add, work);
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

// Commits positions to a head's cache. See `remember`.
extern "C" void draftsmith_remember(const Draft* draft, float* states, const Int* tokens, Int start, Int rows,
                                    Int threads) {
    remember(*draft, states, tokens, start, rows, threads);
}

// One level of a draft tree: runs its `rows` nodes, and guesses their children. See `step` and `guess`.
// With no pending nodes, it guesses the children of the root, from the normed state `root` that `remember` left.
extern "C" void draftsmith_expand(const Draft* draft, const float* root, const Int* tokens, const Int* parents,
                                  Int length, Int pending, Int rows, Int top_k, float* guesses, Int threads) {
    if (pending == 0) {
        guess(*draft, root, rows, top_k, guesses, threads);
        return;
    }
    std::vector<float> normed(rows * draft->model->width);
    step(*draft, tokens, parents, length, pending, rows, normed.data(), threads);
    guess(*draft, normed.data(), rows, top_k, guesses, threads);
}
