"""Measuring in serving engines, against servers that replay recordings of the real ones."""

import dataclasses
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from draftsmith.errors import UserError
from draftsmith.eval.engines import process
from draftsmith.eval.engines.advice import acceptance_warnings, advise
from draftsmith.eval.engines.base import DraftCounts, ExportedHead, Setting, prometheus_totals
from draftsmith.eval.engines.client import Client
from draftsmith.eval.engines.entries import make_entry
from draftsmith.eval.engines.measure import make_waves, measure
from draftsmith.eval.engines.plan import Plan
from draftsmith.eval.engines.server import Wave

RECORDED = Path(__file__).parent / "recorded"
HEAD = ExportedHead(Path("/exports/my head"), "eagle3")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Replay:
    """Measures in replay_server.py, and reads what that saw."""

    def __init__(self, engine, folder, path=None):
        self.engine = engine
        self.folder = folder
        self.path = path or RECORDED / f"{engine}.json"
        self.recording = json.loads(self.path.read_text())
        self.journal = folder / "journal.jsonl"

    def words(self, *flags):
        return [sys.executable, "-S", str(RECORDED / "replay_server.py"), str(self.path), str(self.journal), *flags]

    def measure(self, *flags, quantised_head=None, **changes):
        small = {"command": shlex.join(self.words(*flags)), "drafted": [3], "concurrency": [1], "levers": False}
        plan = Plan(self.engine, **small | changes)
        tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: self.recording["probe"])
        return measure(plan, self.recording["prompts"], tokenizer, self.folder / "logs", HEAD, quantised_head)

    def measure_at(self, url, plain_url):
        return self.measure(command=None, drafted=[], url=url, plain_url=plain_url)

    def events(self, kind):
        text = self.journal.read_text() if self.journal.exists() else ""
        events = [json.loads(line) for line in text.split("\n")[:-1]]
        return [event for event in events if event["event"] == kind]

    def assert_nothing_is_left(self):
        pids = [start[key] for start in self.events("start") for key in ("pid", "worker")]
        assert pids
        wait_for(lambda: not any(map(is_running, pids)), seconds=10)


@pytest.fixture
def llama(tmp_path):
    return Replay("llama.cpp", tmp_path)


@pytest.fixture
def running(llama, tmp_path):
    """Start a server as a user would have, and give its address."""
    with ExitStack() as stack:

        def start(*flags):
            server = stack.enter_context(closing(process.ServerProcess(llama.words(*flags), tmp_path / "own.log")))
            with closing(Client(server.url, timeout=5)) as client:
                server.wait_until(lambda: client.is_healthy("/health"), timeout=60)
            return server.url

        yield start


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm"])
def test_a_recorded_engine_accepts_what_our_chain_did(engine, tmp_path):
    replay = Replay(engine, tmp_path)
    measurement = replay.measure(concurrency=[2, 1])
    one, two = measurement.entries

    (ours,) = replay.recording["chain"]
    assert (one.name, one.drafted, one.concurrency, two.concurrency) == ("head", 3, 1, 2)
    assert one.acceptance_length == pytest.approx(ours["acceptance_length"], rel=0.05)
    assert two.acceptance_length == pytest.approx(one.acceptance_length, rel=0.01)
    assert acceptance_warnings(measurement.engine, measurement.entries, [ours]) == []

    assert shlex.split(one.command) == replay.words(*replay.events("start")[1]["flags"])
    assert {start["host"] for start in replay.events("start")} == {"127.0.0.1"}
    assert json.loads(json.dumps(dataclasses.asdict(one)))["speedup_interval"] == one.speedup_interval
    replay.assert_nothing_is_left()

    requests = [event["request"] for event in replay.events("request")]
    assert {request["temperature"] for request in requests} == {0}
    if engine == "vllm":
        assert len({request["cache_salt"] for request in requests}) == len(requests)
    else:
        assert {request["cache_prompt"] for request in requests} == {False}
        assert "--no-spec-draft-backend-sampling" in one.command  # without it, acceptance collapses under load


def test_sglang_is_read_from_each_reply(tmp_path):
    """These replies follow SGLang's source. They are not recorded."""
    plain = {"output_ids": [5, 6, 7, 8, 9, 10], "meta_info": {"completion_tokens": 6}}
    counts = {"spec_verify_ct": 2, "spec_num_proposed_drafts": 6, "spec_num_correct_drafts": 3, "spec_accept_length": 3}
    drafted = plain | {"meta_info": plain["meta_info"] | counts}
    llama = json.loads((RECORDED / "llama.cpp.json").read_text())
    recording = {
        "path": "/generate",
        "probe": llama["probe"],
        "detokenized": {"text": llama["detokenized"]["content"]},
        "prompts": [[1, 2, 3]],
        "plain": {"answers": [{"reply": plain, "counters": {}}]},
        "drafting": {"answers": [{"reply": drafted, "counters": {}}]},
    }
    (tmp_path / "sglang.json").write_text(json.dumps(recording))

    (entry,) = Replay("sglang", tmp_path, tmp_path / "sglang.json").measure().entries
    assert entry.acceptance_length == 2.5  # SGLang's own figure counts the prompt's token too
    assert "--speculative-num-draft-tokens 4 --speculative-num-steps 3 --speculative-eagle-topk 1" in entry.command


@pytest.mark.parametrize(("method", "overhead", "size"), [("dflash", 1, "4"), ("dspark", 0, "3")])
def test_sglang_is_told_the_size_of_a_block(method, overhead, size):
    (setting,) = Plan("sglang", sys.executable, drafted=[3]).settings(ExportedHead(Path("head"), method, overhead))
    assert setting.flags[-2:] == (f"--speculative-{method}-block-size", size)
    assert str(Path.cwd() / "head") in setting.flags


@pytest.mark.parametrize(("plain", "drafting", "pays"), [("0.4", "0.02", True), ("0.02", "0.4", False)])
def test_the_advice_follows_the_clock(llama, plain, drafting, pays):
    entries = llama.measure("--plain-seconds", plain, "--head-seconds", drafting).entries
    assert advise("llama.cpp", entries).use_head == pays


def test_one_server_at_a_time_and_then_in_reverse(llama):
    entries = llama.measure(drafted=[3, 1]).entries
    starts = llama.events("start")
    lengths = [dict(zip(s["flags"], s["flags"][1:], strict=False)).get("--spec-draft-n-max") for s in starts]
    assert lengths == [None, "1", "3", "1", None]
    assert [start["others"] for start in starts] == [""] * 5
    assert [(entry.drafted, entry.requests) for entry in entries] == [(1, 8), (3, 8)]


def test_side_by_side_the_idle_server_is_paused_and_each_goes_first_as_often(llama):
    llama.measure(side_by_side=True)
    assert [start["others"] for start in llama.events("start")] == ["", "T"]
    timed = [event for event in llama.events("request") if event["request"]["n_predict"] == 128]
    assert len(timed) == len(llama.events("request")) - 2  # each was warmed up first
    assert "".join("D" if event["flags"] else "P" for event in timed) == "PDDPPDDP" + "DPPDDPPD"
    prompts = [prompt for prompt, _ in groupby(event["request"]["prompt"] for event in timed)]
    assert prompts == 2 * llama.recording["prompts"]
    llama.assert_nothing_is_left()


@pytest.mark.parametrize("side_by_side", [False, True])
def test_levers_are_tried_and_one_that_fails_is_skipped(llama, side_by_side, caplog):
    quantised = ExportedHead(Path("/exports/q8.gguf"), "eagle3")
    found = llama.measure("--fault", "no-n-grams", levers=True, quantised_head=quantised, side_by_side=side_by_side)
    commands = {entry.name: entry.command for entry in found.entries}
    assert list(commands) == ["head", "quantised head", "head, least probability 0.5"]
    assert "-md /exports/q8.gguf" in commands["quantised head"]
    assert "--spec-draft-p-min 0.5" in commands["head, least probability 0.5"]
    assert list(found.skipped) == ["n-grams", "head and n-grams"]
    assert "Skipped the setting 'n-grams'" in caplog.text
    assert "unknown speculative type" in Path(found.skipped["n-grams"].split("See ")[1][:-1]).read_text()
    llama.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ("crash", {}, "ended with status 1 before it was ready.*unknown model architecture"),
        ("crash", {"side_by_side": True}, "ended with status 1 before it was ready.*unknown model architecture"),
        ("never-ready", {"start_timeout": 3}, "not ready at .* within 3 s"),
        ("hang", {"request_timeout": 2}, "no answer within 2 s"),
        ("deaf", {"request_timeout": 2}, "no answer within 2 s"),
        ("die", {}, "did not answer.*out of memory in a worker"),
        ("refuse", {}, "status 400.*exceeds the context size"),
        ("no-drafts", {}, "counters show no drafts"),
        ("always-drafts", {}, "The plain server at .* drafts"),
        ("other-vocabulary", {}, "has another vocabulary"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_no_process(llama, fault, changes, message, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.5)
    with pytest.raises(UserError, match=f"(?s){message}") as raised:
        llama.measure("--fault", fault, **changes)
    assert "The end of its log" in str(raised.value)
    llama.assert_nothing_is_left()


def test_a_program_that_cannot_be_run_is_reported(llama, tmp_path):
    program = tmp_path / "serve"
    program.write_text("#!/no/such/interpreter\n")
    program.chmod(0o755)
    with pytest.raises(UserError, match=r"(?s)before it was ready.*serve: No such file"):
        llama.measure(command=str(program))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_mid_request_leaves_no_process(llama, tmp_path, number):
    """The drafting server is busy and the plain one paused. As from a terminal, the whole group gets the signal."""
    script = (
        "import pathlib, signal, sys, test_engines\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "replay = test_engines.Replay('llama.cpp', pathlib.Path(sys.argv[1]))\n"
        "replay.measure('--head-seconds', '300', side_by_side=True)"
    )
    paths = os.pathsep.join([str(RECORDED.parent), str(RECORDED.parents[1])])
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, start_new_session=True) as measuring:
        try:
            wait_for(lambda: any(event["flags"] for event in llama.events("request")))
            started = [child.pid for child in psutil.Process(measuring.pid).children(recursive=True)]
        finally:
            os.killpg(measuring.pid, number)
        assert measuring.wait(timeout=30) == -number
    assert len(started) == 6  # two supervisors, servers and workers
    wait_for(lambda: not any(map(is_running, started)), seconds=20)


def test_running_servers_are_compared_past_a_proxy_and_left_running(llama, running, monkeypatch):
    plain = running("--metrics")
    drafting = running("--metrics", "--with-a-head")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        (entry,) = llama.measure_at(f"{drafting}/v1/", plain).entries
    assert (entry.name, entry.drafted, entry.command) == ("head", 3, None)
    assert entry.acceptance_length == pytest.approx(llama.recording["chain"][0]["acceptance_length"], rel=0.05)
    assert all(is_running(start["pid"]) for start in llama.events("start"))


def test_mistakes_with_running_servers_are_named(llama, running):
    plain = running("--metrics")
    drafting = running("--metrics", "--with-a-head")
    with pytest.raises(UserError, match="not swapped"):
        llama.measure_at(plain, drafting)
    with pytest.raises(UserError, match="--metrics"):
        llama.measure_at(running("--with-a-head"), plain)
    with pytest.raises(UserError, match="Serve the same model in both"):
        llama.measure_at(drafting, running("--metrics", "--fault", "other-model"))
    with pytest.raises(UserError, match=r"No server is ready at eval\.engine_url"):
        llama.measure_at(f"{drafting}/elsewhere", plain)
    with pytest.raises(UserError, match=r"eval\.engine names this server's engine"):
        Replay("vllm", llama.folder).measure_at(drafting, plain)


URLS = {"url": "http://127.0.0.1:1", "plain_url": "http://127.0.0.1:2"}


@pytest.mark.parametrize(
    ("engine", "fields", "message"),
    [
        ("llamacpp", {"command": "x"}, "Did you mean llama.cpp"),
        ("llama.cpp", {"command": "x -m a.gguf -md b.gguf"}, "has -md. Remove the draft flags"),
        ("llama.cpp", {"command": "x --model-draft b.gguf"}, "has --model-draft"),
        ("vllm", {"command": "x --speculative_config='{}'"}, "has --speculative_config"),
        ("sglang", {"command": "x --speculative-algorithm EAGLE3"}, "Remove the draft flags"),
        ("vllm", {"command": "x --port=8000"}, "has --port. Remove it"),
        ("vllm", {"command": "x > log"}, "No shell runs"),
        ("vllm", {"command": "CUDA_VISIBLE_DEVICES=0 x"}, "`env CUDA_VISIBLE_DEVICES=0`"),
        ("vllm", {"command": "x 'open"}, "cannot be split"),
        ("vllm", {"command": " "}, "is empty"),
        ("vllm", {"command": "no-such-program serve"}, "was not found"),
        ("vllm", {"command": "x", **URLS}, "not both"),
        ("vllm", {"url": URLS["url"]}, "eval.plain_url without it"),
        ("vllm", URLS | {"url": "localhost:8000"}, "is not an address"),
        ("vllm", URLS | {"url": URLS["plain_url"]}, "are the same"),
        ("vllm", URLS | {"drafted": [3]}, "Remove eval.drafted"),
        ("vllm", URLS | {"concurrency": [1, 0]}, "whole numbers from 1 up"),
        ("vllm", URLS | {"max_new_tokens": 1}, "at least 4"),
    ],
)
def test_a_bad_plan_is_refused_with_the_fix(engine, fields, message):
    with pytest.raises(UserError, match=message):
        Plan(engine, **fields)


def test_flags_that_only_resemble_draft_flags_pass():
    assert Plan("llama.cpp", f"{sys.executable} --special -m ~/draft.gguf").words[-1] == str(Path.home() / "draft.gguf")


@pytest.mark.parametrize("prompts", [1, 3, 8, 9])
@pytest.mark.parametrize("concurrency", [1, 4, 16])
def test_every_load_sends_each_prompt_equally_often(prompts, concurrency):
    waves = make_waves([(token,) for token in range(prompts)], concurrency)
    sent = Counter(prompt for wave in waves for prompt in wave)
    assert len(waves) >= 4
    assert {len(wave) for wave in waves} == {concurrency}
    assert len(sent) == prompts
    assert len(set(sent.values())) == 1


def test_counters_are_summed_over_replicas():
    page = (
        'vllm:spec_decode_num_drafts_total{engine="0",model_name="a b"} 3.0\n'
        'vllm:spec_decode_num_drafts_total{engine="1",model_name="a b"} 1e+06\n'
        'vllm:spec_decode_num_drafts_created{engine="0"} 1.7e+09\n'
        'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 9.0\n'
    )
    assert prometheus_totals(page, "vllm") == DraftCounts(rounds=1_000_003)


def wave(seconds=1.0, first=0, **counts):
    """One request with 11 new tokens, 10 of them from rounds."""
    return Wave([list(range(first, first + 11))], seconds, DraftCounts(**counts))


def entry_of(plain, drafting):
    return make_entry(Setting("head", 3, ()), None, 4, plain, drafting)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"rounds": 4, "accepted": 6}, 10 / 4),
        ({"rounds": 1, "accepted": 2}, 10 / 8),  # seven rounds had no draft
        ({"rounds": 4, "accepted": 8}, 10 / 4),  # two accepted tokens lay past the end
        ({}, 1.0),
    ],
)
def test_acceptance_is_tokens_from_rounds_over_all_rounds(counts, expected):
    assert entry_of([[wave()] * 4], [[wave(**counts)] * 4]).acceptance_length == expected


def test_drift_cancels_in_the_speedup_and_shows_in_its_interval():
    entry = entry_of([[wave(2.0)] * 4, [wave(8.0)] * 4], [[wave(2.0)] * 4, [wave(3.0)] * 3 + [wave(3.0, first=1)]])
    assert entry.speedup == pytest.approx(2.0)
    assert entry.speedup_interval == pytest.approx([1.0, 8 / 3])
    assert (entry.tokens_per_second, entry.plain_tokens_per_second) == pytest.approx((4.4, 2.2))
    assert (entry.identical_outputs, entry.requests) == (7, 8)
