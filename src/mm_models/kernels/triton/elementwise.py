"""Rotation and the gated activation, each in one pass over memory, forwards and backwards."""

import warnings
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .availability import DTYPES, FUSED, operator_name, runs_triton

BLOCK = 2048  # elements of one program


def can_launch(tensor: Tensor) -> bool:
    """torch.compile fuses the plain formulas by itself."""
    if not tensor.is_cuda or torch.compiler.is_compiling():
        return False
    return tensor.dtype in DTYPES and tensor.numel() > 0 and passes_trial(tensor.device)


@cache
def passes_trial(device: torch.device) -> bool:
    if not runs_triton(device):
        return False
    try:
        swiglu(*torch.ones(2, 1, 16, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # such as Triton finding no C compiler
        warnings.warn(f"The slower plain layers run, because Triton cannot: {failure}", stacklevel=2)
        return False
    return True


@torch.library.custom_op(operator_name("swiglu"), mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. Rows may lie apart, as the parts of a joined product do."""
    output = gate.new_empty(gate.shape)
    launch_swiglu(gate, up, output, None, None)
    return output


@torch.library.custom_op(operator_name("swiglu_backward"), mutates_args=())
def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    of_gate, of_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    launch_swiglu(gate, up, of_up, gradient.contiguous(), of_gate)
    return of_gate, of_up


def launch_swiglu(gate: Tensor, up: Tensor, *others: Tensor | None) -> None:
    from .elementwise_kernels import silu_times

    gate, up = as_rows(gate), as_rows(up)
    rows, width = gate.shape
    with torch.cuda.device_of(gate):
        silu_times[(rows, -(-width // BLOCK))](
            gate, up, *others, (gate.stride(0), up.stride(0)), WIDTH=width, BLOCK=BLOCK, num_warps=8, **FUSED
        )


def as_rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def swiglu_gradients(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = context.saved_tensors
    if not torch.is_grad_enabled():
        return swiglu_backward(gradient, gate, up)
    sigmoid = gate.sigmoid()  # for a second derivative
    return gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * F.silu(gate)


swiglu.register_autograd(swiglu_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


@torch.library.custom_op(operator_name("rotate"), mutates_args=())
def fused_rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor, backwards: bool) -> Tensor:
    """As `rotate`, for heads (batch, length, heads, head_dim), and in their dtype."""
    from .elementwise_kernels import rotate_tokens

    batch, length, count, head_dim = heads.shape
    cos, signed_sin = (part.expand(batch, length, 1, head_dim).contiguous() for part in (cos, signed_sin))
    output = heads.new_empty(heads.shape)
    half = 1 << (head_dim // 2 - 1).bit_length()
    at_once = min(1 << (count - 1).bit_length(), max(BLOCK // half, 1))
    with torch.cuda.device_of(heads):
        rotate_tokens[(batch * length, -(-count // at_once))](
            *(heads.contiguous(), cos, signed_sin, output),
            HEADS=count,
            HEAD_DIM=head_dim,
            HEAD_BLOCK=at_once,
            BLOCK=half,
            BACKWARDS=backwards,
            num_warps=max(at_once * half // 256, 1),
            **FUSED,
        )
    return output


def keep_rotation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.backwards = inputs[3]


def rotation_gradients(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    cos, signed_sin = context.saved_tensors
    return fused_rotate(gradient, cos, signed_sin, not context.backwards), None, None, None


fused_rotate.register_autograd(rotation_gradients, setup_context=keep_rotation)
