"""The interface between a head and the formats of other tools."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from draftsmith.heads.adapters.formats import Config, ForeignHead, TensorNames, Tensors
from draftsmith.heads.base import Head
from draftsmith.heads.subclass import departure_from
from draftsmith.target.spec import SharedEmbeddings

HeadType = TypeVar("HeadType", bound=Head, covariant=True)
#: Reads the target's embedding and output matrix from disk. Most layouts need neither.
ReadMatrices = Callable[[], SharedEmbeddings]

# Each further step is a pass of the head, and is accepted less often than the one before.
UNROLLED_DRAFT_TOKENS = 3


class HeadFiles(NamedTuple):
    """The contents of a `config.json` and a `model.safetensors`."""

    config: Config
    tensors: Tensors


class Adapter(Generic[HeadType]):
    """Translates one kind of head.

    For each of its `engines` it has a method of that name, from `ReadMatrices` to `HeadFiles`. For `gguf` it has
    `gguf_metadata` instead.
    """

    head_type: ClassVar[type[Head]]
    #: The algorithm's name in engines, which is also that of the head's module.
    method: ClassVar[str]
    #: For each engine whose command takes another name for it, that name.
    served_as: ClassVar[dict[str, str]] = {}
    #: The values of `export.format` that can serve it.
    engines: ClassVar[tuple[str, ...]]
    #: Whether an engine runs the head once for each drafted token, and must be told how often.
    unrolls: ClassVar[bool] = True
    #: Whether it needs more of the target than its final state, which engines expose only for some families.
    reads_inner_layers: ClassVar[bool] = False
    #: For each engine, what a user must know before running its command.
    caveats: ClassVar[dict[str, str]] = {}
    #: Other tools' names for its tensors.
    aliases: ClassVar[tuple[TensorNames, ...]] = ()
    #: A tensor that its checkpoints have, and those of earlier `ADAPTERS` lack. Configs vary too much to tell by.
    telltale: ClassVar[str | None] = None

    def __init__(self, head: HeadType) -> None:
        self.head = head
        self.options = head.builtin_options

    def departure(self) -> str | None:
        """How a subclass departs from what engines compute for `method`. It can be exported only if this is None."""
        return departure_from(self.head_type, self.head)

    def obstacles(self, engine: str) -> list[str]:
        """Why one of `engines` would not draft the tokens that draftsmith does. Each clause's "it" is the engine."""
        return []

    @functools.cached_property
    def draft_tokens(self) -> int:
        """How many tokens an engine is to draft in a round. Another length would change a block head's drafts."""
        return min(UNROLLED_DRAFT_TOKENS, self.head.depth) if self.unrolls else self.head.depth

    @classmethod
    def read(cls, foreign: ForeignHead) -> dict[str, Any]:
        """The head's options, for a checkpoint with the `telltale`. A key that is missing raises KeyError."""
        raise NotImplementedError
