"""The fused step's operators in plain torch, since Triton's interpreter is too slow for whole runs.

tests/kernels holds the real kernels and this plain attention to the same float64 results.
"""

import torch.nn.functional as F

from mm_models.engine.paged_cache import PageTable, plain_paged_attention, store
from mm_models.kernels.triton import decoding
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
    store((keys, values), pages[range(len(pages)), last // page_size], last % page_size, rotate(key, *rotation), value)


@decoding.paged_attention.register_kernel("cpu")
def paged_attention(query, keys, values, pages, lengths, visible):
    ledger.keys_read += int((-(-lengths // KEYS_AT_ONCE)).sum()) * KEYS_AT_ONCE  # as if no load were masked
    used_pages = int((-(-lengths // keys.shape[2])).sum())
    return plain_paged_attention(query, keys, values, PageTable(pages, lengths, used_pages, visible))


@decoding.swiglu.register_kernel("cpu")
def swiglu(gate, up):
    return F.silu(gate) * up
