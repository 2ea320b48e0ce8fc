"""One export, as the engines, the check and the card see it."""

import functools
from dataclasses import dataclass, replace

import torch

from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.paths import anchored
from draftsmith.target.config import TargetConfig
from draftsmith.target.info import TargetInfo
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import SharedEmbeddings


@dataclass
class Job:
    """A head with its adapter, its target's settings, and the precision to write."""

    adapter: Adapter[Head]
    settings: TargetConfig
    dtype: torch.dtype

    @property
    def head(self) -> Head:
        return self.adapter.head

    @property
    def model(self) -> str:
        """What an engine is to load as the target: a hub id, or a path that holds from any directory."""
        return anchored(self.settings.name or self.head.target.model)

    @functools.cached_property
    def source(self) -> ModelSource:
        """The target's config and tokenizer. Many exports need nothing of the target, so it is opened on first use."""
        return ModelSource.find(replace(self.settings, name=self.model, device="cpu", device_map=None))

    @functools.cached_property
    def target(self) -> TargetInfo:
        return TargetInfo.read(self.source)

    def read_matrices(self) -> SharedEmbeddings:
        return self.target.frozen
