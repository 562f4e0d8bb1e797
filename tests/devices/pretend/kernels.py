"""The fused step's operators in plain torch, since Triton's interpreter is too slow for whole runs.

tests/kernels holds the real kernels and this plain attention to the same float64 results.
"""

import torch
import torch.nn.functional as F

from mm_models.engine.paged_cache import PageTable, plain_paged_attention
from mm_models.kernels.quantized import FP8, FP8_MAX, QuantizedWeight
from mm_models.kernels.triton import decoding, elementwise, quantized
from mm_models.layers.rotary import rotate
from tests.devices.pretend.ledger import ledger

KEYS_AT_ONCE = 64  # the kernel's tile


@decoding.add_and_norm.register_kernel("cpu")
def add_and_norm(hidden, branch, weight, bias, eps, centred):
    if branch is not None:
        hidden += branch
    vectors = hidden.unflatten(1, (-1, *weight.shape)).float()
    normed = (F.layer_norm if centred else F.rms_norm)(vectors, weight.shape[-1:], eps=eps).to(hidden.dtype) * weight
    return (normed if bias is None else normed + bias).flatten(1)


@decoding.norm_and_add.register_kernel("cpu")
def norm_and_add(hidden, branch, weight, eps):
    hidden += F.rms_norm(branch.float(), weight.shape, eps=eps).to(hidden.dtype) * weight


@decoding.rotate_and_store.register_kernel("cpu")
def rotate_and_store(query, key, value, cos, signed_sin, keys, values, pages, lengths):
    (_, _, page_size, head_dim), last = keys.shape, lengths - 1
    query, key, value = (part.unflatten(1, (-1, head_dim)) for part in (query, key, value))
    rotation = cos.view(-1, 1, head_dim), signed_sin.view(-1, 1, head_dim)
    query.copy_(rotate(query, *rotation))
    page, offset = pages[range(len(pages)), last // page_size], last % page_size
    for cached, new in ((keys, rotate(key, *rotation)), (values, value)):
        cached[page, :, offset] = (new.clamp(-FP8_MAX, FP8_MAX) if cached.dtype == FP8 else new).to(cached)


@decoding.paged_attention.register_kernel("cpu")
def paged_attention(query, keys, values, pages, lengths, visible):
    ledger.keys_read += int((-(-lengths // KEYS_AT_ONCE)).sum()) * KEYS_AT_ONCE  # as if no load were masked
    used_pages = int((-(-lengths // keys.shape[2])).sum())
    return plain_paged_attention(query, keys, values, PageTable(pages, lengths, used_pages, visible))


@elementwise.swiglu.register_kernel("cpu")
def swiglu(gate, up):
    return F.silu(gate) * up


@elementwise.swiglu_backward.register_kernel("cpu")
def swiglu_backward(gradient, gate, up):
    return torch.ops.aten.silu_backward(gradient * up, gate), gradient * F.silu(gate)


@elementwise.fused_rotate.register_kernel("cpu")
def fused_rotate(heads, cos, signed_sin, backwards):
    return rotate(heads, cos, -signed_sin if backwards else signed_sin).to(heads.dtype).contiguous()


@quantized.dequantize.register_kernel("cpu")
def dequantize(codes, scales, group_size, zeros, dtype):
    return QuantizedWeight(codes, scales, group_size, zeros).dequantized(dtype)


@quantized.quantized_product.register_kernel("cpu")
def quantized_product(hidden, codes, scales, group_size, zeros, bias):
    return F.linear(hidden, QuantizedWeight(codes, scales, group_size, zeros).dequantized(hidden.dtype), bias)


@quantized.round_to_fp8.register_kernel("cpu")
def round_to_fp8(hidden):
    return QuantizedWeight.in_fp8(hidden)[:2]


# For hollow tensors.
for operator in (decoding.add_and_norm, decoding.paged_attention, elementwise.swiglu, elementwise.fused_rotate):
    operator.register_fake(lambda first, *_: first.new_empty(first.shape))
quantized.dequantize.register_fake(dequantize)
quantized.quantized_product.register_fake(lambda hidden, codes, *_: hidden.new_empty(len(hidden), len(codes)))


def scaled_mm(rows, columns, row_scales, _, column_scales, __, bias, output_dtype, use_fast_accum):
    ledger.launches["scaled_mm"] += 1
    output = (rows.float() * row_scales) @ (columns.float() * column_scales)
    return (output if bias is None else output + bias).to(output_dtype)


F.scaled_mm = scaled_mm


@torch.library.impl("aten::_fused_rms_norm_backward", "CPU")
def rms_norm_backward(gradient, hidden, shape, inverse_rms, weight, wanted):
    inverse_rms = inverse_rms.view(*hidden.shape[:-1], 1)
    normed, weighted = hidden * inverse_rms, gradient.float() * weight
    of_hidden = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * inverse_rms
    return of_hidden.to(hidden.dtype), (gradient * normed).reshape(-1, *shape).sum(0).to(weight.dtype)
