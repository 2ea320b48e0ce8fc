"""`eval.engine` from the command line to the export, against servers that replay the real engines' answers."""

import json
import shlex
import shutil
import weakref
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from replaying import RECORDED, Replay, plan_for
from tiny import make_head, make_target, save_model, write_rows

from draftsmith import Run
from draftsmith.eval import runner
from draftsmith.eval.engines.server import PROBE_TEXT, ServerProcess
from draftsmith.eval.evaluate import training_curve
from draftsmith.eval.results import Results
from draftsmith.heads.folder import save_head
from draftsmith.redaction import redact_words
from draftsmith.run import decoding, engines
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target

PROMPTS = [f"Count to {number}." for number in range(10)]
QUICK = {"eval.max_new_tokens": 6, "eval.baselines": [], "tree.nodes": 3, "target.dtype": "float32"}
ONE_SETTING = {"eval.drafted": 3, "eval.concurrency": 1, "eval.levers": False, "eval.side_by_side": True}
FASTER = ("--plain-seconds", "0.08")
SLOWER = ("--head-seconds", "0.08")
SECRET = "hf_not-for-sharing"


def as_words(settings):
    return [f"{key}={value}" for key, value in settings.items() if value is not None]


def replay_for(target, engine, folder):
    """The recorded answers, given to the tiny model's prompts."""
    recording = json.loads((RECORDED / f"{engine}.json").read_text())
    recording["probe"] = target.chat.tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
    recording["prompts"] = [target.chat.prompt_tokens(prompt) for prompt in PROMPTS]
    recording["pages"] = {"/props": {"build_info": "b77-abc"}}
    for side in ("plain", "drafting"):
        recording[side]["answers"] *= 3
    (folder / "recording.json").write_text(json.dumps(recording))
    return Replay(engine, folder, folder / "recording.json")


@pytest.fixture
def here(trained, target, tmp_path, cli):
    """A run folder with a head, and the command that evaluates it in a replaying llama.cpp."""
    folder = tmp_path / "run"
    shutil.copytree(trained / "head", folder / "head")
    replay = replay_for(target, "llama.cpp", tmp_path)
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    own = QUICK | {"output_dir": folder, "eval.path": path}

    def evaluate(*flags, status=0, **changes):
        engine = {"eval.engine": "llama.cpp", "eval.engine_command": shlex.join(replay.words(*flags))}
        changed = {key.replace("__", "."): value for key, value in changes.items()}
        return cli("eval", *as_words(own | engine | ONE_SETTING | changed), status=status)

    return SimpleNamespace(folder=folder, replay=replay, evaluate=evaluate, own=as_words(own))


def head_in(command):
    words = shlex.split(command, comments=True)
    return Path(words[words.index("-md") + 1])


def test_a_gain_is_measured_advised_and_exported(here, cli, tmp_path):
    said = here.evaluate(
        *FASTER, "--hf-token", SECRET, eval__drafted=2, eval__concurrency="[1,5]", eval__min_speedup=1.1
    )
    results = Results.read(here.folder)
    one, five = results.engine
    assert [(entry.name, entry.drafted, entry.concurrency) for entry in (one, five)] == [("head", 2, 1), ("head", 2, 5)]
    assert one.speedup_interval[0] <= one.speedup <= one.speedup_interval[1]
    assert results.verdict.startswith("Use this head in llama.cpp b77-abc here")
    assert results.verdict in said.out and f"Serve it with: {one.command}" in said.out
    row = next(line for line in said.out.splitlines() if line.split()[:3] == ["head", "2", "1"])
    assert row.split()[3:5] == [f"{one.acceptance_length:.2f}", f"{results.chain[1].acceptance_length:.2f}"]
    assert head_in(one.command).is_file()

    requests = [event["request"] for event in here.replay.events("request")]
    assert {tuple(request["prompt"]) for request in requests} == set(map(tuple, here.replay.recording["prompts"]))
    assert {request["n_predict"] for request in requests} == {6}
    here.replay.assert_nothing_is_left()
    page = (here.folder / "report.html").read_text()
    assert "Speed-up against load" in page and "-md head.gguf" in page and str(tmp_path) not in page
    assert not list(here.folder.glob("unfinished-eval-*"))

    # A later evaluation without the engine does not make the export forget it.
    cli("eval", *here.own, "eval.limit=1")
    assert "engine" not in json.loads((here.folder / "results.json").read_text())
    exported = Run(here.folder).export("gguf")
    assert exported.use_head and exported.advice.startswith("Use this head in llama.cpp b77-abc")
    own_path = one.command.replace(str(head_in(one.command)), str(exported.folder / "head.gguf"))
    assert exported.command == f"{own_path}  # HIDDEN stands for a secret that was not stored"
    assert head_in(exported.command).read_bytes() == head_in(one.command).read_bytes()
    card = (exported.folder / "README.md").read_text()
    assert "Use this head in llama.cpp" in card and "--spec-draft-n-max 2" in card and str(tmp_path) not in card
    assert Run(here.folder).export("vllm").use_head is None

    merged = cli("report", here.folder / "earlier-evals/001", here.folder, f"output_dir={tmp_path / 'both'}").out
    assert "001: Speed in llama.cpp b77-abc" in merged and "001: Use this head" in merged
    assert SECRET not in said.out + said.err
    assert not [path for path in here.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_slowdown_fails_the_gate_and_the_export_says_so(here, cli, target, monkeypatch):
    summary = {}
    tracker = SimpleNamespace(run=SimpleNamespace(summary=summary), finish=lambda: None)
    monkeypatch.setattr(decoding, "start_wandb", lambda *_: tracker)
    monkeypatch.setattr(decoding, "log_report", lambda *_: None)
    said = here.evaluate(*SLOWER, eval__limit=4, eval__min_speedup=0.9, track__wandb=True, status=1)
    results = Results.read(here.folder)
    (entry,) = results.engine
    assert results.shortfalls == [
        f"The head in llama.cpp b77-abc has speedup {entry.speedup:.2f}, below eval.min_speedup=0.9."
    ]
    headline = results.verdict.splitlines()[0]
    assert headline.startswith("Do not use this head in llama.cpp") and "too few prompts: 4" in headline
    assert headline in said.out
    assert summary["eval/llama.cpp/head, 3 drafted, 1 at once/speedup"] == entry.speedup

    said = cli("export", f"output_dir={here.folder}", "export.format=gguf", "export.dtype=float32").out
    assert "Do not use this head in llama.cpp" in said and "Serve it with" not in said
    assert "This export has export.dtype=float32" in said
    assert head_in(said.splitlines()[-1]) == here.folder / "export/gguf/head.gguf"
    assert "Do not use this head in llama.cpp" in (here.folder / "export/gguf/README.md").read_text()

    save_head(make_head(target, "eagle3"), here.folder / "other")
    target_name = results.environment.target
    other = Run(here.folder, target_name, settings={"drafter.head": here.folder / "other"}).export("gguf")
    assert other.use_head is None


def test_a_small_model_that_beats_the_head_is_what_is_advised(here, cli, tmp_path):
    small = save_model(tmp_path / "small", num_hidden_layers=1)
    here.evaluate("--plain-seconds", "0.15", *SLOWER, drafter__model=small, eval__limit=4)
    results = Results.read(here.folder)
    head, model = results.engine
    assert (model.name, model.uses_head, results.engine_advice[0].speedup) == ("small model", False, head.speedup)
    assert results.verdict.startswith("Use the small model, and not this head, in llama.cpp")
    assert f"Serve it with: {model.command}" in results.verdict
    assert "--spec-type draft-simple" in model.command and head_in(model.command).read_bytes()[:4] == b"GGUF"
    assert model.command in cli("export", f"output_dir={here.folder}", "export.format=gguf").out


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", """--speculative-config '{"method": "draft_model", "model": "SMALL", "num_speculative_tokens": 3}'"""),
        ("sglang", "--speculative-algorithm STANDALONE --speculative-draft-model-path SMALL"),
    ],
)
def test_other_engines_take_the_small_model_as_it_is_if_the_sizes_agree(engine, flags, model_dir, tmp_path):
    workspace = Run(tmp_path / "run", model_dir)._workspace

    def plan_with(folder):
        plan = plan_for(engine, "env", drafted=3)
        engines.export_draft_model(workspace, plan, ModelSource.find(TargetConfig(name=str(folder))))
        return plan

    (mode,) = [mode for mode in plan_with(model_dir).modes() if mode.name.startswith("small model")]
    assert shlex.join(mode.flags).startswith(flags.replace("SMALL", str(model_dir)))
    padded = plan_with(save_model(tmp_path / "padded", vocab_size=320))
    assert list(padded.exports) == ["head"] and "320 and 259" in padded.skipped["small model"]


def test_an_unmeasured_export_says_how_to_measure(here, cli):
    said = cli("export", f"output_dir={here.folder}", "export.format=gguf").out
    assert "Speed in llama.cpp is unknown" in said
    assert "--no-spec-draft-backend-sampling" in said.splitlines()[-1]
    command = next(line for line in said.splitlines() if line.startswith("draftsmith eval"))
    assert shlex.split(command)[2:] == [
        f"output_dir={here.folder}",
        "eval.engine=llama.cpp",
        "eval.engine_command=llama-server -m TARGET.gguf",
    ]
    assert "Speed in llama.cpp is unknown" in (here.folder / "export/gguf/README.md").read_text()


def test_an_engine_that_fails_costs_nothing_of_our_own_measurement(here, monkeypatch):
    said = here.evaluate("--fault", "crash", "--hf-token", SECRET, eval__limit=2, eval__min_speedup=0.01, status=2)
    assert "unknown model architecture" in said.err and "own measurement is kept" in said.err
    assert SECRET not in said.err
    kept = Results.read(here.folder)
    assert kept.verdict.startswith("Speed in llama.cpp is unknown") and kept.chain and kept.shortfalls
    (first_export,) = here.folder.glob("export/measured/*/head.gguf")
    content = first_export.read_bytes()

    monkeypatch.setattr(runner, "ask", lambda *_: pytest.fail("a finished question was decoded again"))
    monkeypatch.setattr("draftsmith.integrations.llama_cpp.LlamaCpp.other_modes", lambda *_: [])
    here.evaluate(eval__limit=2, eval__levers=True, export__dtype="float32")
    results = Results.read(here.folder)
    assert results.results == kept.results
    sizes = {entry.name: head_in(entry.command).stat().st_size for entry in results.engine}
    assert sizes["quantised head"] < sizes["head"]
    assert first_export.read_bytes() == content


def test_from_python_the_target_is_released_before_the_engine_starts(here, target, tmp_path, monkeypatch):
    held = []
    load = Target.load
    measure = engines.Measurement.run

    def watched_load(source):
        loaded = load(source)
        held.extend(weakref.ref(part) for part in (loaded.model, loaded.frozen.embedding, loaded.backend))
        return loaded

    def watched_measure(*arguments):
        assert held and not any(part() is not None for part in held)
        return measure(*arguments)

    monkeypatch.setattr(Target, "load", watched_load)
    monkeypatch.setattr(engines.Measurement, "run", watched_measure)
    replay = replay_for(target, "vllm", tmp_path)
    engine = {"eval.engine": "vllm", "eval.engine_command": shlex.join(replay.words()), "eval.temperature": [0, 1]}
    run = Run(here.folder, settings=QUICK | ONE_SETTING | engine)
    results = run.evaluate(PROMPTS[:2])
    assert results.content == Results.read(here.folder).content
    assert (results.engine[0].prompts, results.engine_advice[0].title) == (2, "vLLM")
    assert any("only in greedy decoding" in warning for warning in results.warnings)
    exported = run.export("vllm")
    assert json.loads(shlex.split(exported.command, comments=True)[-1])["model"] == str(exported.folder)


def test_running_servers_need_no_export_and_keep_their_password(here):
    with ExitStack() as stack:
        urls = []
        for flags in (["--metrics"], ["--metrics", "--with-a-head"]):
            server = stack.enter_context(closing(ServerProcess(here.replay.words(*flags), here.folder.parent / "log")))
            server.wait_until_healthy()
            urls.append(server.url.replace("://", f"://me:{SECRET}@"))
        addresses = {"eval__plain_url": urls[0], "eval__engine_url": urls[1]}
        here.evaluate(eval__engine_command=None, eval__drafted=None, eval__limit=2, **addresses)
    assert SECRET not in (here.folder / "results.json").read_text()
    assert not (here.folder / "export").exists()
    exported = Run(here.folder).export("gguf")
    assert "two running servers" in exported.advice
    assert exported.command.startswith("llama-server -m TARGET.gguf -md ") and exported.command.count("-md") == 1


MISTAKES = [
    ({"eval__engine": None}, "eval.engine_command needs eval.engine"),
    ({"eval__engine": "llamacpp"}, "Did you mean llama.cpp"),
    ({"eval__engine_command": "no-such-server -m a.gguf"}, "was not found"),
    ({"eval__temperature": 0.7}, "only in greedy decoding"),
    ({"eval__concurrency": "many"}, "whole numbers"),
    ({"eval__engine": "vllm", "export__dtype": "q8_0"}, "is not for vllm"),
]


def test_mistakes_are_refused_before_the_target_is_loaded(here, model_dir, target, tmp_path, monkeypatch):
    save_head(make_head(target, "hydra"), tmp_path / "hydra")
    save_head(make_head(target, "dflash"), tmp_path / "block")
    save_head(make_head(make_target("qwen2"), "eagle3"), tmp_path / "untapped")
    qwen2 = save_model(tmp_path / "qwen2", "qwen2")
    monkeypatch.setattr(Target, "load", lambda *_: pytest.fail("the target was loaded"))
    of_heads = [
        ({"drafter__head": "null"}, "there is none"),
        ({"drafter__head": tmp_path / "hydra"}, "would not run this head"),
        ({"drafter__head": tmp_path / "block", "eval__drafted": 99}, "drafts at most"),
        ({"drafter__head": tmp_path / "untapped", "target__name": qwen2}, "does not expose the layers"),
    ]
    for changes, message in MISTAKES + of_heads:
        assert message in here.evaluate(status=2, **{"target__name": model_dir} | changes).err
    assert not here.replay.events("start")


def test_run_checks_the_engine_before_training_and_never_remembers_it(here, on_store, tmp_path, cli):
    folder = tmp_path / "new"
    command = shlex.join(here.replay.words("--hf-token", SECRET))
    engine = as_words(ONE_SETTING | {"eval.engine": "llama.cpp", "eval.engine_command": command})
    words = [*on_store, *engine, f"output_dir={folder}", "train.max_steps=1"]
    assert "would not run this head" in cli("run", *words, "head=hydra", status=2).err
    assert not folder.exists()

    cli("train", *words)
    assert SECRET not in (folder / "config.yaml").read_text()
    record = json.loads((folder / "draftsmith.json").read_text())
    assert not [key for key in record["settings"] if key.startswith("eval.")]
    record["settings"] |= {"eval.engine": "llama.cpp", "eval.engine_command": command}
    (folder / "draftsmith.json").write_text(json.dumps(record))
    assert Run(folder, settings=QUICK).evaluate(PROMPTS[:1]).engine == []
    assert not here.replay.events("start")


@pytest.mark.parametrize(("name", "overhead"), [("dflash", 1), ("dspark", 0), ("eagle3", None)])
def test_a_block_head_brings_its_own_lengths(name, overhead, target):
    head = make_head(target, name, **({} if overhead is None else {"block_size": 8}))
    running = {"eval.engine": "sglang", "eval.engine_url": "http://127.0.0.1:1", "eval.plain_url": "http://127.0.0.1:2"}
    workspace = Run("unused", settings=running)._workspace
    plan = engines.plan_measurement(workspace.settings.config, head)
    assert plan.exports["head"].block_overhead == overhead

    config = Run("unused", settings={"eval.engine": "sglang", "eval.engine_command": "env"})._workspace.settings.config
    assert engines.plan_measurement(config, head).lengths == ([2, 4] if overhead is None else [2, 4, head.depth])


@pytest.mark.parametrize(
    ("command", "redacted"),
    [
        ("env HF_TOKEN=a x -hft b --admin-api-key=c", "env HF_TOKEN=HIDDEN x -hft HIDDEN --admin-api-key=HIDDEN"),
        ("x -mu https://me:a@host/m.gguf?signature=b", "x -mu https://HIDDEN@host/m.gguf?HIDDEN"),
        ('x --extra {"s3_secret":"a","size":"b"}', 'x --extra {"s3_secret":"HIDDEN","size":"b"}'),
        ("x --max-num-batched-tokens 8 --tokenizer t --hf-token --fast", None),
    ],
)
def test_secrets_are_told_by_their_names(command, redacted):
    assert " ".join(redact_words(command.split())) == (redacted or command)


def test_the_advised_command_holds_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.gguf", "serve"):
        (tmp_path / name).touch()
    assert plan_for("llama.cpp", "env serve -m model.gguf").command == [
        "env",
        "serve",
        "-m",
        str(tmp_path / "model.gguf"),
    ]


def test_the_training_curve_keeps_both_acceptance_lengths(trained):
    last = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    point = training_curve(trained / "head")[-1]
    assert point.chain_acceptance_length == last["chain_acceptance_length"]
    assert point.acceptance_length == last["acceptance_length"]
