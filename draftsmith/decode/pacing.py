"""What drafting is worth to one sequence, from how well its drafts have lately done.

Time is counted in plain steps, as in `budget.py`. A node's score is the number of tokens that it is expected to add.
The node is worth verifying only if it adds more than its time would earn otherwise, at the rate of recent rounds.
When drafting keeps losing time, it pauses.

Nothing here reads a clock, so the same costs and text give the same trees.
"""

# Running sums shrink by this factor in each round, so they cover about the last 33 rounds.
DECAY = 0.97
# They start as if a few rounds had passed, at 1.5 tokens a step and with scores that proved true.
PRIOR_TOKENS = 12.0
PRIOR_STEPS = 8.0
PRIOR_ACCEPTED = 6.0
# Added in each round to both the expected and the accepted count. While nothing is drafted, their ratio returns to 1.
SMOOTHING = 0.03
# However much drafts beat their scores, the scores are scaled up by no more than this.
MAX_CALIBRATION = 1.5

# The balance is the time that drafting has saved, in plain steps.
HEALTHY_BALANCE = 2.0  # at the start; reaching it again makes the next pause short again
MAX_BALANCE = 4.0  # a cap, so that a long good run cannot hide a bad one
BALANCE_AFTER_PAUSE = 0.3  # enough for a short trial
# A miss is a round in which no draft is accepted.
MISSES_BEFORE_PAUSE = 8
MISSES_AFTER_PAUSE = 2
# In rounds. Each pause is twice as long as the one before.
SHORTEST_PAUSE = 4
LONGEST_PAUSE = 64


class Pacer:
    """Follows one generation: `step_price` guides the growth of its trees, and `record` learns."""

    def __init__(self) -> None:
        self.backoff = Backoff()

        # Decaying sums over recent rounds.
        self.recent_tokens = PRIOR_TOKENS
        self.recent_steps = PRIOR_STEPS
        self.recent_expected = PRIOR_ACCEPTED  # drafted tokens that the scores promised
        self.recent_accepted = PRIOR_ACCEPTED  # and those that the target accepted

    def step_price(self) -> float:
        """The score that nodes must add to repay the time of one plain step."""
        # Plain decoding is always on offer, at one token a step.
        tokens_per_step = max(1.0, self.recent_tokens / self.recent_steps)
        # The tokens that a unit of score has really been worth.
        calibration = min(MAX_CALIBRATION, self.recent_accepted / self.recent_expected)
        return tokens_per_step / calibration

    def record(self, steps: float, expected_accepted: float, tokens: int) -> None:
        """Learn from a round that took `steps` and yielded `tokens`, the target's own included."""
        self.recent_tokens = DECAY * self.recent_tokens + tokens
        self.recent_steps = DECAY * self.recent_steps + steps
        self.recent_expected = DECAY * self.recent_expected + expected_accepted + SMOOTHING
        self.recent_accepted = DECAY * self.recent_accepted + tokens - 1 + SMOOTHING
        self.backoff.record(tokens, steps)


class Backoff:
    """Exponential backoff: pauses the drafters that cost time while they lose it, and tries them again later."""

    def __init__(self) -> None:
        self.balance = HEALTHY_BALANCE
        self.misses_left = MISSES_BEFORE_PAUSE
        self.pause_left = 0
        self.next_pause = SHORTEST_PAUSE

    @property
    def paused(self) -> bool:
        return self.pause_left > 0

    def record(self, tokens: int, steps: float) -> None:
        """Account for a round that yielded `tokens` in the time of `steps` plain steps."""
        if self.pause_left:
            self.pause_left -= 1
            return

        self.balance = min(MAX_BALANCE, self.balance + tokens - steps)
        # A cheap drafter that offers nothing worth verifying drains the balance too slowly, so misses count too.
        accepted_a_draft = tokens > 1
        if accepted_a_draft:
            self.misses_left = MISSES_BEFORE_PAUSE
        else:
            self.misses_left -= 1

        if self.balance < 0 or self.misses_left == 0:
            self._pause()
        elif accepted_a_draft and self.balance >= HEALTHY_BALANCE:
            self.next_pause = SHORTEST_PAUSE

    def _pause(self) -> None:
        self.pause_left = self.next_pause
        self.next_pause = min(LONGEST_PAUSE, 2 * self.next_pause)
        self.balance = max(BALANCE_AFTER_PAUSE, self.balance)
        self.misses_left = MISSES_AFTER_PAUSE
