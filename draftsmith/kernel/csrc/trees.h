// Grows the draft trees of a batch, as spec/builder.py does in torch, where each of its small operators would cost a
// CPU more than the work. Here scores can be read at no cost too, so only the nodes that could pay are expanded.
#pragma once

#include <utility>

#include "lookup.h"
#include "networks.h"

// The share of its parent's score that a good child keeps. A node stays a leaf if even such a child would be dropped.
constexpr float GOOD_CHILD_SHARE = 0.8f;
// The share that the best child keeps on average, which tells what one more depth would add.
constexpr float AVERAGE_CHILD_SHARE = 0.55f;
// The draft model reads a guess of at least this score ahead of its turn, as a row costs it far less than a pass.
constexpr float LEAST_GUESS = 0.1f;
// How much more often a guess is right with the head than without.
constexpr float HEAD_GAIN = 0.2f;
// The tokens that the draft model adds at a node that is reached, and whose best guess is wrong.
constexpr float MODEL_GAIN = 0.7f;

class TreeGrower {
  public:
    TreeGrower(const Growth& growth, Expand expand, Int threads)
        : growth(growth), budget(growth.budget), expand(expand), threads(threads), trees(growth.sequences) {
        for (Int index = 0; index < growth.sequences; index++) {
            Tree& tree = trees[index];
            for (Int column = 0; column <= growth.lengths[index]; column++) {
                tree.text.push_back(token_at(growth, index, column));
            }
            tree.nodes = {{tree.text.back(), -1, 0, 1.f, 1.f}};
            tree.frontier = {0};
        }
    }

    void grow() {
        const Network& head = growth.networks[HEAD];
        const bool all_in_kernel = growth.networks[MODEL].draft && (head.draft || !head.depth);
        if (all_in_kernel && budget.steps) {
            grow_ahead_of_model();
        } else {
            grow_by_depth();
        }
        for (Int index = 0; index < growth.sequences; index++) {
            write(index);
        }
    }

  private:
    const Growth& growth;
    const Budget& budget;
    const Expand expand;
    const Int threads;
    std::vector<Tree> trees;

    void grow_by_depth() {
        bool networks_pay = true;
        for (Int depth = 0; frontier_rows(); depth++) {
            auto gain = [&](const Tree& tree, const Node& node) {
                return node.score * AVERAGE_CHILD_SHARE - tree.least_score;
            };
            networks_pay &= !depth || repays(1, gain);
            offer_free_guesses();
            for (Offer network : {HEAD, MODEL}) {
                const bool reaches = networks_pay && depth < growth.networks[network].depth;
                if (reaches && !run(network, depth) && !growth.networks[network].draft) {
                    return;  // Python has raised.
                }
            }
            score_children();
            choose_frontiers([&](const Tree& tree, const Node& node) {
                return node.depth == depth + 1 && (growth.fixed ? has_fixed_children(node) : may_pay(tree, node));
            });
        }
    }

    // A pass of the draft model costs about the same for one row and for several. So the cheap drafters first grow the
    // tree as far as they can, and each pass reads their likely guesses too. Each right guess gains it a depth.
    void grow_ahead_of_model() {
        const Network& head = growth.networks[HEAD];
        const Network& model = growth.networks[MODEL];
        // In a full batch, a row costs as much as a pass.
        const float least_guess = std::max<float>(LEAST_GUESS, budget.draft_row / (budget.draft_pass + 1e-9));
        for (bool is_first = true;; is_first = false) {
            while (frontier_rows()) {
                offer_free_guesses();
                auto gain = [&](const Tree&, const Node& node) { return node.score * HEAD_GAIN; };
                if (head.depth && (trees[0].cached_parents[HEAD].empty() || repays(head.share, gain))) {
                    run(HEAD);
                }
                score_children();
                choose_guesses(least_guess);
            }
            choose_frontiers([&](const Tree& tree, const Node& node) {
                const bool is_unread = node.cached_as[MODEL] < 0 && node.depth < model.depth;
                return is_unread && (node.score > least_guess || may_pay(tree, node));
            });
            auto gain = [&](const Tree& tree, const Node& node) {
                // About every other time, the better child is a further node to verify.
                const float guessed = node.evidence.candidates.empty() ? 0 : node.evidence.candidates[0].probability;
                return node.score * (1 - guessed) * MODEL_GAIN - tree.least_score / 2;
            };
            if (is_first) {
                // The root must be read, even where no draft may follow it.
                for (Tree& tree : trees) {
                    tree.frontier = tree.frontier.empty() ? Nodes{0} : tree.frontier;
                }
            } else if (!repays(model.share, gain)) {
                return;
            }
            offer_free_guesses();
            if (!run(MODEL)) {
                return;
            }
            score_children();
            choose_guesses(least_guess);
        }
    }

    void choose_guesses(float least_guess) {
        choose_frontiers([&](const Tree& tree, const Node& node) {
            return node.column < 0 && (node.score * AVERAGE_CHILD_SHARE > least_guess || may_pay(tree, node));
        });
    }

    Int frontier_rows() const {
        Int rows = 0;
        for (const Tree& tree : trees) {
            rows += tree.frontier.size();
        }
        return rows;
    }

    static bool may_pay(const Tree& tree, const Node& node) {
        return node.score * GOOD_CHILD_SHARE > tree.least_score;
    }

    bool has_fixed_children(const Node& node) const {
        const Int* children = growth.fixed + node.place * growth.branches;
        return *std::max_element(children, children + growth.branches) >= 0;
    }

    // Whether networks with this `share` of drafting's cost should read the frontiers, at each of whose nodes they
    // would `gain` so many tokens.
    template <class Gain>
    bool repays(double share, Gain gain) const {
        double saved = -budget.draft_pass * share;
        for (Int index = 0; budget.steps && index < growth.sequences; index++) {
            const Tree& tree = trees[index];
            for (Int node : tree.frontier) {
                saved += std::max(0.f, gain(tree, tree.nodes[node])) / budget.step_scores[index];
                saved -= budget.draft_row * share;
            }
        }
        return saved >= 0;
    }

    // Expands the nodes of the frontiers that are new, with what lookup and the recycled logits offer.
    void offer_free_guesses() {
        for (Int index = 0; index < growth.sequences; index++) {
            Tree& tree = trees[index];
            for (Int column = 0; column < Int(tree.frontier.size()); column++) {
                Node& node = tree.nodes[tree.frontier[column]];
                if (std::exchange(node.column, column) >= 0 || node.depth >= growth.lookup.depth) {
                    continue;
                }
                const std::vector<Int> suffix = tree.suffix(tree.frontier[column], growth.lookup.longest);
                look_up(growth.lookup, tree.text, suffix, node.evidence);
                if (growth.recycled.nodes) {
                    const VerifiedNode wanted = {node.token, suffix[1], growth.lengths[index] + node.depth};
                    offer_recycled(growth.recycled, growth.indices[index], wanted, node.evidence);
                }
            }
        }
    }

    // Adds a network's offers for the frontiers. Returns whether it read any node.
    bool run(Offer which, Int depth = 0) {
        const Network& network = growth.networks[which];
        if (network.draft ? !run_in_kernel(growth, trees, which, threads)
                          : !run_in_python(growth, trees, which, depth, expand)) {
            return false;
        }
        for (Int index = 0; budget.steps && index < growth.sequences; index++) {
            const double cost = budget.draft_pass / growth.sequences + budget.draft_row * trees[index].frontier.size();
            budget.steps[index] += network.share * cost;
        }
        return true;
    }

    // Gives the frontiers' nodes their best candidates as children, or scores those again that they have.
    void score_children() {
        for (Int index = 0; index < growth.sequences; index++) {
            Tree& tree = trees[index];
            std::vector<Node>& nodes = tree.nodes;
            for (Int parent : tree.frontier) {
                const Int depth = nodes[parent].depth;
                const Int place = nodes[parent].place;
                score(growth.scorer, nodes[parent].evidence, depth);
                Nodes children;
                for (Int node = parent + 1; node < Int(nodes.size()); node++) {
                    if (nodes[node].parent == parent) {
                        children.push_back(node);
                        nodes[node].probability = 0;
                    }
                }
                const Int count = std::min<Int>(growth.branches, nodes[parent].evidence.candidates.size());
                for (Int rank = 0; rank < count && depth < growth.max_depths[index]; rank++) {
                    const Candidate candidate = nodes[parent].evidence.candidates[rank];
                    auto is_it = [&](Int node) { return nodes[node].token == candidate.token; };
                    const auto known = std::find_if(children.begin(), children.end(), is_it);
                    Node& child = known == children.end() ? nodes.emplace_back(Node{candidate.token, parent, depth + 1})
                                                          : nodes[*known];
                    child.place = growth.fixed ? growth.fixed[place * growth.branches + rank] : 0;
                    child.probability = child.place < 0 ? 0 : candidate.probability;
                    child.offer = candidate.offer;
                }
            }
            for (Node& node : nodes) {
                node.score = node.parent < 0 ? 1 : nodes[node.parent].score * node.probability;
            }
        }
    }

    // The best nodes that may have children, and pass `test`.
    template <class Test>
    void choose_frontiers(Test test) {
        std::vector<double> gains;
        for (Int index = 0; index < growth.sequences; index++) {
            Tree& tree = trees[index];
            const Nodes best = tree.best(growth.size);
            tree.least_score = Int(best.size()) == growth.size ? tree.nodes[best.back()].score : 0;
            for (size_t rank = 1; budget.steps && rank < best.size(); rank++) {
                gains.push_back(tree.nodes[best[rank]].score / budget.step_scores[index]);
            }
        }
        const double least = least_gain(gains);
        for (Int index = 0; index < growth.sequences; index++) {
            Tree& tree = trees[index];
            if (budget.steps) {
                tree.least_score = std::max<float>(tree.least_score, least * budget.step_scores[index]);
            }
            const Int depth = std::min(growth.depth, growth.max_depths[index]);
            tree.frontier = tree.best(growth.width, [&](auto& node) { return node.depth < depth && test(tree, node); });
        }
    }

    // What a further draft must gain to be verified: it may take the next node of the budget, or displace the worst.
    double least_gain(std::vector<double>& gains) const {
        std::sort(gains.begin(), gains.end(), std::greater<>());
        Int kept = 0;
        while (kept < std::min<Int>(budget.nodes, gains.size()) && gains[kept] >= budget.marginal_costs[kept]) {
            kept++;
        }
        const double next_cost = kept < budget.nodes ? budget.marginal_costs[kept] : INFINITY;
        return kept ? std::min(next_cost, gains[kept - 1]) : next_cost;
    }

    void write(Int index) const {
        const Tree& tree = trees[index];
        std::vector<Int> new_place(tree.nodes.size());
        const Int all_nodes = growth.sequences * growth.size;
        Int written = 0;
        for (Int place : tree.best(growth.size)) {
            const Node& node = tree.nodes[place];
            const Int at = index * growth.size + written;
            new_place[place] = written++;
            growth.nodes[at] = node.token;
            growth.nodes[at + all_nodes] = place ? new_place[node.parent] : -1;
            growth.nodes[at + 2 * all_nodes] = 1 + std::min<Int>(node.offer, LOOKUP);
            growth.scores[at] = node.score;
            if (growth.examples.tokens) {
                write_evidence(node.evidence, at);
            }
        }
    }

    void write_evidence(const Evidence& evidence, Int node) const {
        const Examples& examples = growth.examples;
        std::copy_n(evidence.matches, OFFERS, examples.matches + node * OFFERS);
        for (Int rank = 0; rank < std::min<Int>(examples.candidates, evidence.candidates.size()); rank++) {
            const Int at = node * examples.candidates + rank;
            examples.tokens[at] = evidence.candidates[rank].token;
            std::copy_n(evidence.candidates[rank].offered, OFFERS, examples.probabilities + at * OFFERS);
        }
    }
};
