"""The engine without its thread: requests go in, and each `step` advances all of them."""

import secrets
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.causal_lm import MultimodalForCausalLM
from ..core.ranks import has_process_group
from ..errors import ContextLengthError
from ..integrations.deepspeed import shard_count, shard_group
from .adapters import Adapters
from .decoding_step import plain_inference
from .drawings import Drawing, DrawingQueue
from .encoder import ImageEncoder
from .limits import Limits
from .model_state import ModelState
from .page_pool import PAGE_SIZE, PagePool
from .request import TextRequest, TokenRequest
from .request_queue import Handle, from_first_rank
from .runner import Logits, ModelRunner, partition
from .sampler import BatchSampler, Sampled
from .scheduler import ScheduledWork, Scheduler
from .scoring import ScoreRequest

FIRST_PAGES = 128
TOWERS = ("model.vision_model", "model.autoencoder")


class EngineCore:
    def __init__(self, model: MultimodalForCausalLM, limits: Limits, adapters: Adapters, grows: bool = False) -> None:
        """One that `grows` takes only text. Its pool starts small and doubles, which captures the graphs again."""
        self.model, self.adapters, self.grows = model, adapters, grows
        self.group = ranks_of(model)
        sizes = limits.on(model.device)
        rows = sizes.max_batch_size * (1 if grows else getattr(model, "max_guidance_branches", 1))
        with plain_inference(model.device):
            self.runner = ModelRunner(model, adapters, rows, limits.kv_dtype(model.device))
            pages = cached_pages = FIRST_PAGES
            if not grows:
                self.runner.join_weights()  # it changes what is free
                pages, cached_pages = limits.pages(model, self.runner.like.device, self.runner.page_bytes, rows)
            chosen = (pages, cached_pages, limits.cache_bytes(model), secrets.randbits(63))
            pages, cached_pages, cache_bytes, seed = from_first_rank(chosen, self.group)
            self.runner.allocate(pages)
            self.sampler = BatchSampler(model, seed)
        self.scheduler: Scheduler[TokenRequest] = Scheduler(PagePool(pages, cached_pages), *sizes[:2])
        self.encoder = ImageEncoder(model.model, sizes.max_encoder_pixels, cache_bytes)
        self.state = ModelState(model)
        self.overlaps = model.device.type != "cpu"  # the host then reads a step's tokens while the next one runs
        self.sampled: Sampled | None = None
        self.jobs: dict[Handle, TokenRequest | Drawing] = {}
        self.handles: dict[TokenRequest, Handle] = {}
        self.drawings = DrawingQueue(*sizes[:2])

    @property
    def waiting(self) -> int:
        """The jobs that no step works on yet. Other threads may ask."""
        drawings = list(self.drawings.begun.values())
        queued = set(self.scheduler.waiting.copy())
        texts = sum(isinstance(request, TextRequest | ScoreRequest) for request in queued)
        return texts + len(self.drawings.waiting) + sum(own in queued for d in drawings for own in d.pictures[:1])

    def has_model_changed(self, has_arrivals: bool) -> bool:
        """The longer checks are for new requests, and the longest is for when no step would have to wait for it."""
        if has_arrivals and not self.jobs:
            return self.state.has_changed() or self.runner.decoding_step.have_weights_moved()
        return self.state.has_switched() or (has_arrivals and self.state.was_written())

    def release(self) -> None:
        """The traceback of a failed request may keep this object alive, but must not keep the device's memory."""
        del self.runner, self.encoder

    def check_fits(self, request: TokenRequest) -> None:
        if not self.grows and request.max_pages > (pages := self.scheduler.pool.num_pages):
            raise ContextLengthError(
                f"The prompt and its answer need room for {request.max_pages * PAGE_SIZE} tokens, but "
                f"`kv_memory` holds {pages * PAGE_SIZE}. Raise that, or lower `max_new_tokens`."
            )

    def grow(self) -> None:
        needed = sum(own.max_pages(request.steps_taken + 1) for request in self.handles for own in request.sequences)
        if needed > self.scheduler.pool.num_pages:
            self.runner.allocate(2 * needed)
            self.scheduler.pool.num_pages = self.scheduler.pool.max_cached_pages = 2 * needed

    def add(self, handle: Handle, job: TokenRequest | Drawing) -> None:
        self.jobs[handle] = job
        if isinstance(job, Drawing):
            self.drawings.waiting.append((handle, job))
            return
        with self.failing([handle]):
            self.schedule(handle, job)

    def schedule(self, handle: Handle, request: TokenRequest) -> None:
        self.check_fits(request)
        self.handles[request] = handle
        self.scheduler.waiting.append(request)

    def end(self, handle: Handle, result: Any = None, error: BaseException | None = None) -> None:
        if (job := self.jobs.pop(handle, None)) is None:
            return
        for request in job.pictures if isinstance(job, Drawing) else [job]:
            self.retire(request)
        if isinstance(job, Drawing):
            self.drawings.remove(handle, job)
        if not self.jobs:
            self.sampled = None  # only steps that nobody needs can still be under way
        handle.close(result, error)

    def retire(self, request: TokenRequest) -> None:
        if self.handles.pop(request, None) is not None:
            request.is_over = True
            self.scheduler.remove(request)

    @contextmanager
    def failing(self, owners: Iterable[Handle | TokenRequest]) -> Iterator[None]:
        """An error goes to these, and leaves the rest running."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # their tensors would live as long as the future
            for owner in owners:
                if handle := (self.handles.get(owner) if isinstance(owner, TokenRequest) else owner):
                    self.end(handle, error=error)

    def step(self) -> None:
        with plain_inference(self.runner.device):
            while handle := self.drawings.admit():
                self.resume(handle)
            if self.grows:
                self.grow()
            self.run(self.scheduler.schedule())
            self.continue_drawings()

    def run(self, batch: dict[TokenRequest, ScheduledWork]) -> None:
        """The last step's tokens may still be pending. They are read as late as possible: before this one samples."""
        if any(work.pieces or work.image_keys for work in batch.values()):
            self.read_tokens()  # they are ready, and should not wait for the prefill
        logits = self.prefill(batch)
        answered = {request for requests, _ in logits for request in requests}
        ready = [request for request, work in self.live(batch) if work.decodes]
        logits += self.decode([own for own in ready if own not in answered and not isinstance(own, ScoreRequest)])
        self.read_tokens()
        self.sample(logits)
        for request, work in self.live(batch):
            self.scheduler.advance(request, work)
            if work.decodes and isinstance(request, ScoreRequest):
                with self.failing([request]):
                    self.end(self.handles[request], request.result())
        wanted = [(request, image) for request, work in self.live(batch) for image in work.to_encode]
        if wanted or not self.overlaps or any(drawing.flow for drawing in self.drawings.begun.values()):
            self.read_tokens()  # no decoding step comes next, so there is nothing to overlap with
        self.encode([(request, image) for request, image in wanted if not request.is_over])

    def live(self, batch: dict[TokenRequest, ScheduledWork]) -> list[tuple[TokenRequest, ScheduledWork]]:
        return [(request, work) for request, work in batch.items() if not request.is_over]

    def prefill(self, batch: dict[TokenRequest, ScheduledWork]) -> Logits:
        if copies := [copy for _, work in self.live(batch) for copy in work.copies]:
            self.runner.copy_pages(copies)
        for request, work in self.live(batch):
            for sequence in work.image_keys:
                with self.failing([request]), self.adapters.active(request.adapter):
                    self.runner.store_image_keys(sequence)
        pieces, logits = [], []
        for request, work in self.live(batch):
            # An answer's last token passes with its piece, which spares a second reading of the weights.
            more = work.decodes and isinstance(request, TextRequest)
            pieces += [(request, piece._replace(stop=piece.stop + more)) for piece in work.pieces]
        for adapter, together in partition(pieces, lambda item: item[0].adapter).items():
            with self.failing([request for request, _ in together]), self.adapters.active(adapter):
                logits += self.runner.prefill(together)
        return logits

    def decode(self, requests: list[TokenRequest]) -> Logits:
        logits = []
        for together in partition(requests, lambda own: self.adapters.can_mix or own.adapter).values():
            with self.failing(together):
                logits += self.runner.decode(together, self.sampled.tokens if self.sampled else None)
        return logits

    def sample(self, logits: Logits) -> None:
        """With overlap, some rows have ended since their step was launched. They are sampled too, and ignored."""
        if not all(request.is_over for requests, _ in logits for request in requests):
            with self.failing([request for requests, _ in logits for request in requests]):
                self.sampled = self.sampler(logits)

    def read_tokens(self) -> None:
        if self.sampled is None:
            return
        sampled, self.sampled = self.sampled, None
        for request, token in zip(sampled.requests, sampled.read(), strict=True):
            if not request.is_over:
                with self.failing([request]):
                    self.accept(request, token)

    def accept(self, request: TokenRequest, token: int) -> None:
        handle = self.handles[request]
        request.accept(token)
        if isinstance(request, TextRequest):
            if piece := request.new_text():
                handle.tell(piece)
            for call in request.new_calls():
                handle.tell(*call)
            if request.finish_reason:
                self.end(handle, request.answer(request.finish_reason))
        else:
            if len(request.tokens) == request.max_new_tokens:
                self.retire(request)
            handle.tell(*self.drawings.begun[handle].progress)

    def encode(self, wanted: list[tuple[TokenRequest, Any]]) -> None:
        """The pictures that share the oldest request's tower."""
        towers = partition(wanted, lambda item: self.adapters.if_changing(item[0].adapter, *TOWERS))
        for adapter, together in list(towers.items())[:1]:
            with self.failing([request for request, _ in together]), self.adapters.active(adapter):
                self.encoder.encode([image for _, image in together], adapter)

    def continue_drawings(self) -> None:
        flowing = [(handle, drawing) for handle, drawing in self.drawings.begun.items() if drawing.flow]
        for adapter, together in partition(flowing, lambda item: item[1].adapter).items():
            with self.failing([handle for handle, _ in together]), self.adapters.active(adapter):
                first, *others = [drawing.flow for _, drawing in together if drawing.flow]
                first.advance(others, self.scheduler.max_num_batched_tokens)
        for handle, drawing in list(self.drawings.begun.items()):
            done, total = drawing.progress
            if drawing.flow:
                handle.tell(done, total)
            if done == total and handle in self.jobs:
                self.resume(handle)

    def resume(self, handle: Handle) -> None:
        drawing = self.drawings.begun[handle]
        with self.failing([handle]), self.adapters.active(drawing.adapter):
            try:
                drawing.resume(self.model.device)
            except StopIteration as end:
                self.end(handle, end.value)
            for picture in drawing.pictures:
                self.schedule(handle, picture)


def ranks_of(model: MultimodalForCausalLM) -> Any:
    return shard_group() if has_process_group() and shard_count(model) > 1 else None
