"""How much of each GPU an automatic device map may fill with weights."""

import torch

AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
HOST_SHARE = 0.9  # as transformers takes by itself
WORKSPACES = 2**29  # of cuBLAS and cuDNN, and what the allocator loses between blocks


def free_on_gpu(index: int) -> int:
    """Including what torch holds but does not use."""
    return torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)


def room_for_weights(working_memory: int) -> dict[int | str, int]:
    """A `max_memory`. transformers would leave a tenth of a single GPU free, and nothing of several."""
    # Device maps need accelerate, but an export does not. Its loader lets only a guarded import be missing.
    try:
        from accelerate.utils import get_max_memory
    except ImportError as error:
        raise ImportError("device_map needs accelerate: pip install accelerate") from error
    found = get_max_memory()
    room: dict[int | str, int] = {}
    for index in (place for place in found if isinstance(place, int)):
        free = free_on_gpu(index)
        room[index] = max(free - working_memory - WORKSPACES, free // 2)
    if "cpu" in found:  # not beside a GPU that shares the host's memory
        room["cpu"] = int(found["cpu"] * HOST_SHARE)
    return room
