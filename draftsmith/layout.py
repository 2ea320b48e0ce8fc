"""The run folder: the one place that knows every path under `output_dir`."""

from pathlib import Path

#: The folder in a store that keeps the prompts which were handed over in memory.
GIVEN_PROMPTS = "given-prompts"


class RunFolder:
    """Where each stage of a run keeps its files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        #: The settings that the run was given, with which it is reopened.
        self.record = root / "draftsmith.json"
        self.config = root / "config.yaml"
        self.store = root / "data"
        self.head = root / "head"
        self.checkpoints = root / "checkpoints"
        #: The run on the small model of `train.proxy`.
        self.proxy = root / "proxy"
        self.metrics = root / "metrics.jsonl"
        self.wandb = root / "wandb"  # wandb chooses this name itself
        self.wandb_id = root / "wandb-id"
        self.tensorboard = root / "tensorboard"
        self.tuning = root / "tuning.json"
        #: Those of the heads in `eval.compare`.
        self.tunings = root / "compared-tunings"
        self.results = root / "results.json"
        self.rounds = root / "rounds.jsonl"
        self.report = root / "report.html"
        self.markdown = root / "report.md"
        #: What a job of a sweep varied, and how it ended.
        self.job = root / "job.json"
        self.answers = root / "answers"
        #: Holds a numbered folder for each evaluation before the newest.
        self.earlier_evals = root / "earlier-evals"
        self.exports = root / "export"

    @classmethod
    def around(cls, head_folder: Path) -> "RunFolder":
        """The run that a head lies in. For a head that stands alone, the other paths do not exist."""
        return cls(head_folder.parent)

    def jobs(self) -> list[Path]:
        """The folders of a sweep's jobs. `hydra.sweep.subdir` may have several parts."""
        found = {path.parent for depth in range(1, 4) for path in self.root.glob("*/" * depth + self.job.name)}
        return sorted(job for job in found if found.isdisjoint(job.parents))

    def eval_journal(self, key: str) -> Path:
        """The finished questions of an evaluation that is under way."""
        return self.root / f"unfinished-eval-{key}.jsonl"

    def export(self, engine: str) -> Path:
        return self.exports / engine

    def is_output(self, path: Path) -> bool:
        """Whether a path in this folder is one of the above, or lies in one. Not so `data/`, a common name."""
        outputs = {*vars(self).values(), self.eval_journal("*")} - {self.root, self.store}
        top = Path(path.relative_to(self.root).parts[0])
        return any(top.match(output.name) for output in outputs)
