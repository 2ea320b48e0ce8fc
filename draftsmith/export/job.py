"""One export, as the engines, the check and the card see it."""

from dataclasses import dataclass

from draftsmith.export.target import ExportTarget
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.target.spec import SharedEmbeddings


@dataclass
class Job:
    """A head with its adapter and its target."""

    adapter: Adapter[Head]
    target: ExportTarget

    @property
    def head(self) -> Head:
        return self.adapter.head

    def read_matrices(self) -> SharedEmbeddings:
        frozen = self.target.info.frozen
        return SharedEmbeddings(frozen.embedding.cpu(), frozen.unembedding.cpu())
