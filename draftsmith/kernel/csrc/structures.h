// What Python hands to the kernel. binding.py reads this file, so a structure has only plain fields, one on a line.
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

// A Gated DeltaNet's weights besides its projections. All are null in an attention layer.
struct DeltaNet {
    const float* convolution;   // [taps][channels]
    const float* decay_rates;   // [heads], each below 0
    const float* decay_biases;  // [heads]
    const float* norm;          // [value_size]
};

struct Layer {
    // Attention's outputs are [heads + 2 * kv_heads][head_dim]: the queries, keys and values, and then any gates.
    // A DeltaNet's are its convolution's inputs, its gates, and for each head the logits of its rate and of its decay.
    Matrix qkv;
    Matrix out;
    Matrix gate_up;  // each panel holds LANES gate outputs, and then their up outputs
    Matrix down;
    const float* attention_norm;         // [width]
    const float* mlp_norm;               // [width]
    const float* query_norm;             // [head_dim], or null
    const float* key_norm;               // [head_dim], or null
    const float* side_norm;              // [width], or null. With it, `qkv` reads the pass's `side` and then the state.
    const float* attention_output_norm;  // [width], or null. Gemma norms what it adds to the state.
    const float* mlp_output_norm;        // the same
    DeltaNet delta_net;
    Int window;      // the sliding window in positions, or 0
    Int place;       // in the cache, among the layers of its kind
    Int rope_table;  // which of the pass's tables it reads
};

// The sizes of all DeltaNet layers. `key_size` and `value_size` are multiples of PANEL.
struct StateShape {
    Int heads;
    Int key_heads;
    Int key_size;
    Int value_size;
    Int taps;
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
    double epsilon;        // of every RMSNorm
    Int rotary_dim;        // RoPE turns this many first channels of a head
    double score_divisor;  // attention's scores are divided by its root
    double score_cap;      // a tanh keeps them below this, unless it is 0
    Int gated_attention;   // whether a sigmoid gate scales each channel of attention's result
    Int gelu;              // whether the MLP's gate is GELU, and not SiLU
    Int half_cache;        // whether the KV cache is in float16, and not in float32
    StateShape state;
};

// The KV cache is a pool of blocks of this many tokens, which is a multiple of every PANEL.
constexpr Int BLOCK_SIZE = 32;

// One sequence's rows in a pass. ops/batch.py explains rows and columns.
//
// Attention is causal if `tree_size` is 0. Otherwise the sequence's last `tree_size` columns, which end with the new
// ones, are the nodes of a tree. A node sees all before the tree, and its own path in it.
struct Segment {
    Int first_row;
    Int rows;
    Int start;  // the column of the first row
    Int tree_size;
};

// What the DeltaNet layers remember of one segment's sequence. ops/recurrent_state.py has the scheme.
struct SequenceState {
    Int folded;  // its matrices hold this many first tokens, and its pending updates begin after them
    Int index;   // in `States::matrices`
};

struct States {
    const SequenceState* sequences;  // [segment_count]
    const Int* table;                // [segment_count][table_width]: the slot of each column from `folded` on
    Int table_width;
    const float* matrices;  // [states][layers][heads][key_size][value_size]
    float* updates;         // [layers][heads][slots][key, written value and log decay]
    float* inputs;          // [layers][slots][channels]: those of the convolution
    Int layers;
    Int slots;
};

// A ragged batch.
struct Pass {
    const Segment* segments;  // [segment_count]
    const Int* block_tables;  // [segment_count][table_blocks]
    const Int* parents;       // [segment_count][tree_nodes]. A parent comes first, and -1 is none.
    const Int* positions;     // [rows], for RoPE, or null for the positions in the text
    const Int* sees_ahead;    // [rows]: how many of the following rows each one sees, or null for none
    Int segment_count;
    Int table_blocks;
    Int tree_nodes;
    Int rows;           // of all segments
    float* hidden;      // [rows][width]: embeddings in, normed final states out
    const float* side;  // [rows][width]: the second input of a layer with `side_norm`, or null
    const float* cos;   // [tables][rope_positions][rotary_dim], of which RoPE reads the first half
    const float* sin;   // the same
    Int rope_positions;
    void* keys;         // [attention layers][block_count][kv_heads][head_dim][BLOCK_SIZE]: transposed
    void* values;       // [attention layers][block_count][kv_heads][BLOCK_SIZE][head_dim]
    Int block_count;
    // [tap_count]: the states to copy out. Tap i is the input of layer i. Tap `layer_count` is the state after the
    // final norm, as in transformers, and `layer_count + 1` is the state before that norm.
    const Int* taps;
    Int tap_count;
    float* features;  // [rows][tap_count][width]: where they go
    States states;    // of a hybrid
};

struct Embedding {
    const void* values;  // [rows][width]
    Int rows;
    Storage storage;  // one of the floats
    double scale;
};

// A draft model, or a head that drafts from its own last state and the embedding of the next token.
struct Draft {
    const Model* model;
    const Matrix* output;  // from a normed state to the logits of the draft vocabulary
    Embedding embedding;
    const Int* token_ids;  // [vocabulary]: the target's id of each output, or null if they are the same
    Int vocabulary;        // the outputs of `output`, without its padding
    double sharpness;      // logits are multiplied by it
    Int fed_back;          // the tap that a head's node hands to its children
};

// N-gram lookup. spec/drafters/lookup.py explains the fields.
struct Lookup {
    Int depth;  // 0 for no lookup
    Int longest;
    Int ngram;
    Int max_matches;
    double length_factor;
    double recency_factor;
};

struct VerifiedNode {
    Int token;
    Int before;
    Int position;
    Int serial;
};

// The target's likeliest tokens at the last verified nodes. spec/drafters/recycled.py explains the fields.
struct Recycled {
    VerifiedNode* nodes;   // [running sequences][remembered], or null
    Int* tokens;           // [running sequences][remembered][count]
    float* probabilities;  // the same
    Int remembered;
    Int count;
};

// What offers candidates. spec/scorer.py explains these, and the next two structures.
enum Offer : Int { HEAD, MODEL, LOOKUP, SAME_TOKEN, SAME_POSITION, POSITION_BEFORE, OFFERS, NETWORKS = LOOKUP };
constexpr Int SCORER_HIDDEN = 32;

struct Scorer {
    const float* weights;  // [OFFERS]
    double match_power;
    double small_probability;
    double least_remainder;
    const float* hidden;  // [inputs][SCORER_HIDDEN], or null for no correction
    const float* hidden_bias;
    const float* output;
    const float* output_bias;
};

// Receives the evidence at the nodes of the trees, to which a scorer is fitted.
struct Examples {
    Int* tokens;           // [sequences][size][candidates], or null
    float* probabilities;  // [sequences][size][candidates][OFFERS]
    float* matches;        // [sequences][size][OFFERS]
    Int candidates;
};

// A head or a draft model.
struct Network {
    Int depth;                 // 0 if there is none
    double share;              // its part of the cost of drafting
    const Draft* draft;        // or null if Python runs it
    const Pass* cache;         // has only its cache and rotary tables
    const Int* new_positions;  // [sequences]: how many last positions it has yet to take in. With 0 it rests.
    const float* states;       // [all new positions][width]: a head's input at those
};

// What nodes and drafting cost, in plain steps. spec/budget.py and spec/controller.py explain the fields.
struct Budget {
    const double* marginal_costs;  // [nodes]
    Int nodes;
    double draft_pass;
    double draft_row;
    const double* step_scores;  // [sequences]
    double* steps;              // [sequences], to which the networks' time is added. Null if nothing has a cost.
};

// Has a network of Python's fill its offers for the frontier. It returns false if that failed.
using Expand = bool (*)(Int network, Int depth);

// The trees of one round. `TreeShape` in spec/builder.py explains their bounds.
struct Growth {
    Int sequences;
    Int table_blocks;
    const Int* indices;       // [sequences]: their numbers among the running ones
    const Int* block_tables;  // [sequences][table_blocks]
    const Int* lengths;       // [sequences]: the column of the root
    const Int* max_depths;    // [sequences]
    const Int* history;       // the token at each address
    Int size;
    Int branches;
    Int width;
    Int depth;
    Int offered;
    const Int* fixed;  // [size][branches]: each node's children in a fixed tree, or -1. Null for a best-first tree.
    Lookup lookup;
    Recycled recycled;
    Network networks[2];  // the head and the draft model
    Scorer scorer;
    Budget budget;
    Examples examples;
    Int* frontier_tokens;          // [sequences][width]
    Int* frontier_parents;         // the same: columns of the last frontier
    Int* frontier_counts;          // [sequences]
    Int* offered_tokens;           // [sequences][width][offered]
    float* offered_probabilities;  // the same
    Int* nodes;                    // the result: [tokens, parents or sources][sequences][size]
    float* scores;                 // [sequences][size]
};
