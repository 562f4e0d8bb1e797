"""What `/metrics` tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.engine import Engine

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, engine: Engine, places_taken: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()  # the global one would allow only one app in a process
        ProcessCollector(registry=self.registry)
        self.responses = self.counter("responses", "Responses to API requests.", "route", "status")
        self.tokens = self.counter("tokens", "Tokens of finished answers.", "kind")
        self.images = self.counter("images", "Images drawn.")
        self.abandoned = self.counter("abandoned", "Answers and drawings that were cancelled.")
        self.first_token = self.histogram("first_token_seconds", "From a chat request to its first text.")
        self.duration = self.histogram("duration_seconds", "From a request to a finished answer or drawing.")
        self.gauge("running", "Answers that are being decoded.", lambda: engine.running)
        self.gauge("waiting", "Answers that are not being decoded yet, and drawings.", lambda: engine.waiting)
        self.gauge("places_taken", "Places that requests hold, in the batch and the queue.", places_taken)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"mm_models_{name}", meaning, labels, registry=self.registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"mm_models_{name}", meaning, buckets=SECONDS, registry=self.registry)

    def gauge(self, name: str, meaning: str, value: Callable[[], int]) -> None:
        Gauge(f"mm_models_{name}", meaning, registry=self.registry).set_function(value)
