"""How long a run trains, how far it has got, and the learning rate that follows from the two."""

from dataclasses import dataclass

LONGEST_WARMUP_STEPS = 100


@dataclass
class Progress:
    """What a run has done so far."""

    step: int = 0
    #: Documents drawn from the shuffled stream of the data in use.
    documents: int = 0
    #: Time spent on training.
    seconds: float = 0.0
    #: The part of it that had passed when the first step ended: fitting the start, and compiling.
    setup_seconds: float = 0.0
    #: How much of the schedule is done, from 0 to 1.
    share: float = 0.0
    #: How many of `train.evaluations` are done.
    evaluations: int = 0
    #: The best held-out acceptance length, in chains.
    best: float = 0.0


@dataclass(frozen=True)
class Schedule:
    """The limits of a run. With `max_steps` it follows steps, and `seconds` only cuts it short."""

    seconds: float | None
    max_steps: int | None
    max_epochs: float
    #: Where the run was last made longer. The learning rate warms up again from there.
    restart_step: int = 0
    restart_share: float = 0.0

    def share_done(self, progress: Progress, epoch_documents: int) -> float:
        time_share = 0.0
        if self.seconds:
            if progress.seconds >= self.seconds:
                return 1.0
            # The learning rate must not fall while no step is taken.
            time_share = (progress.seconds - progress.setup_seconds) / (self.seconds - progress.setup_seconds)
        if self.max_steps:
            return min(1.0, progress.step / self.max_steps)
        epoch_share = progress.documents / epoch_documents / self.max_epochs
        return min(1.0, max(time_share, epoch_share))

    def learning_rate(self, progress: Progress, peak: float, warmup: float) -> float:
        """A short rise, then a straight fall to zero at the end of the run."""
        rise = 1.0
        if warmup:
            by_share = (progress.share - self.restart_share) / warmup
            by_steps = (progress.step - self.restart_step + 1) / LONGEST_WARMUP_STEPS
            rise = min(1.0, max(by_share, by_steps))
        return peak * rise * (1 - progress.share)
