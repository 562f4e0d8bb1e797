"""One engine, shared by the API and the page, and the places in its queue."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock
from typing import Any, Self

from ..engine.engine import Engine
from .fields import ModelRequest
from .metrics import Metrics
from .refusals import Refusal
from .settings import ServerSettings


@dataclass(frozen=True)
class Origin:
    """What was loaded, as a drawing's record tells it. Clients read this, so it holds no path."""

    model: str
    bits: int | None = None
    vq_decoder: str | None = None


class Service:
    def __init__(self, engine: Engine, name: str, origin: Origin, settings: ServerSettings) -> None:
        self.engine, self.name, self.origin, self.settings = engine, name, origin, settings
        self.places = engine.scheduler.batch.most_requests + settings.max_queue
        self.places_taken = 0
        self.lock = Lock()
        self.metrics = Metrics(engine, lambda: self.places_taken)

    @property
    def is_alive(self) -> bool:
        return self.engine.thread.is_alive()

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has the model {self.name!r}, not {name!r}."
            raise Refusal(message, "model", status=404, code="model_not_found")

    def require_room(self, count: int = 1) -> None:
        if not self.is_alive:
            raise Refusal("The engine has stopped. The server's log says why.", status=503)
        if count > self.places:
            raise Refusal(f"n is {count}, but this server holds {self.places} answers at a time.", "n")
        if self.places_taken + count > self.places:
            message = f"The server's {self.places} places are taken. Try again shortly."
            raise Refusal(message, status=429, code="queue_full", headers={"Retry-After": "1"})


class Visit:
    """A request's stay. However it ends, its places are freed and its unfinished work is cancelled."""

    def __init__(self, service: Service) -> None:
        self.service, self.start = service, time.monotonic()
        self.places = 0
        self.work: list[Future[Any]] = []
        self.has_ended = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def admit(self, request: ModelRequest) -> None:
        """Comes before any picture is decoded, so that the queue's length also bounds their memory."""
        self.service.require_model(request.model)
        with self.service.lock:
            self.service.require_room(request.n)
            self.service.places_taken += request.n
            self.places += request.n

    def keep(self, future: Future[Any]) -> None:
        """Work is submitted on another thread, which may get there after the client has left."""
        future.add_done_callback(self.count)
        with self.service.lock:
            self.work.append(future)
            is_late = self.has_ended
        if is_late:
            future.cancel()

    def count(self, future: Future[Any]) -> None:
        if future.cancelled():
            self.service.metrics.abandoned.inc()
        elif future.exception() is None:
            self.service.metrics.duration.observe(self.seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.service.lock:
            self.service.places_taken -= self.places
            work, self.work, self.has_ended = self.work, [], True
        for future in work:
            future.cancel()
