"""EAGLE-3, and the starting weights that let it learn in minutes."""

from draftsmith.heads.eagle3.model import Eagle3

__all__ = ["Eagle3"]
