// The CPU kernel's entry points.

#include "draft.h"
#include "product.h"

extern "C" Int draftsmith_lanes() { return LANES; }

extern "C" Int draftsmith_fast_integers() { return FAST_INTEGERS; }

extern "C" void draftsmith_product(const Factor* left, const Factor* right, Int length, float* output, Int add, Pair* work,
                                   Int threads) {
#pragma omp parallel num_threads(threads)
    product(*left, *right, length, output, add, work);
}

extern "C" void draftsmith_linear(const Matrix* matrix, const float* input, Int rows, float* output, Int threads) {
#pragma omp parallel num_threads(threads)
    project(*matrix, input, rows, output);
}

extern "C" void draftsmith_forward(const Model* model, const Pass* pass, Int threads) { forward(*model, *pass, threads); }

extern "C" void draftsmith_remember(const Draft* draft, float* fused, const Int* tokens, Int start, Int rows, Int threads) {
    remember(*draft, fused, tokens, start, rows, threads);
}

// With no pending nodes, `root` is the one normed state to guess from.
extern "C" void draftsmith_expand(const Draft* draft, const float* root, const Int* tokens, const Int* parents, Int length,
                                  Int pending, Int rows, Int count, float* guesses, Int threads) {
    std::vector<float> normed(pending ? rows * draft->model->width : 0);
    if (pending) step(*draft, tokens, parents, length, pending, rows, normed.data(), threads);
    guess(*draft, pending ? normed.data() : root, rows, count, guesses, threads);
}
