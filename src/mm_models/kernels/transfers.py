"""Copies between host and GPU that do not make the host wait, so that it can prepare the next step meanwhile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and device.type == "cuda":  # only pinned memory stays valid while a copy is under way
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class HostCopy:
    """Waits only for the work that was queued before it was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        self.arrived = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def lists(self) -> list[Any]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return [tensor.tolist() for tensor in self.tensors]
