// The offers that cost next to nothing. spec/drafters/lookup.py and recycled.py explain them.
#pragma once

#include "scorer.h"

// `suffix` is the end of a node's text, backwards.
static void look_up(const Lookup& lookup, const std::vector<Int>& text, const std::vector<Int>& suffix,
                    Evidence& evidence) {
    std::vector<std::pair<Int, Int>> matches;  // latest first: the token that follows, and the length
    Int shortest = 1;
    for (Int next = text.size() - 1; next > 0; next--) {
        Int length = 0;
        while (length < std::min(lookup.longest, next) && text[next - 1 - length] == suffix[length]) {
            length++;
        }
        if (length >= lookup.ngram && shortest < lookup.ngram) {
            matches.clear();
            shortest = lookup.ngram;
        }
        if (length >= shortest && Int(matches.size()) < lookup.max_matches) {
            matches.push_back({text[next], length});
        }
    }
    std::vector<float> votes;
    for (const auto& [token, length] : matches) {
        votes.push_back(std::pow(lookup.length_factor, length) / std::pow(lookup.recency_factor, votes.size()));
    }
    const float total = std::accumulate(votes.begin(), votes.end(), 0.f);
    for (size_t age = 0; age < matches.size(); age++) {
        evidence.add(LOOKUP, matches[age].first, votes[age] / total, matches[age].second);
    }
}

static inline Int token_at(const Growth& growth, Int sequence, Int column) {
    const Int block = growth.block_tables[sequence * growth.table_blocks + column / BLOCK_SIZE];
    return growth.history[block * BLOCK_SIZE + column % BLOCK_SIZE];
}

// Keeps what the target gave at the nodes of one sequence's tree: `ids` and `logprobs` [size][count].
static void remember(const Growth& growth, Int sequence, const Int* tokens, const Int* parents, const bool* accepted,
                     Int size, const Int* ids, const float* logprobs, Int count) {
    const Recycled& memory = growth.recycled;
    VerifiedNode* first = memory.nodes + growth.indices[sequence] * memory.remembered;
    auto is_older = [](const VerifiedNode& a, const VerifiedNode& b) { return a.serial < b.serial; };
    Int serial = std::max_element(first, first + memory.remembered, is_older)->serial;
    const Int root = growth.lengths[sequence];
    for (bool on_path : {false, true}) {
        for (Int node = size - 1; node >= 0; node--) {
            if (accepted[node] != on_path) {
                continue;
            }
            VerifiedNode& kept = first[++serial % memory.remembered];
            kept = {tokens[node], node ? tokens[parents[node]] : token_at(growth, sequence, root - 1), root, serial};
            for (Int above = node; above; above = parents[above]) {
                kept.position++;
            }
            const Int start = (&kept - memory.nodes) * memory.count;
            std::copy_n(ids + node * count, count, memory.tokens + start);
            std::transform(logprobs + node * count, logprobs + (node + 1) * count, memory.probabilities + start, expf);
        }
    }
}

// For a `node` of the running sequence `index`.
static void offer_recycled(const Recycled& memory, Int index, const VerifiedNode& node, Evidence& evidence) {
    for (Offer offer : {SAME_TOKEN, SAME_POSITION, POSITION_BEFORE}) {
        auto rank = [&](const VerifiedNode& old) {
            const Int same_position = old.position == node.position - (offer == POSITION_BEFORE);
            const Int same_token = (old.token == node.token) * (1 + (old.before == node.before) + same_position);
            return std::pair(offer == SAME_TOKEN ? same_token : same_position, old.serial);
        };
        const VerifiedNode* first = memory.nodes + index * memory.remembered;
        const VerifiedNode* best =
            std::max_element(first, first + memory.remembered, [&](auto& a, auto& b) { return rank(a) < rank(b); });
        const Int match = rank(*best).first;
        const Int start = (best - memory.nodes) * memory.count;
        for (Int at = start; match && at < start + memory.count; at++) {
            if (offer != POSITION_BEFORE || memory.tokens[at] != node.token) {
                evidence.add(offer, memory.tokens[at], memory.probabilities[at], match);
            }
        }
    }
}
