"""The small model beside the head: what is compared, and what is then served."""

import json
import shlex
import shutil
from types import SimpleNamespace

import pytest
from conftest import PINNED
from serving import ask, serving
from tiny import make_head, save_model

import draftsmith
from draftsmith.cli.main import main
from draftsmith.conf.loader import load_settings
from draftsmith.conf.values import from_command_line
from draftsmith.eval.results import Results
from draftsmith.heads.folder import save_head
from draftsmith.run import decoding
from draftsmith.run.drafters import open_drafters, serving_commands
from draftsmith.run.workspace import Workspace

QUICK = ["eval.limit=2", "eval.max_new_tokens=6", "eval.baselines=[]", "tree.nodes=4"]
HEAD, MODEL, BOTH = MIXES = ["head+lookup", "model+lookup", "head+model+lookup"]
WRONG = {"question": 1, "turn": 1, "position": 3, "logit_gap": 0.9, "near_tie": False}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def evaluated(trained, tmp_path_factory):
    """A run that had a proxy, evaluated by a command that does not name it."""
    root = tmp_path_factory.mktemp("mixes")
    small = save_model(root / "small", num_hidden_layers=1)
    shutil.copytree(trained, root / "run")
    edit(root / "run/draftsmith.json", lambda record: record["settings"].update({"train.proxy": str(small)}))
    assert main(["eval", f"output_dir={root / 'run'}", *QUICK]) == 0
    return root


@pytest.fixture
def here(evaluated, tmp_path):
    folder = shutil.copytree(evaluated / "run", tmp_path / "run")
    small = shutil.copytree(evaluated / "small", tmp_path / "small")
    edit(folder / "results.json", lambda content: content["config"]["drafter"].update(model=str(small)))
    edit(folder / "draftsmith.json", lambda record: record["settings"].update({"train.proxy": str(small)}))

    def workspace(*words):
        return Workspace(load_settings(from_command_line([f"output_dir={folder}", "tree.nodes=4", *words])))

    def rank(*mixes, wrong=None):
        """Have these mixes be the fastest, in this order."""

        def change(content):
            for entry in content["results"]:
                entry["speedup"] = 9 - mixes.index(entry["drafter"]) if entry["drafter"] in mixes else 0.5
                entry["differences"] = [WRONG] if entry["drafter"] == wrong else []

        edit(folder / "results.json", change)
        return Results.read(folder)

    def served(*words):
        return "+".join(decoding.open_llm(workspace(*words)).names)

    return SimpleNamespace(folder=folder, small=small, workspace=workspace, rank=rank, served=served)


def test_three_mixes_are_measured_and_only_the_named_one_is_gated(evaluated, here):
    results = Results.read(evaluated / "run")
    assert [entry.drafter for entry in results.results] == MIXES
    assert all(entry.identical_outputs == 2 for entry in results.results)
    page = (evaluated / "run/report.html").read_text()
    assert "small model: small;" in page and str(evaluated) not in page

    edit(here.folder / "results.json", lambda content: content["config"]["eval"].update(min_speedup=1.0))
    assert not here.rank(HEAD).shortfalls
    assert [line.partition(",")[0] for line in here.rank(MODEL, BOTH).shortfalls] == [HEAD]


def test_what_the_user_names_decides_what_is_compared(here, evaluated):
    def mixes(*words):
        return ["+".join(mix) for mix in open_drafters(here.workspace(*words)).mixes]

    assert mixes(f"drafter.model={evaluated / 'small'}") == [BOTH, HEAD, MODEL]
    assert mixes("drafter.lookup=false") == ["head", "model", "head+model"]
    assert mixes("eval.drafters=[model]") == MIXES
    for word in ("drafter.model=null", "train.proxy=null", "eval.drafters=[head]", f"drafter.head={evaluated / 'run'}"):
        assert mixes(word) == [HEAD]


def test_run_tunes_and_measures_a_named_model(on_store, evaluated, tmp_path, cli):
    cli("run", *on_store, *QUICK, "train.max_steps=1", f"drafter.model={evaluated / 'small'}", f"output_dir={tmp_path}")
    assert [entry.drafter for entry in Results.read(tmp_path).results] == [BOTH, HEAD, MODEL]


@pytest.mark.parametrize("mix", MIXES)
def test_the_fastest_mix_is_served_and_the_printed_commands_name_it(mix, here):
    results = here.rank(mix)
    assert results.best.drafter == mix and ("small model" in results.verdict) == ("model" in mix)
    assert here.served() == mix
    command, python = (line.partition(": ")[2] for line in serving_commands(here.workspace(), results))
    (here.folder / "results.json").unlink()
    assert here.served(*shlex.split(command)[2:]) == mix
    scope = {"draftsmith": draftsmith}
    exec(python, scope)
    assert scope["decoder"]._llm.names == mix.split("+")


def test_the_server_answers_with_it(here, caplog):
    here.rank(MODEL)
    with serving(f"output_dir={here.folder}") as served:
        assert ask(served).usage.completion_tokens
    assert "Drafters: model, lookup." in caplog.text


def test_settings_win_over_the_measurement(here):
    here.rank(MODEL)
    assert here.served("drafter.model=null") == here.served(f"drafter.head={here.folder}") == HEAD
    assert here.served(f"drafter.model={here.small}") == BOTH
    assert here.served("drafter.lookup=false") == "model"


def test_a_mix_with_wrong_output_never_wins(here):
    results = here.rank(BOTH, MODEL, wrong=BOTH)
    assert results.best.drafter == here.served() == MODEL


def test_a_later_evaluation_of_one_mix_changes_nothing(here, cli):
    here.rank(MODEL)
    cli("eval", f"output_dir={here.folder}", *QUICK, "eval.drafters=[head]")
    assert here.served() == MODEL


@pytest.mark.parametrize("change", ["retrained", "precision", "no model", "no weights", "other weights", "damaged"])
def test_a_choice_that_no_longer_holds_leaves_the_head(change, here, target, caplog):
    here.rank(MODEL)
    words = []
    if change == "retrained":
        shutil.rmtree(here.folder / "head")
        save_head(make_head(target, "eagle3"), here.folder / "head")
        words = [f"target.name={Results.read(here.folder).environment.target}", *PINNED]
    elif change == "precision":
        words = ["target.dtype=bfloat16"]
    elif change == "no model":
        shutil.rmtree(here.small)
    elif change == "no weights":
        (here.small / "model.safetensors").unlink()
    elif change == "other weights":  # which shows only on loading
        edit(here.small / "config.json", lambda config: config.update(num_hidden_layers=2))
    else:
        (here.folder / "results.json").write_text("{")
    assert here.served(*words) == HEAD
    reasons = {"retrained": "", "precision": "another precision", "damaged": "cannot be read"}
    assert reasons.get(change, "Going on without the small model") in caplog.text
