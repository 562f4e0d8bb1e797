"""What the pretend devices were asked to do, for tests to count."""

import sys
import threading
from collections import Counter
from dataclasses import dataclass, field


class DeviceError(RuntimeError):
    """A real GPU would have raised here, or computed something else."""


@dataclass
class Ledger:
    waits: Counter = field(default_factory=Counter)  # by the line that made the host wait for a device
    unpinned_uploads: Counter = field(default_factory=Counter)  # asynchronous, from memory that may be freed meanwhile
    attention: list = field(default_factory=list)  # of AttentionCall
    launches: Counter = field(default_factory=Counter)  # by operator; a graph's count at each replay
    keys_read: int = 0  # by paged attention, for one head
    captures: int = 0
    replays: int = 0

    def clear(self):
        self.__init__()


class ThreadState(threading.local):
    device_index = 0  # as in CUDA, each thread starts on the first GPU
    graph = None  # the one that this thread is recording


ledger, thread = Ledger(), ThreadState()


def caller():
    """The innermost line of mm_models or of transformers."""
    frame = sys._getframe()
    while frame:
        for package in ("/mm_models/", "/transformers/"):
            if package in (file := frame.f_code.co_filename):
                return f"{package[1:]}{file.rpartition(package)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"


def wait(reason):
    if thread.graph is not None:
        raise DeviceError(f"{reason} waits for the device while a CUDA graph is being recorded, at {caller()}")
    ledger.waits[f"{caller()} {reason}"] += 1
