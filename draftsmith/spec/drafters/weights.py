"""The drafters' weights, which all sequences share, and the memory that they take."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from draftsmith.errors import UserError
from draftsmith.heads.folder import warn_if_other_weights
from draftsmith.spec.drafters.base import Drafter
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.drafters.model import ModelDrafter
from draftsmith.spec.drafters.model_cpu import KernelModel
from draftsmith.spec.drafters.model_graph import GraphModel
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.target.target import Target
from draftsmith.terminal import log


class Footprint(NamedTuple):
    """What drafters add to the target."""

    parameters: int
    added_bytes: int


class DrafterWeights:
    """Drafters made ready for one target, each on its first use. Engines that share this share their weights."""

    def __init__(self, target: Target, named: NamedDrafters) -> None:
        self.target = target
        self.named = named
        if named.head:
            warn_if_other_weights(named.head, target.spec)
            if named.head.may_hold_copies:
                named.head.attach(target.frozen)  # which settles the options that a tuning is keyed on
        if named.model and named.model_is_optional:
            try:
                self.drafter("model")
            except UserError as error:
                log.warning("Going on without the small model %s. %s", named.model.name, error)
                named.offer(None)
                vars(self).pop("model", None)

    @functools.cached_property
    def head(self) -> HeadRuntime:
        assert self.named.head
        return HeadRuntime(self.named.head, self.target.frozen)

    @functools.cached_property
    def model(self) -> Target:
        assert self.named.model
        return Target.load(self.named.model)

    def drafter(self, name: str) -> Drafter:
        """A new drafter, for one engine. `name` is one of `named.names`."""
        if name == "head":
            return self.head.drafter(self.target.backend.attention)
        if name == "model":
            kind = next((kind for kind in (KernelModel, GraphModel) if kind.can_run(self.model)), ModelDrafter)
            return kind(self.model, self.target.spec.vocab_size)
        return LookupDrafter(self.target.device)

    def footprint(self, names: list[str]) -> Footprint:
        """Counts these drafters' weights, but not the matrices borrowed from the target."""
        parameters = 0
        modules: list[nn.Module] = []
        if "head" in names and self.named.head:
            parameters += _count_parameters(self.named.head)
            modules += self.head.modules()
        if "model" in names:
            parameters += _count_parameters(self.model.modules()[0])
            modules += self.model.modules()
        tensors = [tensor for module in modules for tensor in _tensors_in(module) if not tensor.is_meta]
        borrowed = [self.target.frozen.embedding, self.target.frozen.unembedding]
        return Footprint(parameters, _count_bytes(tensors, borrowed))


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _tensors_in(root: nn.Module) -> Iterator[Tensor]:
    """Parameters, buffers, and tensors that are plain attributes, as packed weights are."""
    for module in root.modules():
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)
        yield from (value for value in vars(module).values() if isinstance(value, Tensor))


def _count_bytes(tensors: list[Tensor], borrowed: list[Tensor]) -> int:
    """Tensors at one address count once."""
    sizes = {}
    for tensor in tensors:
        # A tensor in oneDNN's own layout does not tell its address.
        address = id(tensor) if tensor.is_mkldnn else tensor.data_ptr()
        sizes[address] = tensor.numel() * tensor.element_size()
    for tensor in borrowed:
        sizes.pop(tensor.data_ptr(), None)
    return sum(sizes.values())
