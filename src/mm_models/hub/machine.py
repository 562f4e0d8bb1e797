"""The devices of this machine, and how much memory each has free."""

from typing import NamedTuple

import psutil
import torch

from ..checkpoints.placement import free_on_gpu


class Room(NamedTuple):
    """In bytes. Only `device="auto"` spreads a model, and so has more than one part."""

    name: str
    parts: list[int]

    @classmethod
    def on(cls, device: str) -> "Room":
        if device == "auto" and torch.cuda.is_available():
            return cls.of_gpus(list(range(torch.cuda.device_count())))
        if device.startswith("cuda"):
            return cls.of_gpus([torch.device(device).index or 0])
        # Apple's GPU shares the host's memory.
        return cls("the CPU" if device in ("cpu", "auto") else device, [psutil.virtual_memory().available])

    @classmethod
    def of_gpus(cls, indices: list[int]) -> "Room":
        return cls(" + ".join(map(torch.cuda.get_device_name, indices)), list(map(free_on_gpu, indices)))

    def __str__(self) -> str:
        return f"{self.name} with {' + '.join(map(gibibytes, self.parts))} free"


def best_device() -> str:
    if torch.cuda.is_available():
        return "auto"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
