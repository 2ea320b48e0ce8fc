"""What a subclass of a built-in head inherits: the recipe, and the CPU kernel and exports if it computes the same."""

from typing import ClassVar

import pytest
import torch
from tiny import HEADS, make_head
from torch import nn

from draftsmith import UserError
from draftsmith.export import exporter
from draftsmith.export.config import ExportConfig
from draftsmith.export.portability import portability_warnings
from draftsmith.heads.dflash import DFlash
from draftsmith.heads.dspark import DSpark
from draftsmith.heads.eagle import Eagle
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.folder import build_head, save_head
from draftsmith.heads.layers import LayerShape
from draftsmith.heads.medusa import Medusa
from draftsmith.heads.recipe import default_settings, resolve_options
from draftsmith.integrations.target import ExportTarget
from draftsmith.target.config import TargetConfig


class OwnRecipe(Eagle3):
    default_settings: ClassVar = {"train.loss.hard": 0.5}
    fitted_lr_factor = 1.0

    def fit_start_in_pieces(self, pieces):
        pass

    def describe(self):
        return "a helper that drafting never calls"


class OwnDefaults(Eagle3):
    def __init__(self, target, depth=2, vocab_size=100):
        super().__init__(target, depth=depth, vocab_size=vocab_size, norm_before_fc=True)


class HidesAnOption(Eagle3):
    def __init__(self, target):
        super().__init__(target, norm_before_residual=True)


class PlainMedusa(Medusa):
    pass


class PlainEagle(Eagle):
    pass


class PlainDSpark(DSpark):
    pass


class OwnFuse(Eagle3):
    def fuse(self, features):
        return 2 * super().fuse(features)


class Doubling:
    def embed(self, tokens):
        return 2 * super().embed(tokens)


class MixedIn(Doubling, Eagle3):
    pass


class OwnSlot(DFlash):
    first_slot = 0


class Edited(Eagle3):
    """Its constructor makes one of the `EDITS`."""

    def __init__(self, target, edit):
        super().__init__(target)
        EDITS[edit](self)


EDITS = {
    "replaces norm": lambda head: setattr(head, "norm", nn.LayerNorm(32, bias=False)),
    "changes norm.eps": lambda head: setattr(head.norm, "eps", 0.1),
    "changes norm_output": lambda head: setattr(head, "norm_output", True),
    "changes rotary": lambda head: setattr(head, "rotary", LayerShape.like(head.target, {"rope_theta": 9}).rotary(512)),
    "changes fc.forward": lambda head: setattr(head.fc, "forward", lambda x: x[:, :32]),
    "hooks into fc": lambda head: head.fc.register_forward_hook(lambda module, inputs, output: 2 * output),
    "adds fc.bias": lambda head: setattr(head, "fc", nn.Linear(96, 32)),
    "adds to layers": lambda head: head.layers.append(nn.Identity()),
}


def subclass(target, name, **options):
    return make_head(target, f"{__name__}.{name}", **options)


def exported(head, engine, model_dir, folder):
    save_head(head, folder / "head")
    exporter.export(
        head,
        folder / "head",
        ExportTarget.of(head.target, TargetConfig(str(model_dir))),
        ExportConfig(engine),
        folder / engine,
    )
    return {file.name: file.read_bytes() for file in (folder / engine).iterdir() if file.name != "README.md"}


def test_a_subclass_has_its_parents_recipe_under_its_own(target):
    head = {"head.vocab_size": "auto", "head.shape": "auto"}
    training = {"train.output_lr_factor": 0.1, "train.position_skip": 2048}
    assert default_settings(OwnRecipe) == head | training | {"train.loss.hard": 0.5}
    assert default_settings(OwnDefaults) == training  # it sets one option itself, and does not take the other
    assert default_settings(PlainDSpark)["train.loss.lk_hybrid"] == 1.0
    assert OwnRecipe.freezes_output(1000) and not OwnRecipe.freezes_output(None)
    options = {"_target_": f"{__name__}.OwnRecipe", "shape": "auto"}
    assert resolve_options(options, target.spec)["shape"]["rope_theta"] == 1e10
    assert "rope_theta" not in resolve_options(options, target.spec, fitted_start=False)["shape"]


@pytest.mark.parametrize(
    ("name", "parent", "options", "engine"),
    [
        ("OwnRecipe", "eagle3.Eagle3", {}, "vllm"),
        ("OwnDefaults", "eagle3.Eagle3", {"depth": 2, "vocab_size": 100, "norm_before_fc": True}, "gguf"),
        ("OwnDefaults", "eagle3.Eagle3", {"depth": 2, "vocab_size": 100, "norm_before_fc": True}, "speculators"),
        ("PlainMedusa", "medusa.Medusa", {}, "vllm"),
        ("PlainEagle", "eagle.Eagle", {}, "sglang"),
        ("PlainDSpark", "dspark.DSpark", {}, "gguf"),
    ],
)
def test_a_subclass_that_computes_the_same_exports_as_its_parent(
    name, parent, options, engine, target, model_dir, tmp_path
):
    head = subclass(target, name)
    built_in = make_head(target, f"draftsmith.heads.{parent}", **options)
    assert portability_warnings(head) == []
    assert exported(head, engine, model_dir, tmp_path / "a") == exported(built_in, engine, model_dir, tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("OwnFuse", {}, "overrides fuse"),
        ("MixedIn", {}, "overrides embed"),
        ("OwnSlot", {}, "overrides first_slot"),
        *[("Edited", {"edit": edit}, edit) for edit in EDITS],
    ],
)
def test_any_other_has_no_kernel_and_is_refused_with_the_reason(name, options, reason, target, model_dir, tmp_path):
    head = subclass(target, name, **options)
    assert head.kernel_layers() is None
    assert f"as it {reason}" in portability_warnings(head)[0]
    with pytest.raises(UserError, match=f"{name} {reason}"):
        exported(head, "vllm", model_dir, tmp_path)
    assert not (tmp_path / "vllm").exists()


def test_an_option_that_a_subclass_sets_for_itself_still_counts(target):
    head = subclass(target, "HidesAnOption")
    assert head.kernel_layers() is None
    assert portability_warnings(head) == [
        "This head will not export to sglang: it ignores head.norm_before_residual=true."
    ]


def test_which_heads_the_kernel_can_run(target):
    assert {name for name in HEADS if make_head(target, name).kernel_layers()} == {"eagle3", "eagle3.1"}
    assert subclass(target, "OwnRecipe").kernel_layers() and subclass(target, "OwnDefaults").kernel_layers()


def test_kernel_layers_follow_modules_that_are_swapped_after_packing(target):
    head = make_head(target, "eagle3")
    layers = head.kernel_layers()
    head.fc = nn.Linear(96, 5)
    head.lm_head = nn.Identity()
    assert layers.output() is head.lm_head
    assert layers.fuse(torch.ones(2, 3, 32)).shape == (2, 5)
    positions = torch.arange(9)
    cos, sin = target.model.model.rotary_emb(torch.zeros(1), positions[None])
    torch.testing.assert_close(layers.rotary(positions), (cos[0], sin[0]))


def test_judging_a_subclass_draws_no_random_numbers(target):
    """It is judged before training, which must not depend on that."""
    head = build_head(target.spec, {"_target_": f"{__name__}.PlainDSpark"})
    before = torch.get_rng_state()
    assert portability_warnings(head) == []
    assert torch.equal(torch.get_rng_state(), before)
