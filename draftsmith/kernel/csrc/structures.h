// What Python hands to the kernel. binding.py mirrors each structure field by field, so change both together.
// Python owns all the memory and checks all the sizes: the kernel checks nothing.
#pragma once

#include "vectors.h"

enum Storage : Int { FLOAT32, BFLOAT16, INT16, INT8 };

// A frozen weight, packed by linear.py. It is a row of panels, each of PANEL outputs and laid out as:
//   FLOAT32       [inputs][PANEL]
//   BFLOAT16      [inputs][LANES][2]: a 32-bit word holds output `lane` in its low half, and `LANES + lane` in its high
//   INT16, INT8   [inputs / 2][PANEL][2]: the weights of two neighbouring inputs lie side by side
struct Matrix {
    const float* panels;
    const float* bias;    // [outputs], or null
    const float* scales;  // [outputs]: what the integer 1 is worth, or null for floats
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

// `rows` new tokens for each of `sequences` sequences, which have the cache slots from `first_slot` on.
//
// Attention is causal unless `ancestors` is given. Then there is one sequence, and its last `pending` cache rows,
// which end with the new ones, are the nodes of a tree. A row sees all before the tree, and its own path in it.
struct Pass {
    float* hidden;                 // [sequences * rows][width]: embeddings in, normed final states out
    const float* side;             // [sequences * rows][width]: the second input of a layer with `side_norm`, or null
    const float* cos;              // [position][head_dim], of which RoPE reads the first half
    const float* sin;              // the same
    float* keys;                   // [layer_count][slots][kv_heads][head_dim][capacity]: transposed
    float* values;                 // [layer_count][slots][kv_heads][capacity][head_dim]
    const Int* starts;             // [sequences]: the cache row of each sequence's first new token
    const Int* positions;          // [sequences * rows]
    const uint8_t* ancestors;      // [rows][pending]: whether a row sees a node. Or null.
    const Int* pending_positions;  // [pending], or null
    // [tap_count]: the states to copy out. Tap i is the input of layer i. Tap `layer_count` is the state after the
    // final norm, as in transformers, and `layer_count + 1` is the state before that norm.
    const Int* taps;
    float* features;  // [sequences * rows][tap_count][width]: where they go
    Int sequences;
    Int rows;
    Int first_slot;
    Int slots;
    Int capacity;  // the rows allocated for each slot, which leave room to read a whole last panel
    Int pending;
    Int tap_count;
};

// A head that drafts from its own last state and the embedding of the next token, with one sequence's cache.
struct Draft {
    const Model* model;
    const Matrix* output;   // from a normed state to the logits of the draft vocabulary
    const void* embedding;  // [target's vocabulary][width]
    const float* cos;       // these four are as in Pass, with one slot
    const float* sin;
    float* keys;
    float* values;
    float* states;   // [1 + pending][width]: what each node hands to its children. The root's comes first.
    Int narrow;      // whether `embedding` is bfloat16, and not float32
    Int capacity;    // as in Pass
    Int vocabulary;  // the outputs of `output`, without its padding
    Int fed_back;    // the tap that a node hands to its children
};
