"""Rows answered by an engine."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from ..cli.answering import answering_processor
from ..engine.engine import Engine
from ..engine.request import Answer
from ..generation.prompt import read_prompt
from ..generation.structured import require_whole
from ..processing.messages import user_message
from ..processing.pdf import pictures_in
from .jobs import ROW_FAULTS, Loading, Outcome
from .rows_v1 import Row, with_pictures

TRIAL = [user_message("Hello")]
BATCHES_AHEAD = 16  # of a long answer. A kill loses the answers that wait behind it


@dataclass(frozen=True)
class AnswerJob:
    loading: Loading
    batch_size: int
    seed: int
    longest_edge: int | None
    options: dict[str, Any]  # of `Engine.submit`

    @property
    def rows_per_block(self) -> int:
        return 8 * self.batch_size

    def check(self) -> None:
        read_prompt(self.loading.checkpoint().processor(longest_edge=self.longest_edge), TRIAL, self.options["think"])

    def settings(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if name != "do_sample"}
        if self.options.get("do_sample") is False:
            options["temperature"] = 0
        return self.loading.settings() | {"seed": self.seed, "longest_edge": self.longest_edge} | options

    def start(self) -> "Answerer":
        return Answerer(self)


class Answerer:
    def __init__(self, job: AnswerJob) -> None:
        processor = answering_processor(job.loading.checkpoint(), job.longest_edge, job.loading.device)
        self.job, self.engine = job, Engine(job.loading.load(draws=False), processor, job.batch_size)

    def __call__(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        briefly: dict[str, Any] = self.job.options | {"max_new_tokens": 1}
        self.engine.submit(TRIAL, **briefly).cancel()  # a bad option is no row's fault
        ahead: deque[Future[Answer]] = deque()
        for row in rows:
            ahead.append(self.submit(row))
            # These hold their pictures, so only a few more than the engine's batch are let in.
            if len(unfinished := [answer for answer in ahead if not answer.done()]) > 1.5 * self.job.batch_size:
                wait(unfinished, return_when=FIRST_COMPLETED)
            while ahead and (ahead[0].done() or len(ahead) >= BATCHES_AHEAD * self.job.batch_size):
                yield self.outcome(ahead.popleft())
        yield from map(self.outcome, ahead)

    def submit(self, row: Row) -> Future[Answer]:
        try:
            messages = with_pictures(row.messages, pictures_in)
            return self.engine.submit(messages, seed=self.job.seed + row.number - 1, **self.job.options)
        except ROW_FAULTS as error:
            refused: Future[Answer] = Future()
            refused.set_exception(ValueError(str(error)))  # the error's traceback would hold the pictures
            return refused

    def outcome(self, future: Future[Answer]) -> Outcome:
        try:
            answer = future.result()
            if "json_schema" in self.job.options:
                require_whole(answer.text)
        except ROW_FAULTS as error:
            return Outcome(error=str(error))
        return Outcome(answer.text, was_cut=answer.finish_reason == "length")

    def close(self) -> None:
        self.engine.close(cancel=True)
