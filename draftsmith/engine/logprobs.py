"""The log-probabilities of chosen tokens: after a grammar's mask, and before penalties and temperature."""

import math

import numpy as np
from torch import Tensor

from draftsmith.engine.generation import Logprobs, Round
from draftsmith.engine.sequence import Sequence
from draftsmith.ops.batch import Flags
from draftsmith.transfers import send, to_host


def add_logprobs(sequences: list[Sequence], rounds: list[Round], logits: Tensor, sampled_at: Flags) -> None:
    """Give them to the rounds of the sequences that ask. The rows of `logits` were `sampled_at` in that order."""
    rows_by_round = np.split(np.flatnonzero(sampled_at), np.cumsum([len(round_.tokens) for round_ in rounds]))
    for sequence, round_, rows in zip(sequences, rounds, rows_by_round, strict=False):
        count = sequence.sampling.logprobs
        if count is None or sequence.error:
            continue
        logprobs = logits.index_select(0, send(rows, logits.device)).float().log_softmax(-1)
        chosen = logprobs.gather(1, send(np.array(round_.tokens)[:, None], logits.device))[:, 0]
        top = logprobs.topk(min(count, logprobs.shape[1]))
        for own, values, tokens in zip(*(part.tolist() for part in to_host(chosen, *top)), strict=True):
            allowed = {token: value for token, value in zip(tokens, values, strict=True) if value > -math.inf}
            round_.logprobs.append(Logprobs(own, allowed))
