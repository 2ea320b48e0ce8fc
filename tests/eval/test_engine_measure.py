"""Measuring in serving engines, against servers that replay recordings of the real ones."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

import psutil
import pytest
from replaying import RECORDED, Replay, is_running, plan_for, wait_for

from draftsmith.errors import UserError
from draftsmith.eval.engines import server
from draftsmith.eval.engines.advice import acceptance_warnings, advise
from draftsmith.eval.engines.measure import make_batches, make_entry
from draftsmith.eval.engines.server import RequestBatch
from draftsmith.eval.results import ChainEntry
from draftsmith.integrations import SERVERS
from draftsmith.integrations.base import DraftCounts, DraftMode, ExportedHead


@pytest.fixture
def llama(tmp_path):
    return Replay("llama.cpp", tmp_path)


@pytest.fixture
def running(llama, tmp_path):
    """Start a server as a user would have, and give its address."""
    with ExitStack() as stack:

        def start(*flags):
            started = stack.enter_context(closing(server.ServerProcess(llama.words(*flags), tmp_path / "own.log")))
            started.wait_until_healthy()
            return started.url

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
    chain = ChainEntry(**{"depth": 3, "acceptance_length_interval": None} | ours)
    assert acceptance_warnings(engine, measurement.entries, [chain]) == []

    assert shlex.split(one.command) == replay.words(*replay.events("start")[1]["flags"])
    assert {start["host"] for start in replay.events("start")} == {"127.0.0.1"}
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
    flags = SERVERS["sglang"].head_flags(ExportedHead(Path("head"), method, overhead), drafted=3)
    assert flags[-2:] == (f"--speculative-{method}-block-size", size)


@pytest.mark.parametrize(("plain", "drafting", "pays"), [("0.4", "0.02", True), ("0.02", "0.4", False)])
def test_the_advice_follows_the_clock(llama, plain, drafting, pays):
    measurement = llama.measure("--plain-seconds", plain, "--head-seconds", drafting)
    assert advise(measurement.plan, measurement.entries, None).use_head == pays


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
def test_other_modes_are_tried_and_one_that_fails_is_skipped(llama, side_by_side, caplog):
    quantised = ExportedHead(Path("/exports/q8.gguf"), "eagle3")
    found = llama.measure("--fault", "no-n-grams", levers=True, quantised_head=quantised, side_by_side=side_by_side)
    commands = {entry.name: entry.command for entry in found.entries}
    assert list(commands) == ["head", "quantised head", "head, least probability 0.5"]
    assert "-md /exports/q8.gguf" in commands["quantised head"]
    assert "--spec-draft-p-min 0.5" in commands["head, least probability 0.5"]
    assert list(found.plan.skipped) == ["n-grams", "head and n-grams"]
    assert "Skipped the mode 'n-grams'" in caplog.text
    assert "unknown speculative type" in Path(found.plan.skipped["n-grams"].split("See ")[1][:-1]).read_text()
    llama.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ("crash", {}, "ended with status 1 before it was ready.*unknown model architecture"),
        ("crash", {"side_by_side": True}, "ended with status 1 before it was ready.*unknown model architecture"),
        ("never-ready", {}, "not ready at .* within 3 s"),
        ("hang", {}, "no reply in time.*only slow"),
        ("deaf", {}, "no reply in time"),
        ("die", {}, "completion failed.*out of memory in a worker"),
        ("refuse", {}, "status 400.*exceeds the context size"),
        ("no-drafts", {}, "counters show no drafts"),
        ("always-drafts", {}, "The plain server at .* drafts"),
        ("other-vocabulary", {}, "has another vocabulary"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_no_process(llama, fault, changes, message, monkeypatch):
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.5)
    if fault == "never-ready":
        monkeypatch.setattr(server, "START_TIMEOUT", 3)
    if fault in ("hang", "deaf"):
        monkeypatch.setattr(server, "REQUEST_TIMEOUT", 2)
    with pytest.raises(UserError, match=f"(?s){message}") as raised:
        llama.measure("--fault", fault, **changes)
    assert "The end of its log" in str(raised.value)
    llama.assert_nothing_is_left()


def test_a_program_that_cannot_be_run_is_reported(llama, tmp_path):
    program = tmp_path / "serve"
    program.write_text("#!/no/such/interpreter\n")
    program.chmod(0o755)
    with pytest.raises(UserError, match=r"(?s)before it was ready.*serve: No such file"):
        llama.measure(engine_command=str(program))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_in_mid_request_leaves_no_process(llama, tmp_path, number):
    """The drafting server is busy and the plain one paused. As from a terminal, the whole group gets the signal."""
    script = (
        "import pathlib, signal, sys, replaying\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "replay = replaying.Replay('llama.cpp', pathlib.Path(sys.argv[1]))\n"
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
    with pytest.raises(UserError, match=r"No server is ready at .*/elsewhere"):
        llama.measure_at(f"{drafting}/elsewhere", plain)
    with pytest.raises(UserError, match=r"eval\.engine names this server's engine"):
        Replay("vllm", llama.folder).measure_at(drafting, plain)


URLS = {"engine_url": "http://127.0.0.1:1", "plain_url": "http://127.0.0.1:2"}


@pytest.mark.parametrize(
    ("engine", "fields", "message"),
    [
        ("llamacpp", {"engine_command": "x"}, "Did you mean llama.cpp"),
        ("llama.cpp", {"engine_command": "x -m a.gguf -md b.gguf"}, "has -md. Remove the draft flags"),
        ("llama.cpp", {"engine_command": "x --model-draft b.gguf"}, "has --model-draft"),
        ("vllm", {"engine_command": "x --speculative_config='{}'"}, "has --speculative_config"),
        ("sglang", {"engine_command": "x --speculative-algorithm EAGLE3"}, "Remove the draft flags"),
        ("vllm", {"engine_command": "x --port=8000"}, "has --port. Remove it"),
        ("vllm", {"engine_command": "x > log"}, "No shell runs"),
        ("vllm", {"engine_command": "CUDA_VISIBLE_DEVICES=0 x"}, "`env CUDA_VISIBLE_DEVICES=0`"),
        ("vllm", {"engine_command": "x 'open"}, "cannot be split"),
        ("vllm", {"engine_command": " "}, "is empty"),
        ("vllm", {"engine_command": "no-such-program serve"}, "was not found"),
        ("vllm", {"engine_command": "x", **URLS}, "not both"),
        ("vllm", {"engine_url": URLS["engine_url"]}, "eval.plain_url without it"),
        ("vllm", URLS | {"engine_url": "localhost:8000"}, "is not an address"),
        ("vllm", URLS | {"engine_url": URLS["plain_url"]}, "are the same"),
        ("vllm", URLS | {"drafted": [3]}, "Remove eval.drafted"),
        ("vllm", URLS | {"concurrency": [1, 0]}, "whole numbers from 1 to"),
        ("vllm", URLS | {"max_new_tokens": 1}, "at least 4"),
    ],
)
def test_a_bad_plan_is_refused_with_the_fix(engine, fields, message):
    with pytest.raises(UserError, match=message):
        plan_for(engine, **fields)


def test_flags_that_only_resemble_draft_flags_pass():
    assert plan_for("llama.cpp", "env --special -m ~/draft.gguf").command[-1] == str(Path.home() / "draft.gguf")


@pytest.mark.parametrize("prompts", [1, 3, 8, 9])
@pytest.mark.parametrize("concurrency", [1, 4, 16])
def test_every_load_sends_each_prompt_equally_often(prompts, concurrency):
    batches = make_batches([(token,) for token in range(prompts)], concurrency)
    sent = Counter(prompt for batch in batches for prompt in batch)
    assert len(batches) >= 4
    assert {len(batch) for batch in batches} == {concurrency}
    assert len(sent) == prompts
    assert len(set(sent.values())) == 1


def test_counters_are_summed_over_replicas():
    page = (
        'vllm:spec_decode_num_drafts_total{engine="0",model_name="a b"} 3.0\n'
        'vllm:spec_decode_num_drafts_total{engine="1",model_name="a b"} 1e+06\n'
        'vllm:spec_decode_num_drafts_created{engine="0"} 1.7e+09\n'
        'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 9.0\n'
    )
    assert SERVERS["vllm"].read_metrics(page) == DraftCounts(rounds=1_000_003)


def batch(seconds=1.0, first=0, **counts):
    """One request with 11 new tokens, 10 of them from rounds."""
    return RequestBatch([list(range(first, first + 11))], seconds, DraftCounts(**counts))


def entry_of(plain, drafting):
    return make_entry(DraftMode("head", 3), None, 4, 1, plain, drafting)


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
    assert entry_of([[batch()] * 4], [[batch(**counts)] * 4]).acceptance_length == expected


def test_drift_cancels_in_the_speedup_and_shows_in_its_interval():
    entry = entry_of([[batch(2.0)] * 4, [batch(8.0)] * 4], [[batch(2.0)] * 4, [batch(3.0)] * 3 + [batch(3.0, first=1)]])
    assert entry.speedup == pytest.approx(2.0)
    assert entry.speedup_interval == pytest.approx([1.0, 8 / 3])
    assert (entry.tokens_per_second, entry.plain_tokens_per_second) == pytest.approx((4.4, 2.2))
    assert (entry.identical_outputs, entry.requests) == (7, 8)
