"""Show a row as training will see it."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from rich.text import Text

from draftsmith.data.build import Builder
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.sources import check_sources, mix, refuse_empty_sources
from draftsmith.errors import UserError
from draftsmith.target.target import Target
from draftsmith.terminal import printable

ROWS_TRIED = 100


def preview(load_target: Callable[[], Target], config: ResolvedDataConfig, seed: int) -> Text:
    """The first usable row, its supervised tokens in green and between ⟦ ⟧."""
    refuse_empty_sources(config.sources)
    check_sources(config.sources)
    target = load_target()
    builder = Builder(target, replace(config, batch_size=1), seed, layers=())
    rows = itertools.islice(enumerate(mix(config.sources, seed)), ROWS_TRIED)
    documents = next(builder.rows(rows, out_of_time=lambda: False), None)
    if documents is None:
        raise UserError(f"None of the first rows can be used: {', '.join(set(builder.dropped.values()))}.")
    text = Text()
    for document in documents:
        marked = zip(document.tokens, document.loss_mask, strict=True)
        for supervised, run in itertools.groupby(marked, key=lambda pair: pair[1]):
            words = printable(target.chat.decode([token for token, _ in run], special=True))
            if supervised:
                text.append(f"⟦{words}⟧", style="green")
            else:
                text.append(words, style="dim")
        text.append("\n")
    return text
