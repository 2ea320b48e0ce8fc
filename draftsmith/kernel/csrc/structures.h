// What Python hands to the kernel. binding.py mirrors each structure field by field, so change both together.
// Python owns all the memory and checks all the sizes: the kernel checks nothing.
#pragma once

#include "vectors.h"

enum Storage : Int { FLOAT32, BFLOAT16, INT16, INT8, FLOAT16, GROUPED8, GROUPED4 };

// A frozen weight, packed by linear.py. It is a row of panels, each of PANEL outputs and laid out as:
//   FLOAT32       [inputs][PANEL]
//   FLOAT16       the same
//   BFLOAT16      [inputs][LANES][2]: a 32-bit word holds output `lane` in its low half, and `LANES + lane` in its high
//   INT16, INT8   [inputs / 2][PANEL][2]: the weights of two neighbouring inputs lie side by side
//   GROUPED8      for each group of 32 inputs: [PANEL] scales in float16, and then [8][PANEL][4] signed bytes
//   GROUPED4      the same with [8][LANES][4] bytes. Each has output `lane` in its low half, and `LANES + lane` in its
//                 high, both plus 8.
struct Matrix {
    const float* panels;
    const float* bias;    // [outputs], or null
    const float* scales;  // [outputs]: what the integer 1 is worth in INT16 and INT8, or null
    Int inputs;
    Int outputs;  // padded to whole panels
    Storage storage;
};

// One side of a product, as lines along the summed axis: the rows of the left side, or the columns of the right.
// Value k of line i is `values[i * line_stride + k * value_stride]`, and one of the two strides is 1.
struct Factor {
    const float* values;
    Int lines;
    Int line_stride;
    Int value_stride;
};

struct Layer {
    Matrix qkv;  // outputs: [heads + 2 * kv_heads][head_dim], which are the queries, the keys and the values
    Matrix out;
    Matrix gate_up;  // each panel holds LANES gate outputs, and then their up outputs
    Matrix down;
    const float* attention_norm;  // [width]
    const float* mlp_norm;        // [width]
    const float* query_norm;      // [head_dim], or null
    const float* key_norm;        // [head_dim], or null
    const float* side_norm;       // [width], or null. With it, `qkv` reads the pass's `side` and then the state.
    Int window;                   // the sliding window in positions, or 0
};

// `width`, `head_dim` and the width of the MLP are multiples of PANEL.
struct Model {
    const Layer* layers;
    const float* final_norm;  // [width]
    Int layer_count;
    Int width;
    Int heads;
    Int kv_heads;
    Int head_dim;
    double epsilon;  // of every RMSNorm
};

// The KV cache is a pool of pages of this many rows, which is a multiple of every PANEL.
constexpr Int PAGE_ROWS = 32;

// One sequence's rows in a pass.
//
// Attention is causal if `pending` is 0. Otherwise the sequence's last `pending` rows, which end with the new ones,
// are the nodes of a tree. A node sees all before the tree, and its own path in it.
struct Segment {
    Int first_row;     // in the pass
    Int rows;
    Int start;         // the first new row, counted in the sequence
    Int first_page;    // where the sequence's pages begin in `Pass::pages`
    Int first_parent;  // where its nodes begin in `Pass::parents`
    Int pending;
};

// A ragged batch.
struct Pass {
    const Segment* segments;  // [segment_count]
    const Int* pages;         // the page tables of all segments
    const Int* parents;       // of each node, counted in its own tree. A parent comes first, and -1 is none.
    Int segment_count;
    Int rows;           // of all segments
    float* hidden;      // [rows][width]: embeddings in, normed final states out
    const float* side;  // [rows][width]: the second input of a layer with `side_norm`, or null
    const float* cos;   // [position][head_dim], of which RoPE reads the first half
    const float* sin;   // the same
    float* keys;        // [layer_count][kv_heads][page_count][head_dim][PAGE_ROWS]: transposed
    float* values;      // [layer_count][kv_heads][page_count][PAGE_ROWS][head_dim]
    Int page_count;
    // [tap_count]: the states to copy out. Tap i is the input of layer i. Tap `layer_count` is the state after the
    // final norm, as in transformers, and `layer_count + 1` is the state before that norm.
    const Int* taps;
    Int tap_count;
    float* features;  // [rows][tap_count][width]: where they go
};

// A head that drafts from its own last state and the embedding of the next token.
struct Draft {
    const Model* model;
    const Matrix* output;   // from a normed state to the logits of the draft vocabulary
    const void* embedding;  // [target's vocabulary][width]
    Int narrow;             // whether `embedding` is bfloat16, and not float32
    Int vocabulary;         // the outputs of `output`, without its padding
    Int fed_back;           // the tap that a node hands to its children
};
