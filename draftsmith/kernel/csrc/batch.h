// Where the rows of a ragged batch stand in their sequences, and where a sequence lies in the paged KV cache.
#pragma once

#include "structures.h"

// Attention takes up to this many rows of one sequence together.
constexpr Int CHUNK_ROWS = 8;

struct Row {
    const Segment* segment;
    Int column;
    Int position;  // the same, except in a tree: there it is the depth after the tree's start
    Int sees_ahead;
};

// Neighbouring rows of one segment.
struct Chunk {
    Int first_row;  // in the pass
    Int rows;
};

// The column of a tree's first node. With no tree it is the end of the sequence.
static inline Int tree_start(const Segment& segment) {
    return segment.start + segment.rows - segment.tree_size;
}

static inline const Int* parents_of(const Pass& pass, const Segment& segment) {
    return pass.parents + (&segment - pass.segments) * pass.tree_nodes;
}

// What all layers of a pass need to know of its rows.
struct Batch {
    std::vector<Row> rows;
    std::vector<Chunk> chunks;
    Int longest = 0;  // the columns of the longest sequence

    explicit Batch(const Pass& pass) {
        for (const Segment* segment = pass.segments; segment < pass.segments + pass.segment_count; segment++) {
            const Int* parents = parents_of(pass, *segment);
            const Int first_node = tree_start(*segment);
            const Int end = segment->start + segment->rows;
            for (Int column = segment->start; column < end; column++) {
                Int position = std::min(column, first_node);
                if (segment->tree_size) {
                    for (Int node = parents[column - first_node]; node >= 0; node = parents[node]) {
                        position++;
                    }
                }
                rows.push_back({segment, column, position, pass.sees_ahead ? pass.sees_ahead[rows.size()] : 0});
            }
            for (Int row = 0; row < segment->rows; row += CHUNK_ROWS) {
                chunks.push_back({segment->first_row + row, std::min(CHUNK_ROWS, segment->rows - row)});
            }
            longest = std::max(longest, end);
        }
    }
};

// One sequence's keys and values, for one head of one layer. `Value` is float, or uint16_t for float16.
template <class Value>
struct CachedHead {
    const Int* blocks;
    Int head_dim;
    Int block_stride;
    Value* keys;
    Value* values;

    CachedHead(const Model& model, const Pass& pass, const Segment& segment, Int layer_index, Int kv_head)
        : blocks(pass.block_tables + (&segment - pass.segments) * pass.table_blocks),
          head_dim(model.head_dim),
          block_stride(model.kv_heads * BLOCK_SIZE * head_dim) {
        const Int earlier_layers = model.layers[layer_index].place * pass.block_count * block_stride;
        keys = static_cast<Value*>(pass.keys) + earlier_layers + kv_head * BLOCK_SIZE * head_dim;
        values = static_cast<Value*>(pass.values) + earlier_layers + kv_head * BLOCK_SIZE * head_dim;
    }

    // The key's channels are BLOCK_SIZE apart, and the block's next keys lie beside them.
    Value* key(Int column) const {
        return keys + blocks[column / BLOCK_SIZE] * block_stride + column % BLOCK_SIZE;
    }

    Value* value(Int column) const {
        return values + blocks[column / BLOCK_SIZE] * block_stride + column % BLOCK_SIZE * head_dim;
    }
};
