"""How work gets from callers' threads to the engine's, and from the first rank of a sharded model to the others."""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from threading import Condition, RLock
from typing import Any, NamedTuple

import torch.distributed as dist

from ..core.causal_lm import MultimodalForCausalLM
from ..generation.prompt import Prompt
from .request import Request

HEARTBEAT = 5.0  # seconds; ranks that wait for a broadcast would otherwise time out
MOST_UNCLAIMED = 1024


class Question(NamedTuple):
    prompt: Prompt
    options: dict[str, Any]


Task = Callable[[MultimodalForCausalLM], Any]  # other work that needs the model, such as drawing


class Ticket:
    """The caller's side of a piece of work. Its future stays pending to the end, so that it can be cancelled."""

    def __init__(self, number: int, work: Question | Task | None = None, request: Request | None = None) -> None:
        self.number, self.work, self.request = number, work, request
        self.future: Future[Any] = Future()
        self.cancelled = False  # as all ranks know it
        self.lock = RLock()
        self.on_text: Callable[[str], None] | None = None
        self.unheard: list[str] = []

    def listen(self, on_text: Callable[[str], None] | None) -> None:
        with self.lock:
            self.on_text = on_text or (lambda _: None)
            while self.unheard:
                self.on_text(self.unheard.pop(0))

    def tell(self, piece: str) -> None:
        with self.lock:
            (self.on_text or self.unheard.append)(piece)

    def close(self, result: Any = None, error: BaseException | None = None) -> None:
        self.work = self.request = None
        if self.cancelled:
            self.future.cancel()
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(result) if error is None else self.future.set_exception(error)


class News(NamedTuple):
    work: list[tuple[int, Question | Task | None]]
    cancelled: list[int]
    closing: bool


class Inbox:
    """With a `group`, its first rank decides what arrives when, so that all ranks take the same steps.

    The others need not submit anything. If they do, their n-th submission is given the result of the first rank's.
    """

    def __init__(self, group: Any = None) -> None:
        self.group, self.follows = group, group is not None and dist.get_rank(group) > 0
        self.changed, self.numbers = Condition(), count()
        self.arrived: list[Ticket] = []
        self.open: dict[int, Ticket] = {}
        self.unpaired: dict[int, Ticket] = {}  # on a following rank: known to only one of the two threads so far
        self.closing = self.abandoning = False

    def post(self, work: Question | Task, request: Request | None, on_text: Callable[[str], None] | None) -> Ticket:
        with self.changed:
            if self.closing:
                raise RuntimeError("This engine is closed.")
            number = next(self.numbers)
            ticket = self.paired(number) if self.follows else Ticket(number, work, request)
            ticket.listen(on_text)
            if not self.follows:
                self.arrived.append(ticket)
                self.changed.notify()
        return ticket

    def close(self, abandon: bool) -> None:
        with self.changed:
            self.closing, self.abandoning = True, self.abandoning or abandon
            self.changed.notify()

    def fail_all(self, error: BaseException) -> None:
        """When the engine's thread ends, nobody may be left waiting."""
        self.close(abandon=False)
        for ticket in (*self.open.values(), *self.arrived, *self.unpaired.values()):
            if not ticket.future.done():
                ticket.close(error=error)

    def receive(self, wait: bool) -> tuple[list[Ticket], bool]:
        """The new tickets, and whether no more will come. It also marks those that have been cancelled."""
        with self.changed:
            if wait and not self.follows:
                self.changed.wait_for(lambda: self.arrived or self.closing, HEARTBEAT if self.group else None)
            new, self.arrived = self.arrived, []
            self.open = {ticket.number: ticket for ticket in (*self.open.values(), *new) if ticket.work is not None}
            cancelled = [number for number, own in self.open.items() if self.abandoning or own.future.cancelled()]
            news = News([(ticket.number, ticket.work) for ticket in new], cancelled, self.closing)
        if self.group is not None:
            news = self.shared(news)
        if self.follows:
            new = [self.mirrored(number, work) for number, work in news.work]
        for number in news.cancelled:
            self.open[number].cancelled = True
        return new, news.closing

    def shared(self, value: Any) -> Any:
        """The first rank's value."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def mirrored(self, number: int, work: Question | Task | None) -> Ticket:
        with self.changed:
            ticket = self.open[number] = self.paired(number)
            ticket.work = work
            for old in [old for old in self.unpaired if old < number - MOST_UNCLAIMED]:
                del self.unpaired[old]
        return ticket

    def paired(self, number: int) -> Ticket:
        return self.unpaired.pop(number, None) or self.unpaired.setdefault(number, Ticket(number))
