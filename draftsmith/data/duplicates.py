"""Drop rows that repeat an earlier one. They would be made twice, and a held-out row could have a twin in training."""

import xxhash

from draftsmith.data.config import DataConfig
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.data.sources import Row

DUPLICATE = "duplicate"


def row_digest(conversation: Conversation, config: DataConfig) -> int:
    """Shards hold these, so they must not change. Rows whose answers the target replaces alike count as the same."""
    answers_matter = not config.regenerate or config.temperature > 0
    return xxhash.xxh3_64_intdigest(conversation.as_bytes(answered=answers_matter))


class Duplicates:
    """Every process passes it all rows in their order, so that all agree on which came first."""

    def __init__(self, config: DataConfig, stored: dict[int, int]) -> None:
        """`stored` has the digest of each row that the store holds, whose file may be long gone."""
        self.config = config
        self.first_row = {digest: row for row, digest in stored.items()}

    def checked(self, row: int, content: Row) -> Row:
        if isinstance(content, Conversation):
            first = self.first_row.setdefault(row_digest(content, self.config), row)
            if first != row:
                return Dropped(DUPLICATE)
        return content
