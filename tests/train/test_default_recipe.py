"""The default recipe: the split of the budget, and a head that suits its data."""

from dataclasses import replace

import pytest
import torch
from conftest import SMALL_DATA

from draftsmith.data.store import Store
from draftsmith.heads.recipe import DEFAULT_HEAD
from draftsmith.run.budget import Pace
from draftsmith.train.config import TrainConfig
from draftsmith.train.optimizers import orthogonalise
from draftsmith.train.start import new_head

AUTO = {"_target_": DEFAULT_HEAD, "vocab_size": "auto", "shape": "auto"}


@pytest.mark.parametrize(("data_rate", "share"), [(500, 0.5), (1500, 0.25), (1, 0.8), (1e9, 0.15)])
def test_data_gets_the_time_that_leaves_training_two_epochs(data_rate, share):
    assert Pace(training=1000, writing=1).data_share(data_rate) == share


@pytest.mark.parametrize(("training_rate", "seconds"), [(1e-6, 150), (1e12, 800)])
def test_the_measured_pace_sets_the_time_for_data(training_rate, seconds, model_dir, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(Pace, "measure", lambda *_, **__: Pace(training_rate, writing=100))
    cli("data", f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA, "budget=1000s")
    assert Store(tmp_path / "data").manifest.finished.planned_seconds == pytest.approx(seconds)


def test_the_forecast_names_a_budget_that_is_too_small():
    pace = Pace(training=400, writing=100)
    assert "roughly 40,000 supervised tokens and 100 training steps. That is too few" in pace.forecast(600, 768)
    assert pace.forecast(6000, 768).endswith("1,000 training steps.")


def test_a_small_head_gets_its_whole_mlp_with_plenty_of_data(target):
    spec = replace(target.spec, intermediate_size=128)
    sizes = [new_head(AUTO, spec, TrainConfig(), tokens).shape.intermediate_size for tokens in (2_000_000, 3_000_000)]
    assert sizes == [64, 128]


def test_a_wide_head_suits_its_data_and_its_store(target):
    spec = replace(target.spec, hidden_size=2048, intermediate_size=8192, num_layers=24)
    with torch.device("meta"):
        little = new_head(AUTO, spec, TrainConfig(), 30_000)
        plenty = new_head(AUTO, spec, TrainConfig(), 5_000_000, stored_layers=(2, 12, 23, 24))
    assert (little.shape.intermediate_size, little.taps) == (2048, (2, 18, 23))
    assert (plenty.shape.intermediate_size, plenty.taps) == (8192, (2, 12, 23))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int16"])
@pytest.mark.parametrize("columns", [64, 640])
def test_muon_orthogonalises_each_block_of_rows(precision, columns):
    gradient = torch.randn(384, columns, generator=torch.Generator().manual_seed(0))
    gradient[192:] *= 1000
    singular_values = torch.linalg.svdvals(orthogonalise(gradient, precision).float().view(2, 192, columns))
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.3
