"""What the stages of a run share: its settings, its folders, its processes, the target and the head."""

import functools
import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.conf.loader import Settings
from draftsmith.conf.schema import Config, nested, within, without
from draftsmith.conf.values import Values
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.manifest import Manifest
from draftsmith.data.store import Store
from draftsmith.errors import UserError, suggest
from draftsmith.files import recover
from draftsmith.heads.base import Head
from draftsmith.heads.folder import build_head, find_head, head_class, require_trust
from draftsmith.heads.own_layer import find_own_layer, names_own_layer
from draftsmith.layout import RunFolder
from draftsmith.paths import absolute
from draftsmith.run import record
from draftsmith.run.processes import Processes
from draftsmith.run.settings import merge, target_of_head, target_of_store
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device
from draftsmith.target.reasoning import Reasoning
from draftsmith.target.small_model import open_small_model
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoint, Checkpoints
from draftsmith.train.move import Move
from draftsmith.train.plan import TrainingPlan
from draftsmith.train.start import moved_head, new_head, warm_head


class Workspace:
    """Finds the target when it is first needed, and loads its weights later still, so that mistakes show at once."""

    def __init__(self, settings: Settings, model: Any = None, tokenizer: Any = None) -> None:
        """`model` is a target that the caller has loaded."""
        self.settings = settings
        self.model = model
        self.tokenizer = tokenizer
        self.has_loaded_model = model is not None
        self.folder = RunFolder(settings.config.folder)
        store = settings.config.data.store
        self.store_folder = Path(store).expanduser() if store else self.folder.store
        self.has_own_store = absolute(self.store_folder) == absolute(self.folder.store)
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        self.processes = Processes()

    @property
    def config(self) -> Config:
        return self.settings.config

    def save_settings(self, **more: Any) -> None:
        self.processes.on_main(lambda: record.save_settings(self.folder, self.overrides, **more))

    # The target

    @property
    def holds_target(self) -> bool:
        """Whether the target's weights are in memory now."""
        return "target" in vars(self)

    @functools.cached_property
    def source(self) -> ModelSource:
        settings = self.config.target
        if settings.device_map and self.processes.count > 1:
            raise UserError("target.device_map spreads one process over the GPUs. Start it without torchrun.")
        self.processes.connect(on_cpu=choose_device(settings.device).type == "cpu")
        if self.has_loaded_model:
            return ModelSource.from_model(self.model, self.tokenizer, settings)
        return ModelSource.find(self.target_settings())

    @functools.cached_property
    def target(self) -> Target:
        target = Target.load(self.source)
        dtype = str(target.dtype).removeprefix("torch.")
        log.info("Loaded %s on %s in %s. Runtime: %s.", target.spec.name, target.device, dtype, target.runtime)
        if (divergence := target.divergence()) is not None:
            log.info("Its KL divergence from the unquantised model is %.2g nats a token, on a short text.", divergence)
        return target

    def release_target(self) -> None:
        """Free the target's memory. It is loaded again if a later stage needs it."""
        vars(self).pop("target", None)
        gc.collect()
        if self.source.device.type != "cpu":
            torch.accelerator.empty_cache()

    def target_settings(self) -> TargetConfig:
        if self.has_loaded_model:
            return self.source.settings
        return replace(self.config.target, **nested(self._inherited_target()).get("target", {}))

    @property
    def overrides(self) -> Values:
        """What the run's folder is to remember."""
        return self.settings.overrides | ({} if self.has_loaded_model else self._inherited_target())

    def _inherited_target(self) -> Values:
        """What the settings leave open is taken from the head or the store that the run builds on."""
        given = within(self.settings.overrides, "target")
        if given.get("target.name") is None:
            given = without(given, "target.name")
        head = find_head(self._named_head) if self._named_head else self.own_head()
        inherited = target_of_head(head, given, is_own=not self._named_head) if head else {}
        if not inherited and "target.name" not in given:
            if store := self.existing_store():
                inherited = target_of_store(store)
            elif origin := self.config.train.init_from:
                inherited = target_of_head(find_head(origin), given, is_own=False)
        if self.processes.count > 1:
            inherited.pop("target.device_map", None)
        # To give any of the template's arguments is to give them all.
        return without(merge(inherited, given), *(".".join(key.split(".")[:2]) for key in given))

    # The store

    def existing_store(self) -> Store | None:
        return Store(self.store_folder) if Store.exists(self.store_folder) else None

    def read_store(self) -> Store:
        """All processes see the same rows, as none goes on to add any before all have read."""
        store = Store(self.store_folder)
        self.processes.wait_for_all()
        return store

    def require_store(self, otherwise: str) -> None:
        """A mistyped `data.store` must not pass for one that is yet to be made."""
        folder = self.store_folder
        if not self.has_own_store and not Store.exists(folder):
            hint = suggest(str(folder), [str(path) for path in folder.parent.glob("*") if Store.exists(path)])
            raise UserError(f"There is no store at {folder}.{hint} {otherwise}")

    def spec_of(self, store: Store) -> TargetSpec:
        """The store's target, which has the fingerprint, under the name that it goes by today."""
        return replace(store.spec, name=self.source.spec.name, adapter=self.source.spec.adapter)

    def resolve_data(self, config: Config) -> ResolvedDataConfig:
        """The `data.*` settings for this target and device."""
        source = self.source
        data = config.data.sized_for(source.device.type, source.spec.context, Reasoning(source.chat).is_on)
        # A server knows the model by the name that was typed, not by its path on this machine.
        return replace(data, server=replace(data.server, model=data.server.model or config.target.name))

    # The head

    def own_head(self) -> Path | None:
        recover(self.folder.head)
        return self.folder.head if self.folder.head.exists() else None

    @property
    def _named_head(self) -> str | None:
        """`drafter.head`, unless only the target can tell what that is."""
        name = self.config.drafter.head
        return None if names_own_layer(name) else name

    @functools.cached_property
    def own_layer(self) -> Path | None:
        """The folder with the target's own drafting layer, if that is the kind of head that the settings choose."""
        config = self.config
        is_chosen = names_own_layer(config.drafter.head) or head_class(config.head["_target_"]).ships_with_target
        return find_own_layer(self.source.spec) if is_chosen else None

    def chosen_head(self) -> Path | None:
        """The head to decode with: `drafter.head`, the run's own, or the target's. `drafter.head=null` is none."""
        if self._named_head:
            return find_head(self._named_head)
        if self.settings.is_set("drafter.head"):
            return self.own_layer if self.config.drafter.head else None
        own = self.own_head()
        return find_head(own) if own else self.own_layer

    @functools.cached_property
    def named_proxy(self) -> ModelSource | None:
        """The model that `train.proxy` names, if it names one. It is refused unless it has the target's tokenizer."""
        config = self.config
        if config.train.proxy in (None, "auto"):
            return None
        return open_small_model(self.source, str(config.train.proxy), config.target.trust_remote_code)

    @functools.cached_property
    def move(self) -> Move | None:
        """Another model's head that training begins with. A proxy phase sets its own."""
        name = self.config.train.init_from
        return Move.find(name, self.source, self.named_proxy) if name else None

    def starting_head(self, target: TargetSpec, supervised_tokens: int | None) -> Head:
        """The head that training begins with: a new one, or a warm start."""
        config = self.config
        options = {key: value for key, value in config.head.items() if self.settings.is_set(f"head.{key}")}
        stored_layers = Manifest.read(self.store_folder).layers if Store.exists(self.store_folder) else ()
        if self.move:
            # A proxy's head was built from these very options.
            options = options if config.train.init_from else within(options, "taps")
            return moved_head(self.move, target, options, stored_layers)
        if origin := config.train.init_from or self.own_layer:
            return warm_head(str(origin), target, options, config.target.trust_remote_code)
        return new_head(config.head, target, config.train, supervised_tokens, stored_layers)

    def planned_head(self, target: TargetSpec, plan: TrainingPlan, checkpoint: Checkpoint) -> Head:
        require_trust(plan.head_options["_target_"], checkpoint.folder, self.config.target.trust_remote_code)
        return build_head(target, plan.head_options)

    def sketch_head(self, target: TargetSpec, tokens: int | None = None, checkpoint: Checkpoint | None = None) -> Head:
        """The starting head, or the checkpoint's, without new weights: to check and size it before any long work."""
        if checkpoint and checkpoint.plan:  # The head that it started from may be gone.
            with torch.device("meta"):
                return self.planned_head(target, checkpoint.plan, checkpoint)
        is_trained = self.move or self.config.train.init_from or self.own_layer
        with torch.device("cpu" if is_trained else "meta"):
            return self.starting_head(target, tokens)
