import dataclasses
import io
import json
import shlex
import subprocess
import sys

import pytest
import settings_page
from conftest import load_config
from tiny import reference, save_model, write_rows

import draftsmith
from draftsmith.cli.commands import _prompt_text
from draftsmith.cli.main import main
from draftsmith.cli.usage import COMMANDS
from draftsmith.conf.reference import all_settings
from draftsmith.conf.values import to_yaml
from draftsmith.target.source import ModelSource

AWKWARD = "a=b, 'c' \"d\" ${e} \\${f} [g] {h: 1} é"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"draftsmith {command} {COMMANDS[command].examples[0]}" in capsys.readouterr().out
    for example in COMMANDS[command].examples:
        load_config([word for word in shlex.split(example) if "=" in word])


def test_prompts_and_paths_arrive_as_typed(tmp_path):
    path = AWKWARD.replace("$", "")
    config = load_config([f"prompt={AWKWARD}", f"data.system={AWKWARD}", f"data.path={path}", "output_dir=1e3"])
    assert (config.prompt, config.data.system, config.data.path, config.output_dir) == (AWKWARD, AWKWARD, path, "1e3")
    (tmp_path / "saved.yaml").write_text(to_yaml(dataclasses.asdict(config)))
    assert load_config([], str(tmp_path / "saved.yaml")) == config


@pytest.mark.parametrize("choice", ["head: hydra", "defaults:\n  - override /head: hydra"])
def test_the_command_line_wins_over_a_file(choice, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"{choice}\nbudget: 2h\nseed: 3\ntrain:\n  lr: 1e-3\n")
    config = load_config(["seed=4", "head.depth=2"], str(tmp_path / "mine.yaml"))
    assert (config.seconds, config.seed, config.train.lr, config.head["depth"]) == (7200, 4, 1e-3, 2)
    assert config.head["_target_"].endswith("Hydra")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train?"),
        ("run buget=1m", "Did you mean budget?"),
        ("run max_steps=3", "Did you mean train.max_steps?"),
        ("run train.learning_rate=1e-3", "Did you mean train.lr?"),
        ("run learning_rate=1e-3", "Did you mean train.lr?"),
        ("run train.gradient_norm=1", "Did you mean train.clip?"),
        ("run head=egle3", "Did you mean eagle3?"),
        ("run head.stepz=3", "Did you mean head.steps?"),
        ("run budget=ten", "with a unit"),
        ("run train.max_steps=many", "Bad value for train.max_steps"),
        ("run train.loss.depth_weights=[0]", "Every depth has weight 0"),
        ("run train.accumulation=1000000000", "must be at most"),
        ("run seed=99999999999999999999999", "is too large"),
        ("train data.store=[a,b]", "one folder, not a list"),
        ("run tree.nodes=0", "tree.nodes must be"),
        ("run --config absent.yaml", "Could not read --config"),
        ("run target.name=/no/such/model", "Could not open the model"),
        ("run target.device=cuda:99", "cannot be used here"),
        ("run data.path=absent.jsonl", "No data file was found at absent.jsonl"),
        ("run eval.path=absent.jsonl", "No data file was found at absent.jsonl"),
        ("run eval.path=long.jsonl", "Row 1 of long.jsonl has 9"),
        ("eval drafter.head=absent", "There is no head at absent"),
        ("eval drafter.head=TRAINED target.name=wide", "was made for"),
        ("generate prompt=" + "a" * 600, "the context of"),
        ("export drafter.head=TRAINED", "Choose a format"),
        ("report long.jsonl", "holds no evaluation"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_get_a_short_error_before_any_long_work(
    words, message, model_dir, trained, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "long.jsonl", [{"prompt": "a" * 900}])
    save_model(tmp_path / "wide", hidden_size=64)
    monkeypatch.setattr(ModelSource, "load_model", None)
    command, *rest = words.replace("TRAINED", str(trained)).split()
    said = cli(command, f"target.name={model_dir}", *rest, status=2).err
    assert message in said and len(said.split("Error:")[1]) < 600


def test_generate_streams_what_the_model_would_say(trained, target, cli):
    said = cli(
        "generate", f"drafter.head={trained}", f"prompt={AWKWARD}", "generate.max_new_tokens=20", "target.dtype=float32"
    )
    assert said.out == target.chat.decode(reference(target.model, target.chat.prompt_tokens(AWKWARD), 20)) + "\n"
    assert "acceptance length" in said.err


def test_a_piped_prompt_loses_its_byte_order_mark_and_must_be_utf8(monkeypatch):
    def piped(encoding):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Café\n".encode(encoding)), "utf-8"))
        return _prompt_text(None)

    assert piped("utf-8-sig") == "Café"
    with pytest.raises(draftsmith.UserError, match="Save it as UTF-8"):
        piped("utf-16")


def test_tuning_is_stored_and_used(model_dir, tmp_path, cli):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}"]
    cli("tune", *words)
    tuning = json.loads((tmp_path / "tuning.json").read_text())
    assert tuning["nodes"] == max(tuning["trials"], key=lambda trial: trial["speedup"])["nodes"]
    (tmp_path / "tuning.json").write_text(json.dumps(tuning | {"nodes": 7}))
    cli("eval", *words, "eval.limit=1", "eval.max_new_tokens=4")
    assert json.loads((tmp_path / "results.json").read_text())["results"][0]["nodes"] == 7


def test_the_settings_page_is_what_the_fields_say():
    assert [setting.key for setting in all_settings() if not setting.meaning] == []
    assert settings_page.PAGE.read_text() == settings_page.render(), "run scripts/settings_page.py"


def test_help_shows_only_the_commands_own_keys_with_their_meaning(capsys):
    shown = {}
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        shown[command] = capsys.readouterr().out
    assert "  train.clip=1.0\n      The largest gradient norm.\n" in shown["train"]
    assert [name for name, text in shown.items() if "  train.lr=" in text] == ["run", "train"]
    assert [name for name, text in shown.items() if "  export.format=" in text] == ["export"]
    assert [setting.key for setting in all_settings() if f"  {setting.key}=" not in "".join(shown.values())] == []


def test_help_and_a_mistyped_key_do_not_wait_for_torch():
    program = (
        "import sys; from draftsmith.cli.main import main; main(['run', 'buget=1m']); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def test_a_short_run_on_a_real_model(tmp_path, cli):
    name, words = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["data.rows=24", "data.max_new_tokens=48", "train.max_steps=16", "train.batch_tokens=256"],
    )
    said = cli(
        "run",
        f"target.name={name}",
        "target.dtype=float32",
        f"output_dir={tmp_path}",
        *words,
        "eval.limit=2",
        "eval.max_new_tokens=32",
    )
    (entry,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert entry["identical_outputs"] == entry["identical_to_generate"] == entry["prompts"] == 2
    assert "vs generate" in said.out and said.out.endswith(f"Head: {tmp_path / 'head'}\n")
    decoder = draftsmith.load(name, tmp_path / "head", nodes=16, dtype="float32")
    output = decoder.generate([{"role": "user", "content": "What is the sea made of?"}], max_new_tokens=48)
    assert output.acceptance_length > 1.15 and "sea" in output.text


def test_optional_libraries_are_imported_only_when_used():
    optional = "{'datasets', 'peft', 'wandb', 'fastapi'}"
    program = f"import sys, draftsmith.cli.commands; print({optional} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_program_that_ends_with_a_live_decoder_ends_quietly(model_dir):
    program = f"import draftsmith; decoder = draftsmith.load({str(model_dir)!r}); decoder.generate([3, 4, 5], 40)"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "Traceback" not in ended.stderr
