"""The processes that `torchrun` or `deepspeed` has started."""

import os

import torch

from ..core.ranks import rank_count
from ..errors import InputError, require_extra
from ..integrations.deepspeed import quieten, skip_shared_memory_transport


def check_rank_count(size: int) -> None:
    if (ranks := rank_count()) % size:
        raise InputError(
            f"Tensor parallelism of size {size} needs a multiple of {size} processes, but there "
            f"{'is 1' if ranks == 1 else f'are {ranks}'}. Start the program with torchrun --nproc-per-node {size}."
        )


def prepare_deepspeed() -> None:
    require_extra("deepspeed", "Running on several GPUs", "deepspeed")
    quieten()
    skip_shared_memory_transport()


def start_ranks() -> torch.device:
    """Join the launcher's other processes, unless that has been done. Returns this rank's device."""
    prepare_deepspeed()
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != "cpu":
        accelerator.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if rank_count() > 1:
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    return torch.device(accelerator.current_device_name())
