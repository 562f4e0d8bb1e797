"""What turns rows into outcomes. A job only describes the work, so that it can be sent to other machines."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch

from ..engine.engine import Engine
from ..engine.prompt import read_prompt
from ..engine.request import Answer
from ..engine.scoring import Choice
from ..errors import InputError
from ..generation.drawing import DrawingOutput
from ..generation.drawing_request import DrawingRequest, drawn_pictures
from ..generation.png_record import DrawingRecord
from ..hub.loading import Checkpoint
from ..processing.messages import user_message
from ..processing.pages import Page, as_pictures, fetched
from .rows import BatchRow, Outcome, with_pictures

# What one row can cause. Anything else ends the run.
ROW_FAULTS = (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError)
TRIAL = [user_message("Hello")]

Submitted = tuple[Future[Any], Callable[[Any], Outcome]]  # with what makes an outcome of its result


@dataclass(frozen=True)
class AnswerJob:
    checkpoint: Checkpoint
    loading: dict[str, Any]  # device, dtype and bits
    limits: dict[str, Any]  # keywords of `Engine`
    seed: int
    options: dict[str, Any]  # of `Engine.submit`, or else `choices`
    settings: dict[str, Any]  # of the processor
    must_be_whole: bool  # JSON and captions are of no use when cut

    batches_per_block: ClassVar[int] = 8  # keep a worker of a cluster busy for a while

    def check(self) -> None:
        """Shows mistakes before the weights load."""
        read_prompt(self.checkpoint.processor(**self.settings), TRIAL, self.options["think"])

    def start(self) -> Engine:
        processor = self.checkpoint.processor(**self.settings)
        engine = Engine(self.checkpoint.inference_model(**self.loading, draws=False), processor, **self.limits)
        briefly: dict[str, Any] = self.options | {"max_new_tokens": 1}
        try:  # a bad option is no row's fault
            if choices := self.options.get("choices"):
                engine.choose(TRIAL, choices).cancel()
            else:
                engine.submit(TRIAL, **briefly).cancel()
        except BaseException:
            engine.close(cancel=True)
            raise
        return engine

    def submit(self, engine: Engine, row: BatchRow) -> Submitted:
        messages = with_pictures(row.messages, as_pictures)
        if choices := self.options.get("choices"):
            return engine.choose(messages, choices), self.outcome
        return engine.submit(messages, seed=self.seed + row.number - 1, **self.options), self.outcome

    def outcome(self, answer: Answer) -> Outcome:
        if isinstance(answer, Choice):  # the ledger keeps one text for a row
            return Outcome(json.dumps({"answer": answer.text, "probability": answer.probability}), "stop")
        if answer.finish_reason == "length" and self.must_be_whole:
            return Outcome(None, "length", "The answer reached `max_new_tokens` before it was whole. Raise that limit.")
        limit = self.options.get("max_new_tokens", answer.completion_tokens)
        return Outcome(answer.text, answer.finish_reason, token_limit=limit)


@dataclass(frozen=True)
class DrawJob:
    checkpoint: Checkpoint
    loading: dict[str, Any]
    limits: dict[str, Any]
    seed: int
    options: dict[str, Any]  # of `generate_images`
    vq_decoder: str | None
    best_of: int | None

    batches_per_block: ClassVar[int] = 1

    def check(self) -> None:
        request = DrawingRequest("A pear", settings=self.options, best_of=self.best_of)
        processor = self.checkpoint.processor()
        request.inputs(processor)
        request.check(self.with_decoder(self.checkpoint.skeleton()), processor)

    def with_decoder(self, model: Any) -> Any:
        if self.vq_decoder:
            if not hasattr(model, "attach_vq_decoder"):
                raise InputError("This model has its own decoder. `vq_decoder` is for Chameleon.")
            model.attach_vq_decoder(self.vq_decoder)
        return model

    def start(self) -> Engine:
        model = self.with_decoder(self.checkpoint.inference_model(**self.loading))
        return Engine(model, self.checkpoint.processor(), **self.limits)

    def submit(self, engine: Engine, row: BatchRow) -> Submitted:
        *others, last = row.messages[0]["content"]
        if len(row.messages) > 1 or "text" not in last or len(others) != len(row.pictures):
            raise InputError("A row to draw has one message: any pictures to edit, and then one text.")
        pictures = [picture for source in row.pictures for picture in as_pictures(source)]
        seed = self.seed + (row.number - 1) * (self.best_of or 1)  # or equal rows would often share their winner
        request = DrawingRequest(last["text"], pictures, seed, settings=self.options, best_of=self.best_of)
        name = "a loaded model" if self.checkpoint.loaded else self.checkpoint.name  # its files may hold other weights
        precision = {"dtype": self.loading["dtype"], "bits": self.loading["bits"]}
        record = request.record(name, revision=self.checkpoint.commit, vq_decoder=self.vq_decoder, **precision)
        (future,) = request.submit(engine)
        return future, partial(self.outcome, record)

    def outcome(self, record: DrawingRecord, drawn: DrawingOutput) -> Outcome:
        (picture,) = drawn_pictures([drawn], record.seed)
        verdict = "" if picture.score is None else json.dumps({"seed": picture.seed, "score": picture.score})
        return Outcome(verdict, "stop", drawing=(picture.image, record.of_picture(picture.seed)))


class Worker:
    def __init__(self, job: AnswerJob | DrawJob) -> None:
        self.job = job
        self.engine = job.start()

    def __call__(self, rows: Iterable[BatchRow]) -> Iterator[tuple[int, Outcome]]:
        """Each row's number and outcome as soon as it ends, so that no answer waits unsaved behind a long one."""
        running: dict[Future[Any], tuple[int, Callable[[Any], Outcome]]] = {}

        def finished(timeout: float | None) -> Iterator[tuple[int, Outcome]]:
            for future in wait(running, timeout, FIRST_COMPLETED).done:
                number, outcome_of = running.pop(future)
                try:
                    yield number, outcome_of(future.result())
                except ROW_FAULTS as error:
                    yield number, Outcome(error=str(error) or repr(error))

        fetch = lru_cache(1)(fetched)  # one download serves all of a document's pages

        def at_hand(picture: Any) -> list[Any]:
            return [Page(fetch(picture.file), picture.number) if isinstance(picture, Page) else picture]

        for row in rows:
            try:
                future, outcome_of = self.job.submit(
                    self.engine, replace(row, messages=with_pictures(row.messages, at_hand))
                )
                running[future] = row.number, outcome_of
            except ROW_FAULTS as error:
                yield row.number, Outcome(error=str(error) or repr(error))
            # Waiting rows hold their pictures, so only a few more than the engine's batch are let in.
            yield from finished(None if len(running) > 1.5 * self.engine.max_batch_size else 0)
        while running:
            yield from finished(None)


def in_this_process(job: AnswerJob | DrawJob, rows: Iterable[BatchRow], count: int) -> Generator[Any, None, None]:
    worker = Worker(job)
    try:
        yield from worker(rows)
    finally:
        worker.engine.close(cancel=True)
