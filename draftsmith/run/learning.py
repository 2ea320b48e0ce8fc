"""`serve.learn`: when to train on the recording, and what becomes of the head. `retraining.py` does the work."""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Self

from draftsmith.conf.schema import within, without
from draftsmith.data.recording import LEARNED, Recording
from draftsmith.errors import UserError, first_line
from draftsmith.eval.engines import supervisor
from draftsmith.files import atomic, read_json, recover, write_json, write_text
from draftsmith.layout import RunFolder
from draftsmith.run.retraining import JOB, MOST_BATCHES, VERDICT, Job, Verdict
from draftsmith.run.workspace import Workspace
from draftsmith.serve.live_head import LiveHead, digest_of
from draftsmith.target.backends.native_cpu import CpuBackend
from draftsmith.terminal import log
from draftsmith.train.plan import resolve_training
from draftsmith.train.start import new_head

POLL_SECONDS = 0.1
#: Training goes on once no request has come or run for this long.
QUIET_SECONDS = 0.3
#: It starts anew when the new answers fill so many batches, and are this share of what it last trained on.
LEAST_BATCHES = 25
LEAST_GROWTH = 1 / 3


class LearnedHeads:
    """The folder `learned/` of a recording."""

    def __init__(self, recording: Path) -> None:
        self.root = recording / LEARNED
        self.head = RunFolder(self.root).head
        self.scratch = self.root / "training"
        self.log = self.root / "log.txt"
        #: Holds the digest of the user's own head, from which these descend.
        self.origin = self.root / "origin.txt"

    def successor_of(self, given: Path | None) -> Path | None:
        """What was learned since the user last gave a head, if that was this one."""
        recover(self.head)
        is_same = self.origin.exists() and self.origin.read_text() == digest_of(given)
        return self.head if is_same and self.head.exists() else None

    def adopt(self, run: RunFolder, origin: str) -> Path:
        if self.head.exists():
            _copy(self.head, self.root / "previous")
        _copy(run.head, self.head)
        if run.tuning.exists():
            run.tuning.replace(RunFolder(self.root).tuning)
        write_text(self.origin, origin)
        return self.head


class Learning:
    """Runs one training process at a time, which is stopped whenever the server has a request."""

    def __init__(self, workspace: Workspace, recording: Recording, live: LiveHead, given: Path | None) -> None:
        """`given` is the user's own head."""
        config, source = workspace.config, workspace.source
        self.settings = within(workspace.overrides, "target", "head", "train", "tree", "seed")
        self.batch_tokens = resolve_training(config.train, source.device, source.spec).batch_tokens
        self.recording = recording
        self.heads = LearnedHeads(recording.folder)
        self.live = live
        self.worker = live.worker
        if live.folder is None:
            tokens = max(LEAST_BATCHES * self.batch_tokens, recording.supervised_tokens)
            live.expect(new_head(config.head, source.spec, config.train, tokens, recording.layers).eval())
        self._origin = digest_of(given)
        self._closing = threading.Event()
        self._signalling = threading.Lock()
        #: The process group that trains, if there is one.
        self._group: int | None = None
        self._busy_at = 0.0
        self._thread = threading.Thread(target=self._run, name="learning", daemon=True)

    def __enter__(self) -> Self:
        self.worker.on_request = self.pause
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.set()
        self._thread.join()

    def pause(self) -> None:
        """Any thread may call it."""
        self._busy_at = time.monotonic()
        self._pause_or_resume()

    def start_from(self, given: Path | None) -> None:
        """The user has swapped in a head of their own."""
        self._origin = digest_of(given)
        self.heads.origin.unlink(missing_ok=True)

    def _run(self) -> None:
        tried_at = 0
        while not self._closing.wait(POLL_SECONDS):
            tokens = self.recording.supervised_tokens
            batches = max(LEAST_BATCHES, LEAST_GROWTH * min(tried_at / self.batch_tokens, MOST_BATCHES))
            if tokens < tried_at + batches * self.batch_tokens or not self._is_quiet():
                continue
            tried_at = tokens
            try:
                outcome = self._learn()
            except Exception as error:  # No head is worth the server.
                log.warning("Training on the recording failed, and is tried again later. %s", first_line(error))
                outcome = "failed"
            shutil.rmtree(self.heads.scratch, ignore_errors=True)
            self.worker.metrics.trainings.labels(outcome).inc()

    def _learn(self) -> str:
        rival = self.worker.llm
        live = str(self.live.folder) if self.live.folder else None
        scratch = self.heads.scratch
        shutil.rmtree(scratch, ignore_errors=True)
        settings = without(self.settings, "head" if live else "train.lora_rank")
        # Tuning runs the target, and only the CPU kernel's weights are shared between processes.
        shares_weights = isinstance(rival.target.backend, CpuBackend) and "model" not in rival.names
        tunes = shares_weights and rival.tree.nodes == "auto"
        job = Job(str(self.recording.folder), live, "lookup" in rival.names, tunes, self.batch_tokens, settings)
        write_json(scratch / JOB, job._asdict())
        if not self._train([sys.executable, "-P", "-m", Job.__module__, str(scratch)]):
            return "stopped"

        verdict = Verdict(**read_json(scratch / VERDICT))
        log.info("%s", verdict.in_words())
        with self.live.lock:
            if not verdict.is_better or self.worker.llm is not rival:  # The user may have swapped in another.
                return "no_better"
            is_swapped = self.live.swap(lambda: self.heads.adopt(RunFolder(scratch), self._origin))
        return "better" if is_swapped else "failed"

    def _train(self, command: list[str]) -> bool:
        """False if the server has stopped first. However the server ends, the supervisor ends the command."""
        supervised = [sys.executable, "-I", supervisor.__file__, "0", *command]
        # It imports just what we would, and must not find a newer revision of the model.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
        with (
            self.heads.log.open("wb") as output,
            Popen(
                supervised, stdin=PIPE, stdout=PIPE, stderr=output, env=environment, start_new_session=True
            ) as process,
            self.worker.metrics.training.track_inprogress(),
        ):
            assert process.stdout is not None
            self._group = int(process.stdout.readline())
            while process.poll() is None and not self._closing.wait(POLL_SECONDS):
                self._pause_or_resume()
            self._group = None
        if process.returncode and not self._closing.is_set():
            raise UserError(f"Its status was {process.returncode}. See {self.heads.log}.")
        return not self._closing.is_set()

    def _is_quiet(self) -> bool:
        if self.worker.unfinished:
            self._busy_at = time.monotonic()
        return time.monotonic() - self._busy_at > QUIET_SECONDS

    def _pause_or_resume(self) -> None:
        with self._signalling:
            if group := self._group:
                supervisor.signal_group(group, signal.SIGCONT if self._is_quiet() else signal.SIGSTOP)


def _copy(head: Path, destination: Path) -> None:
    with atomic(destination) as scratch:
        shutil.copytree(head, scratch)
