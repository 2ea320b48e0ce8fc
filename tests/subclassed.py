"""Users' subclasses of built-in heads."""

from draftsmith.heads.eagle3 import Eagle3


class Subclassed(Eagle3):
    pass
