// Where the rows of a ragged batch stand in their sequences, and where a sequence lies in the paged KV cache.
#pragma once

#include "structures.h"

// Attention takes up to this many rows of one sequence together.
constexpr Int CHUNK_ROWS = 8;

struct Row {
    const Segment* segment;
    Int cache_row;  // counted in its sequence
    Int position;   // the same, except in a tree: there it is the depth after the tree's start
};

// Neighbouring rows of one segment.
struct Chunk {
    Int first_row;  // in the pass
    Int rows;
};

// The sequence's row of a tree's first node. With no tree it is the end of the sequence.
static inline Int tree_start(const Segment& segment) {
    return segment.start + segment.rows - segment.pending;
}

// What all layers of a pass need to know of its rows.
struct Batch {
    std::vector<Row> rows;
    std::vector<Chunk> chunks;
    Int longest = 0;  // the rows of the longest sequence

    explicit Batch(const Pass& pass) {
        for (const Segment* segment = pass.segments; segment < pass.segments + pass.segment_count; segment++) {
            const Int* parents = pass.parents + segment->first_parent;
            const Int first_node = tree_start(*segment);
            const Int end = segment->start + segment->rows;
            for (Int cache_row = segment->start; cache_row < end; cache_row++) {
                Int position = std::min(cache_row, first_node);
                if (segment->pending) {
                    for (Int node = parents[cache_row - first_node]; node >= 0; node = parents[node]) {
                        position++;
                    }
                }
                rows.push_back({segment, cache_row, position});
            }
            for (Int row = 0; row < segment->rows; row += CHUNK_ROWS) {
                chunks.push_back({segment->first_row + row, std::min(CHUNK_ROWS, segment->rows - row)});
            }
            longest = std::max(longest, end);
        }
    }
};

// One sequence's keys and values, for one head of one layer.
struct CachedHead {
    const Int* pages;
    Int head_dim;
    float* keys;
    float* values;

    CachedHead(const Model& model, const Pass& pass, const Segment& segment, Int layer_index, Int kv_head)
        : pages(pass.pages + segment.first_page), head_dim(model.head_dim) {
        const Int place = model.layers[layer_index].place;
        const Int offset = (place * model.kv_heads + kv_head) * pass.page_count * PAGE_ROWS * head_dim;
        keys = pass.keys + offset;
        values = pass.values + offset;
    }

    // A column: the key's values are PAGE_ROWS apart, and the keys of the page's next rows lie beside them.
    float* key(Int row) const {
        return keys + pages[row / PAGE_ROWS] * PAGE_ROWS * head_dim + row % PAGE_ROWS;
    }

    float* value(Int row) const {
        return values + (pages[row / PAGE_ROWS] * PAGE_ROWS + row % PAGE_ROWS) * head_dim;
    }
};
