"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jspec.api.outputs import Stats

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, depth: int):
        """`depth` is the maximum draft depth."""
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"jspec_{name}", meaning, labels, registry=self.registry)

        self.running = Gauge("jspec_requests_running", "Choices in a slot.", registry=self.registry)
        self.waiting = Gauge(
            "jspec_requests_waiting", "Choices in the queue.", registry=self.registry
        )
        self.first_token = Histogram(
            "jspec_time_to_first_token_seconds",
            "From joining the queue.",
            buckets=SECONDS,
            registry=self.registry,
        )
        self.requests = counter("requests", "Choices that have ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts, reused or not.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cached = counter("cached_prompt_tokens", "Tokens of the prompts that were reused.")
        self._rounds = counter("rounds", "Rounds, by the size of draft that was chosen.", "size")
        self._drafts = counter("drafts", "Rounds that drafted.")
        self._draft_tokens = counter("draft_tokens", "Tokens proposed.")
        self._accepted = counter("accepted_tokens", "Drafts accepted and returned.")
        self._by_position = counter(
            "accepted_tokens_by_position", "The same, by depth.", "position"
        )
        for position in range(depth):
            self._by_position.labels(position)
        for outcome in ("stop", "length", "tool_calls", "error", "cancelled"):
            self.requests.labels(outcome)

    def note(self, stats: Stats) -> None:
        self._cached.inc(stats.num_cached_tokens)
        self._drafts.inc(stats.num_drafts)
        self._draft_tokens.inc(stats.num_draft_tokens)
        self._accepted.inc(stats.num_accepted_tokens)
        for position, count in enumerate(stats.num_accepted_by_position):
            self._by_position.labels(position).inc(count)
        for size, count in stats.num_rounds_by_draft_size.items():
            self._rounds.labels(size).inc(count)
