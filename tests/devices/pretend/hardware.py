"""The GPUs that the machine claims to have, and how full they are."""

import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from tests.devices.pretend.ledger import thread

H100, T4 = (9, 0), (7, 5)  # compute capabilities


@dataclass
class Hardware:
    count: int = 3
    capability: tuple[int, int] = H100
    memory: int | None = None  # bytes on each GPU. Without a limit nothing is counted, which is faster
    is_hollow: bool = False  # whether meta tensors may lie on them: see hollow.py

    @contextmanager
    def changed(self, **changes):
        usual = replace(self)
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(vars(usual))


hardware = Hardware()
allocated = Counter()  # bytes by device index
counted, pinned = weakref.WeakSet(), weakref.WeakSet()  # of storages


class Generator(torch.Generator):
    """Stands for `torch.Generator`. On a GPU it draws the CPU's numbers."""

    living = weakref.WeakValueDictionary()  # by address, because an operator is handed another Python object

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.place, cls.living[self._cdata] = indexed(device), self
        return self

    @property
    def device(self):
        return self.place


def indexed(device):
    """Without an index, the thread's current GPU is meant."""
    device = torch.device("cuda" if device is None else device)
    return torch.device("cuda", thread.device_index) if device == torch.device("cuda") else device


def memory_info(device=None):
    total = hardware.memory or 80 * 2**30
    return total - allocated[indexed(device).index], total


def allocate(memory, device):
    storage = memory.untyped_storage()
    if hardware.memory is None or storage in counted:
        return
    if storage.nbytes() > memory_info(device)[0]:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes on {device}.")
    counted.add(storage)
    allocated[device.index] += storage.nbytes()
    weakref.finalize(storage, allocated.subtract, {device.index: storage.nbytes()})


def pin_memory(tensor):
    pinned.add((copy := tensor.clone()).untyped_storage())
    return copy
