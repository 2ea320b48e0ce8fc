"""Show a row as training will see it."""

import itertools
from dataclasses import replace

from rich.text import Text

from draftsmith.data.build import Builder
from draftsmith.data.config import DataConfig
from draftsmith.data.sources import mix
from draftsmith.errors import UserError
from draftsmith.target.target import Target
from draftsmith.terminal import printable


def preview(target: Target, config: DataConfig, seed: int) -> Text:
    """The first usable row, its supervised tokens in green and between ⟦ ⟧."""
    builder = Builder(target, replace(config, batch_size=1), seed, layers=())
    documents = next(builder.rows(itertools.islice(enumerate(mix(config.sources, seed)), 100), lambda: False), None)
    if documents is None:
        raise UserError(f"None of the first rows can be used: {', '.join(set(builder.dropped.values()))}.")
    text = Text()
    for document in documents:
        for written, run in itertools.groupby(
            zip(document.tokens, document.loss_mask, strict=True), lambda pair: pair[1]
        ):
            words = printable(target.chat.decode([token for token, _ in run], special=True))
            text.append(f"⟦{words}⟧" if written else words, style="green" if written else "dim")
        text.append("\n")
    return text
