"""Log-probabilities as OpenAI's two routes report them."""

import itertools
from collections.abc import Callable
from typing import Any

from draftsmith.engine.generation import Logprobs


class LogprobsWriter:
    """For one choice. Stop tokens are left out, as they are no part of its text."""

    def __init__(self, spell: Callable[[list[int]], bytes], stops: set[int], is_chat: bool) -> None:
        self.spell = spell
        self.stops = stops
        self.is_chat = is_chat
        self.offset = 0

    def write(self, tokens: list[int], logprobs: list[Logprobs]) -> dict[str, Any]:
        """For its next tokens."""
        entries = [
            self._entry(token, chosen) | {"top_logprobs": list(itertools.starmap(self._entry, top.items()))}
            for token, (chosen, top) in zip(tokens, logprobs, strict=True)
            if token not in self.stops
        ]
        if self.is_chat:
            return {"content": entries, "refusal": None}
        texts = [entry["token"] for entry in entries]
        *offsets, self.offset = itertools.accumulate(map(len, texts), initial=self.offset)
        # Of tokens that read the same, the likeliest is written last.
        tops = [{one["token"]: one["logprob"] for one in [entry, *entry["top_logprobs"][::-1]]} for entry in entries]
        chosen = [entry["logprob"] for entry in entries]
        return {"tokens": texts, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        """A token may hold only a part of a character, which its bytes show."""
        spelled = self.spell([token])
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}
