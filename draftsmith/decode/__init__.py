"""Speculative decoding: drafters propose a tree of tokens, and the target verifies it in one pass.

From the outside in: `decoder` (the public interface), `engine` (a target with its drafters and caches), `loop` (one
generation), `proposer` (one round's tree), and then `grow`, `pacing` and `drafters/`.
"""
