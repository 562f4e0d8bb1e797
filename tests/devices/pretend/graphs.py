"""CUDA graphs. As on a GPU, a replay runs the recorded operators on the recorded memory, and none of the Python."""

from contextlib import contextmanager
from threading import Lock

import torch

from tests.devices.pretend.ledger import DeviceError, caller, ledger, thread
from tests.devices.pretend.tensor import tensors_in

CAPTURING = Lock()


class Graph:
    def __init__(self):
        self.calls = []

    def record(self, operator, args, kwargs, result, place):
        if place.index != thread.device_index:
            raise DeviceError(f"A graph of cuda:{thread.device_index} would miss {operator} on {place}, at {caller()}")
        self.calls.append((operator, args, kwargs, result))

    def replay(self):
        ledger.replays += 1
        with torch._C._DisableTorchDispatch():
            for operator, args, kwargs, result in self.calls:
                ledger.launches[operator.overloadpacket.__name__] += 1
                for old, new in zip(tensors_in(result), tensors_in(operator(*args, **kwargs)), strict=True):
                    if old is not new:
                        old.copy_(new)

    def forget_results(self):
        """A real capture computes nothing, so its tensors hold nothing until the first replay."""
        with torch._C._DisableTorchDispatch():
            for operator, _, _, result in self.calls:
                for tensor in [] if operator._schema.is_mutable else tensors_in(result):
                    if tensor.is_floating_point() and operator is not torch.ops.aten._unsafe_view.default:
                        tensor.fill_(torch.nan)


@contextmanager
def capture(graph, pool=None, stream=None, **_):
    graph.pool, graph.stream = pool, stream
    if not CAPTURING.acquire(blocking=False):
        raise DeviceError("Two threads capture a CUDA graph at once.")
    ledger.captures += 1
    thread.graph = graph
    try:
        yield
    finally:
        thread.graph = None
        CAPTURING.release()
    graph.forget_results()
