"""One engine, shared by the API and the page: the places in its queue, a request's stay, and the metrics."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock
from typing import Any, Self, TypeVar

from PIL import Image
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.concurrency import run_in_threadpool

from ..engine.engine import Engine
from ..processing.video import VideoPart
from .pictures import MAX_BYTES_IN_MEMORY, Fetch, PixelBudget, Result, WaitingPictures
from .refusals import Refusal
from .requests import ModelRequest
from .settings import ServerSettings
from .videos import RequestVideos

Asked = TypeVar("Asked", bound=ModelRequest)

PREPARING_PIXELS = 10_000_000  # even a small picture is enlarged and turned to floats, which takes as much memory
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


@dataclass(frozen=True)
class Origin:
    """What was loaded, as a drawing's record tells it. Clients read this, so it holds no path."""

    model: str
    bits: int | str | None = None
    vq_decoder: str | None = None
    revision: str | None = None


class Service:
    def __init__(self, engine: Engine, models: Mapping[str, Origin], settings: ServerSettings) -> None:
        self.engine = engine
        self.models = models  # by the names that clients choose them with: the base model, then the engine's adapters
        self.name = next(iter(models))
        self.settings = settings
        self.lock = Lock()
        self.places = engine.max_batch_size + settings.max_queue
        self.places_taken = 0
        self.budget = PixelBudget(settings.max_pixels)
        # Even at the model's size a picture takes tens of megabytes, so the engine gets a batch and a few more.
        self.max_prepared = engine.max_batch_size + 1 + engine.max_batch_size // 8
        self.prepared = asyncio.Semaphore(self.max_prepared)
        self.first_in_line = asyncio.Lock()
        self.held_back = 0
        self.metrics = ServerMetrics(self)

    def require_model(self, name: str | None) -> None:
        if name is not None and name not in self.models:
            message = f"This server has the model {' and '.join(map(repr, self.models))}, not {name!r}."
            raise Refusal(message, "model", status=404, code="model_not_found")

    def adapter(self, model: str | None) -> str | None:
        return None if model == self.name else model

    def require_room(self, count: int = 1, param: str = "n") -> None:
        if not self.engine.thread.is_alive():
            raise Refusal("The engine has stopped. The server's log says why.", status=503)
        if count > self.places:
            raise Refusal(f"{param} is {count}, but this server holds {self.places} answers at a time.", param)
        if self.places_taken + count > self.places:
            message = f"The server's {self.places} places are taken. Try again shortly."
            raise Refusal(message, status=429, code="queue_full", headers={"Retry-After": "1"})


class Visit:
    """A request's stay. However it ends, its places are freed and its unfinished work is cancelled."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.start = time.monotonic()
        self.pictures = WaitingPictures(service.settings)
        self.places = 0
        self.prepared = 0
        self.work: list[Future[Any]] = []
        self.has_ended = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    async def admit(self, read: Callable[[], Asked], fetch: Fetch | None = None, body_size: int = 0) -> Asked:
        """Reads the request, takes its places, and moves its pictures out of it into `pictures`."""

        def work() -> Asked:
            request = read()
            self.service.require_model(request.model)
            with self.service.lock:
                self.service.require_room(request.places, "n" if request.places == request.n else "best_of")
                self.places = 0 if self.has_ended else request.places
                self.service.places_taken += self.places
            sampling = VideoPart(**request.media_io_kwargs.video.model_dump())
            processor = self.service.engine.processor_of(self.service.adapter(request.model))
            videos = RequestVideos(processor, self.service.settings, sampling)
            self.pictures.add(request.take_urls(), videos, fetch)
            for param, link in request.links().items():
                link.pictures = self.pictures.counts[param]
            return request

        if body_size > MAX_BYTES_IN_MEMORY:  # a byte is copied about as often as a pixel
            return await self.service.budget.run(body_size, work)
        return await run_in_threadpool(work)

    async def with_pictures(self, use: Callable[[list[Image.Image]], Result]) -> Result:
        """Waits its turn, and calls `use` on another thread with the decoded pictures. It must not keep them."""
        service = self.service
        if not self.pictures.lengths:
            return await run_in_threadpool(use, [])
        service.held_back += self.places
        try:
            if not self.prepared:
                async with service.first_in_line:
                    while self.prepared < min(self.places, service.max_prepared):
                        await service.prepared.acquire()
                        if self.has_ended:  # a visit may end before its task is cancelled
                            service.prepared.release()
                            raise asyncio.CancelledError
                        self.prepared += 1
            pixels = self.pictures.pixels + PREPARING_PIXELS
            return await service.budget.run(pixels, lambda: use(self.pictures.decode()))
        finally:
            service.held_back -= self.places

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
            self.has_ended = True
            work, self.work = self.work, []
        for future in work:
            future.cancel()
        while self.prepared:
            self.prepared -= 1
            self.service.prepared.release()
        self.pictures.file.close()


class ServerMetrics:
    """What `/metrics` tells Prometheus."""

    def __init__(self, service: Service) -> None:
        self.registry = CollectorRegistry()  # the global one would allow only one app in a process
        ProcessCollector(registry=self.registry)
        self.responses = self.counter("responses", "Responses to API requests.", "route", "status")
        self.tokens = self.counter("tokens", "Tokens of finished answers.", "kind")
        self.images = self.counter("images", "Images drawn.")
        self.abandoned = self.counter("abandoned", "Answers and drawings that were cancelled.")
        self.first_token = self.histogram("first_token_seconds", "From a chat request to its first text.")
        self.duration = self.histogram("duration_seconds", "From a request to a finished answer or drawing.")
        self.gauge("running", "Requests in the engine's batch.", lambda: service.engine.running)
        self.gauge("waiting", "Requests that wait for it.", lambda: service.engine.waiting + service.held_back)
        self.gauge("places_taken", "Places that requests hold.", lambda: service.places_taken)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"mm_models_{name}", meaning, labels, registry=self.registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"mm_models_{name}", meaning, buckets=SECONDS, registry=self.registry)

    def gauge(self, name: str, meaning: str, value: Callable[[], int]) -> None:
        Gauge(f"mm_models_{name}", meaning, registry=self.registry).set_function(value)
