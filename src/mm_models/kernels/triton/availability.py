"""Whether Triton kernels can run here, and what all of their operators share. It needs no Triton."""

import re
from importlib.util import find_spec

import torch

OLDEST_CAPABILITY = (8, 0)  # older GPUs lack bfloat16, and the shared memory for the kernels' tiles
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FUSED = {"enable_fp_fusion": True}  # multiply-adds; Triton 3.9 warns that its default will change


def operator_name(name: str) -> str:
    """An exported model brings its own copy of this package. Under one name, its operator would destroy ours."""
    package = re.sub(r"\W", "_", __name__, flags=re.ASCII)
    return f"mm_models::{name}" + ("" if __name__.startswith("mm_models.") else f"_{package}")


def require_triton(device: torch.device | None = None) -> None:
    """Raise unless Triton can run on `device` or, if none is given, somewhere on this machine."""
    try:
        from triton import knobs
    except ImportError as error:
        raise missing_triton() from error
    if not knobs.runtime.interpret and (obstacle := obstacle_on(device)):
        raise RuntimeError(
            f'attn_implementation="triton" needs a CUDA GPU of compute capability 8.0 or later, but {obstacle}. '
            'Use attn_implementation="sdpa", or start Python with TRITON_INTERPRET=1 to run the kernel slowly on a CPU.'
        )


def runs_triton(device: torch.device) -> bool:
    return obstacle_on(device) is None and find_spec("triton") is not None


def obstacle_on(device: torch.device | None) -> str | None:
    if device is None:
        # Asking for a GPU's capability starts CUDA, after which the process cannot fork. That waits for the first call.
        return None if torch.cuda.is_available() else "torch finds none"
    if device.type != "cuda":
        return f"the tensors are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return f"the tensors are on a {torch.cuda.get_device_name(device)}"
    return None


def missing_triton() -> ImportError:
    return ImportError(
        "attn_implementation=\"triton\" needs Triton, which runs on Linux. Install the 'triton' extra: "
        'pip install ".[triton]" in a clone of mm_models. Or use attn_implementation="sdpa".'
    )
