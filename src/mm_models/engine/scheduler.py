"""The engine's thread. Each turn reads a piece of one prompt, and decodes a token of every running request."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from ..core.causal_lm import MultimodalForCausalLM
from ..generation.reuse import ReuseCache
from ..layers.block import Block
from ..processing.processor import MultimodalProcessor
from .batch import Batch
from .inbox import Inbox, Question, Ticket
from .prefill import Prefill
from .request import Request

# Running requests take a step whenever so many tokens have passed a layer of the vision tower. Counts, and never
# clocks, decide the schedule, so that all ranks follow the same one.
TOWER_TOKENS_PER_STEP = 4096


class Scheduler:
    def __init__(
        self,
        model: MultimodalForCausalLM,
        processor: MultimodalProcessor[Any],
        inbox: Inbox,
        batch: Batch,
        reuse: ReuseCache,
    ) -> None:
        self.model, self.processor, self.inbox, self.batch, self.reuse = model, processor, inbox, batch, reuse
        self.waiting: deque[Ticket] = deque()
        self.tasks: deque[Ticket] = deque()
        self.prefill: Prefill | None = None  # of the first waiting request
        self.running: dict[Request, Ticket] = {}
        self.closing = False
        self.tower_tokens = 0

    @torch.no_grad()
    def run(self) -> None:
        try:
            while not (self.closing and self.is_idle):
                self.turn(wait=self.is_idle)
                if self.tasks:
                    self.perform(self.tasks[0])
                    self.tasks.popleft()
        except BaseException as error:
            self.inbox.fail_all(error)
            raise
        self.inbox.fail_all(RuntimeError("The first rank closed its engine without having made this request."))

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running or self.tasks)

    def turn(self, wait: bool = False) -> None:
        new, self.closing = self.inbox.receive(wait)
        for ticket in new:
            (self.waiting if isinstance(ticket.work, Question) else self.tasks).append(ticket)
        for ticket in [ticket for ticket in (*self.waiting, *self.running.values()) if ticket.cancelled]:
            self.end(ticket)
        if self.waiting:
            with self.failing([self.waiting[0]]):
                self.read_prompt(self.waiting[0])
        self.decode()

    def read_prompt(self, ticket: Ticket) -> None:
        assert isinstance(ticket.work, Question)
        request = ticket.request = ticket.request or Request(self.model, self.processor, *ticket.work)
        if self.batch.free_span(request.longest) is None:
            return
        prefill = self.prefill = self.prefill or Prefill(self.model, self.processor, self.reuse, request)
        tower = getattr(self.model.model, "vision_model", None) if request.prompt.images and self.running else None
        blocks = [module for module in tower.modules() if isinstance(module, Block)] if tower else []
        with after_each_call(blocks, self.during_the_tower):
            logits = prefill.advance()
        if logits is not None:
            self.batch.join(request, prefill.cache)
            self.running[request], self.prefill = self.waiting.popleft(), None
            self.sample([request], logits)

    def during_the_tower(self, hidden: Tensor) -> None:
        self.tower_tokens += hidden.shape[:-1].numel()
        if self.tower_tokens >= TOWER_TOKENS_PER_STEP:
            self.tower_tokens = 0
            self.decode()

    def decode(self) -> None:
        if requests := list(self.batch.seats):
            with self.failing([self.running[request] for request in requests]):
                self.sample(requests, self.batch.step())

    def sample(self, requests: Sequence[Request], logits: Tensor) -> None:
        rows, chosen = dict(zip(requests, logits.split(1), strict=True)), {}
        for request, own in rows.items():
            with self.failing([self.running[request]]):
                chosen[request] = request.choose(own)
        tokens = torch.cat(list(chosen.values())).tolist() if chosen else []  # the step's one wait for the device
        for request, token in zip(chosen, tokens, strict=True):
            ticket = self.running[request]
            with self.failing([ticket]):
                if piece := request.accept(token, rows[request]):
                    ticket.tell(piece)
                if request.finish_reason:
                    self.reuse.keep_prefix(self.batch.prefix(request))
                    self.end(ticket, request.answer())

    def perform(self, ticket: Ticket) -> None:
        """A task has the thread. After each of its passes through the decoder, the requests get a turn."""

        def between_passes(_: Tensor) -> None:
            self.turn()
            if ticket.cancelled:
                raise CancelledError

        assert callable(ticket.work)
        try:
            with after_each_call([self.model.model.language_model], between_passes):
                result = None if ticket.cancelled else ticket.work(self.model)
        except Exception as error:
            ticket.close(error=error)
        else:
            ticket.close(result)

    @contextmanager
    def failing(self, tickets: Sequence[Ticket]) -> Iterator[None]:
        """An error goes to these requests, and leaves the rest running."""
        try:
            yield
        except Exception as error:
            for ticket in tickets:
                if ticket.work is not None:
                    self.end(ticket, error=error)

    def end(self, ticket: Ticket, result: Any = None, error: Exception | None = None) -> None:
        if ticket in self.waiting:
            self.prefill = None if ticket is self.waiting[0] else self.prefill
            self.waiting.remove(ticket)
        if ticket.request is not None:
            self.running.pop(ticket.request, None)
            self.batch.leave(ticket.request, failed=error is not None)
        ticket.close(result, error)


@contextmanager
def after_each_call(modules: Sequence[nn.Module], action: Callable[[Tensor], None]) -> Iterator[None]:
    """Give `action` these modules' outputs: only on this thread, and not for calls that it makes itself."""
    thread, acting = get_ident(), False

    def hook(_: nn.Module, __: Any, output: Tensor) -> None:
        nonlocal acting
        if get_ident() == thread and not acting:
            acting = True
            try:
                action(output)
            finally:
                acting = False

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield
