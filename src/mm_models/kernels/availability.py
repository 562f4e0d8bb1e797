"""Whether Triton kernels can run here."""

import torch


def require_triton(device: torch.device | None = None) -> None:
    """Raise unless Triton can run on `device` or, if none is given, somewhere on this machine."""
    try:
        from triton import knobs
    except ImportError as error:
        raise ImportError(
            "attn_implementation=\"triton\" needs Triton, which runs on Linux. Install the 'triton' extra: "
            'pip install ".[triton]" in a clone of mm_models. Or use attn_implementation="sdpa".'
        ) from error
    if knobs.runtime.interpret or (device.type == "cuda" if device else torch.cuda.is_available()):
        return
    found = f"the tensors are on {device}" if device else "torch finds none"
    raise RuntimeError(
        f'attn_implementation="triton" needs a CUDA GPU, but {found}. Use attn_implementation="sdpa", '
        "or start Python with TRITON_INTERPRET=1 to run the kernel slowly on a CPU."
    )
