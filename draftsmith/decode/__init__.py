"""Speculative decoding: drafters propose a tree of tokens for each sequence, and the target verifies all in one pass.

From the outside in: `decoder` (the public interface), `speculator` (a target with its drafters and costs), `engine`
(one step of a batch) with its `scheduler`, `proposer` (one round's trees), and then `grow`, `budget` and `drafters/`.
"""
