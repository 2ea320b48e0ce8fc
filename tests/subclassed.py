"""Users' subclasses of built-in heads."""

from draftsmith.heads.eagle3 import Eagle3


class Subclassed(Eagle3):
    pass


class Narrow(Eagle3):
    """Its constructor has no `shape`, and a `vocab_size` of its own."""

    def __init__(self, target, vocab_size=100):
        super().__init__(target, vocab_size=vocab_size)
