"""`scaled_dot_product_attention`, whose real form asks the driver which kernel to use."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.devices.pretend.hardware import hardware
from tests.devices.pretend.ledger import DeviceError, caller, ledger

on_the_cpu = F.scaled_dot_product_attention


class AttentionCall(NamedTuple):
    kernel: str
    queries: int
    keys: int
    mask: tuple[int, ...] | None = None  # its shape


def chosen_kernel(dtype, masked, grouped):
    """The worst that a supported torch release chooses, as its sources say. "math" stores every score."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    if is_half and hardware.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled():
        return "cudnn"
    if is_half and hardware.capability >= (8, 0) and not masked and torch.backends.cuda.flash_sdp_enabled():
        return "flash"
    return "efficient" if not grouped and torch.backends.cuda.mem_efficient_sdp_enabled() else "math"


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if not query.is_cuda:
        return on_the_cpu(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (part.to(torch.get_autocast_dtype("cuda")) for part in (query, key, value))
    grouped = query.shape[1] != key.shape[1]
    if not query.dtype == key.dtype == value.dtype or grouped > enable_gqa:
        raise DeviceError(f"SDPA got {[(part.dtype, part.shape) for part in (query, key, value)]}, at {caller()}")
    kernel = chosen_kernel(query.dtype, attn_mask is not None, grouped)
    ledger.attention.append(AttentionCall(kernel, query.shape[2], key.shape[2], getattr(attn_mask, "shape", None)))

    bias = attn_mask
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        bias = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    parts = (part.contiguous() for part in (query, key, value))
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, _ = kernel(*parts, dropout_p, is_causal, attn_mask=bias, scale=scale)
    # A query that sees nothing gives NaN, as in the worst of the kernels.
    return output if bias is None else output.masked_fill(bias.isneginf().all(-1, keepdim=True), torch.nan)


def run_by_run(query, key, value, query_edges, key_edges, longest_query, longest_key, is_causal):
    outputs = []
    for queries, keys in zip(
        *(map(slice, edges.tolist(), edges[1:].tolist()) for edges in (query_edges, key_edges)), strict=True
    ):
        parts = [part.transpose(0, 1).float() for part in (query[queries], key[keys], value[keys])]
        count, length = parts[0].shape[1], parts[1].shape[1]
        assert 0 < count <= longest_query and 0 < length <= longest_key
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count if is_causal else length)
        outputs.append(on_the_cpu(*parts, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


@torch.library.impl("aten::_flash_attention_forward", "CPU")
def flash_forward(query, key, value, *runs, **_):
    if query.dtype == torch.float32 or runs[0].dtype != torch.int32 or query.shape[-1] % 8:
        raise DeviceError(f"Flash attention got {query.dtype} {query.shape} and {runs[0].dtype}, at {caller()}")
    ledger.attention.append(AttentionCall("flash", len(query), len(key)))
    return run_by_run(query, key, value, *runs[:4], runs[5]), *(torch.empty(0) for _ in range(4))


@torch.library.impl("aten::_flash_attention_backward", "CPU")
def flash_backward(gradient, query, key, value, output, log_totals, *runs, **_):
    def differentiate():
        parts = [part.detach().requires_grad_() for part in (query, key, value)]
        return torch.autograd.grad(run_by_run(*parts, *runs[:4], runs[5]), parts, gradient)

    with ThreadPoolExecutor(1) as thread:  # inside an operator, autograd is switched off for this one
        return thread.submit(differentiate).result()
