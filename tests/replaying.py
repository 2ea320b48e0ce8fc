"""Serving engines that replay recordings of the real ones."""

import json
import shlex
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from draftsmith.eval.config import EvalConfig
from draftsmith.eval.engines.measure import Measurement
from draftsmith.eval.engines.plan import EnginePlan
from draftsmith.integrations.base import ExportedHead

RECORDED = Path(__file__).parent / "recorded"
HEAD = ExportedHead(Path("/exports/my head"), "eagle3")


def plan_for(engine, engine_command=None, **settings):
    plan = EnginePlan(EvalConfig(engine=engine, engine_command=engine_command, **settings))
    plan.exports["head"] = HEAD
    return plan


def measure(plan, prompts, tokenizer, logs):
    measurement = Measurement(plan, prompts, tokenizer, logs)
    measurement.run()
    return measurement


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
        small = {"engine_command": shlex.join(self.words(*flags)), "drafted": 3, "concurrency": 1, "levers": False}
        plan = plan_for(self.engine, **small | changes)
        tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: self.recording["probe"])
        if quantised_head:
            plan.exports["quantised head"] = quantised_head
        return measure(plan, self.recording["prompts"], tokenizer, self.folder / "logs")

    def measure_at(self, url, plain_url):
        return self.measure(engine_command=None, drafted=None, engine_url=url, plain_url=plain_url)

    def events(self, kind):
        text = self.journal.read_text() if self.journal.exists() else ""
        events = [json.loads(line) for line in text.split("\n")[:-1]]
        return [event for event in events if event["event"] == kind]

    def assert_nothing_is_left(self):
        pids = [start[key] for start in self.events("start") for key in ("pid", "worker")]
        assert pids
        wait_for(lambda: not any(map(is_running, pids)), seconds=10)
