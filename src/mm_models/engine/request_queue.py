"""How requests get from callers' threads to the engine's, and from the first rank of a sharded model to the others."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from threading import Condition, RLock
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import InputError

HEARTBEAT = 5.0  # seconds; ranks that wait for a broadcast would otherwise time out
MAX_UNCLAIMED = 1024


class Handle:
    """The caller's side of a request. Its future stays pending to the end, so that it can be cancelled."""

    def __init__(self, number: int = 0, give_up: Callable[[int], None] = lambda _: None) -> None:
        self.number, self.give_up = number, give_up
        self.error: Exception | None = None  # of the listener
        self.future: Future[Any] = Future()
        self.lock = RLock()
        self.listener: Callable[..., None] | None = None
        self.unheard: list[tuple[Any, ...]] = []

    def listen(self, listener: Callable[..., None] | None) -> None:
        with self.lock:
            self.listener = listener or (lambda *_: None)
            while self.unheard:
                self.tell(*self.unheard.pop(0))

    def tell(self, *news: Any) -> None:
        with self.lock:
            if self.listener is None:
                self.unheard.append(news)
            elif self.error is None:
                try:
                    self.listener(*news)
                except Exception as error:  # only this rank knows of it, so the request ends as a cancelled one does
                    self.error = error
                    self.give_up(self.number)

    def close(self, result: Any = None, error: BaseException | None = None) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        if (error := error or self.error) is None:
            self.future.set_result(result)
        else:
            self.future.set_exception(error)


class Arrival(NamedTuple):
    handle: Handle
    order: Any  # what was asked for; it pickles
    job: Any = None  # what the caller's thread made of it


class Arrivals(NamedTuple):
    new: list[Arrival]
    cancelled: list[Handle]
    model_changed: bool
    closing: bool


class RequestQueue:
    """With a `group`, its first rank decides what arrives when, so that all ranks take the same steps.

    The others need not submit anything. If they do, their n-th submission is given the result of the first rank's.
    """

    def __init__(self, group: Any = None) -> None:
        self.group, self.follows = group, group is not None and dist.get_rank(group) > 0
        self.changed, self.numbers = Condition(), count()
        self.arrived: list[Arrival] = []
        self.cancelled: list[int] = []
        self.open: dict[int, Handle] = {}
        self.unpaired: dict[int, Handle] = {}  # on a following rank: known to only one of the two threads so far
        self.closing = self.abandoning = False

    def post(self, order: Any, job: Any, listener: Callable[..., None] | None) -> Future[Any]:
        if self.group is not None:
            try:
                pickle.dumps(order)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise InputError(f"A sharded model's ranks are sent each request, so it must pickle: {error}") from None
        with self.changed:
            if self.closing:
                raise RuntimeError("This engine is closed.")
            number = next(self.numbers)
            handle = self.paired(number) if self.follows else Handle(number, self.give_up)
            handle.listen(listener)
            if not self.follows:
                handle.future.add_done_callback(lambda future: self.note_end(number, future))
                self.open[number] = handle
                self.arrived.append(Arrival(handle, order, job))
                self.changed.notify()
        return handle.future

    def give_up(self, number: int) -> None:
        with self.changed:
            self.cancelled.append(number)

    def note_end(self, number: int, future: Future[Any]) -> None:
        with self.changed:
            if future.cancelled() and not self.follows:
                self.cancelled.append(number)
            else:
                self.open.pop(number, None)

    def close(self, abandon: bool) -> None:
        with self.changed:
            self.closing, self.abandoning = True, self.abandoning or abandon
            self.changed.notify()

    def fail_all(self, error: BaseException) -> None:
        """When the engine's thread ends, nobody may be left waiting."""
        self.close(abandon=False)
        for handle in (*self.open.values(), *self.unpaired.values()):
            if not handle.future.done():
                handle.close(error=error)

    def receive(self, wait: bool, has_model_changed: Callable[[bool], bool]) -> Arrivals:
        """`has_model_changed` is told whether new requests have come."""
        with self.changed:
            if wait and not self.follows:
                self.changed.wait_for(lambda: self.arrived or self.closing, HEARTBEAT if self.group else None)
            new, self.arrived = self.arrived, []
            cancelled, self.cancelled = list(self.open) if self.abandoning else self.cancelled, []
            closing = self.closing
        changed = not self.follows and has_model_changed(bool(new))
        orders = [(handle.number, order) for handle, order, _ in new]
        orders, cancelled, changed, closing = from_first_rank((orders, cancelled, changed, closing), self.group)
        with self.changed:
            if self.follows:
                new = [Arrival(self.mirrored(number), order) for number, order in orders]
            handles = [self.open.pop(number) for number in cancelled if number in self.open]
        return Arrivals(new, handles, changed, closing)

    def mirrored(self, number: int) -> Handle:
        handle = self.open[number] = self.paired(number)
        # Only the first rank's cancellations count, so a caller here may cancel its future and change nothing.
        handle.future.add_done_callback(lambda future: None if future.cancelled() else self.note_end(number, future))
        for old in [old for old in self.unpaired if old < number - MAX_UNCLAIMED]:
            del self.unpaired[old]
        return handle

    def paired(self, number: int) -> Handle:
        return self.unpaired.pop(number, None) or self.unpaired.setdefault(number, Handle(number))


def from_first_rank(value: Any, group: Any) -> Any:
    values = [value]
    if group is not None:
        dist.broadcast_object_list(values, group=group, group_src=0)
    return values[0]
