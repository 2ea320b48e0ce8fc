"""What `GET /metrics` reports, in Prometheus' format."""

from functools import partial

import prometheus_client as prometheus

from draftsmith.engine.generation import Round
from draftsmith.engine.sequence import Sequence

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class ServerMetrics:
    """The counters of one server."""

    def __init__(self) -> None:
        # Load tools add up every series whose name starts alike, and would add in the times of creation.
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        counter = partial(prometheus.Counter, registry=self.registry)
        gauge = partial(prometheus.Gauge, registry=self.registry)
        info = partial(prometheus.Info, registry=self.registry)
        histogram = partial(prometheus.Histogram, registry=self.registry, buckets=SECONDS)

        self.refusals = counter("draftsmith_refusals", "Requests that got an error, by HTTP status", ["status"])
        self.answers = counter("draftsmith_answers", "Answers that have ended, by reason", ["reason"])
        self.recorded = counter("draftsmith_recorded", "Answers offered to serve.record, by outcome", ["outcome"])
        self.prompt_tokens = counter("draftsmith_prompt_tokens", "Tokens in prompts")
        self.cached_tokens = counter("draftsmith_cached_tokens", "Prompt tokens found in the prefix cache")
        self.generated_tokens = counter("draftsmith_generated_tokens", "Tokens in answers")
        self.first_token = histogram("draftsmith_time_to_first_token_seconds", "From arrival to the first token")
        self.duration = histogram("draftsmith_answer_seconds", "From arrival to the end of an answer")
        self.running = gauge("draftsmith_running", "Sequences in the batch")
        self.waiting = gauge("draftsmith_waiting", "Sequences in the queue")
        self.cache_tokens = gauge("draftsmith_cache_tokens", "Tokens in the KV cache")
        self.head = info("draftsmith_head", "The live head: its run or folder, and a hash of its weights")
        self.swaps = counter("draftsmith_head_swaps", "Heads offered to the server, by outcome", ["outcome"])
        self.training = gauge("draftsmith_training", "1 while serve.learn has a head in training, paused or not")
        self.trainings = counter("draftsmith_trainings", "Heads that serve.learn has trained, by outcome", ["outcome"])

        # Under vLLM's names, load tools and dashboards find these by themselves.
        self.rounds = counter("vllm:spec_decode_num_drafts", "Verification rounds, with or without drafts")
        self.drafted = counter("vllm:spec_decode_num_draft_tokens", "Drafted tokens")
        self.accepted = counter("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were accepted")
        self.accepted_at = counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "The same, by depth from 0", ["position"]
        )
        self._round_count = 0
        self._round_tokens = 0
        acceptance = gauge("draftsmith_acceptance_length", "Tokens for each round since the start")
        acceptance.set_function(lambda: self._round_tokens / self._round_count if self._round_count else 1.0)

    def observe_first_token(self, sequence: Sequence, seconds: float) -> None:
        self.first_token.observe(seconds)
        self.prompt_tokens.inc(sequence.prompt_length)
        self.cached_tokens.inc(sequence.cached_tokens)
        self.generated_tokens.inc()

    def observe_round(self, round_: Round) -> None:
        accepted = len(round_.tokens) - 1  # the last is the target's own
        self._round_count += 1
        self._round_tokens += len(round_.tokens)
        self.generated_tokens.inc(len(round_.tokens))
        self.rounds.inc()
        self.drafted.inc(len(round_.tree.tokens) - 1)
        self.accepted.inc(accepted)
        for position in range(accepted):
            self.accepted_at.labels(position).inc()
