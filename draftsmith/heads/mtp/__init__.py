"""A model's own multi-token prediction (MTP) layer as a head."""

from draftsmith.heads.mtp.model import Mtp

__all__ = ["Mtp"]
