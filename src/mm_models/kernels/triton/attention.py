"""The Triton attention as a torch operator, which `torch.compile` and CUDA graphs take whole."""

import torch
from torch import Tensor

from ...errors import InputError
from .availability import DTYPES, operator_name, require_triton

LARGEST_HEAD = 128


@torch.library.custom_op(operator_name("attention"), mutates_args=())
def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, start: Tensor | None, stop: Tensor | None, expiry: Tensor | None
) -> Tensor:
    """Query q sees key k when start[q] <= k < stop[q] and q < expiry[k]; with three Nones it sees every key.

    Query and result are (batch, heads, queries, head_dim); key and value (batch, key heads, keys, head_dim); start and
    stop (batch, queries); expiry (batch, keys). A query that sees nothing yields zeros. There is no backward pass.
    """
    require_triton(query.device)
    check_inputs(query, key, value, start, stop, expiry)
    from .attention_launch import launch_attention

    output = empty_output(query)
    if output.numel():
        with torch.cuda.device_of(query):
            launch_attention(query, key, value, start, stop, expiry, output)
    return output


@fused_attention.register_fake
def empty_output(query: Tensor, *_: Tensor | None) -> Tensor:
    # Heads lie side by side in memory, so the caller joins them without a copy.
    batch, heads, queries, head_dim = query.shape
    return query.new_empty(batch, queries, heads, head_dim).transpose(1, 2)


def check_inputs(query: Tensor, key: Tensor, value: Tensor, *vectors: Tensor | None) -> None:
    """A kernel checks nothing: given the wrong shapes, it reads whatever lies beside the tensors."""
    batch, heads, queries, head_dim = query.shape
    key_heads, keys = key.shape[1:3]
    if head_dim > LARGEST_HEAD:
        raise InputError(
            f"Triton attention takes heads of up to {LARGEST_HEAD} channels, but these have {head_dim}. "
            'Use attn_implementation="sdpa".'
        )
    if query.dtype not in DTYPES or not query.dtype == key.dtype == value.dtype:
        raise InputError(
            "Triton attention takes query, key and value all in float32, float16 or bfloat16, but got "
            f'{query.dtype}, {key.dtype} and {value.dtype}. Convert the model, or use attn_implementation="sdpa".'
        )
    if not key.shape == value.shape == (batch, key_heads, keys, head_dim) or heads % key_heads:
        raise InputError(
            f"A query of shape {tuple(query.shape)} does not fit a key of shape {tuple(key.shape)} "
            f"and a value of shape {tuple(value.shape)}."
        )
    shapes = [None if vector is None else tuple(vector.shape) for vector in vectors]
    needed = [(batch, queries), (batch, queries), (batch, keys)]
    if any(shapes) and shapes != needed:
        raise InputError(f"Start, stop and expiry need the shapes {needed}, but have {shapes}.")
    devices = {str(part.device) for part in (query, key, value, *vectors) if part is not None}
    if len(devices) > 1:
        raise InputError(f"Triton attention needs its inputs on one device, but they are on {sorted(devices)}.")
