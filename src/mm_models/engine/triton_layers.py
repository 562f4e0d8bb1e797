"""A decoder's layers on the Triton kernels, with joined products. Importing this needs Triton."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..integrations.torch import is_observed
from ..kernels.quantized import QuantizedLinear, QuantizedWeight, quantized_linear
from ..kernels.triton.decoding import add_and_norm, norm_and_add, paged_attention, rotate_and_store
from ..kernels.triton.elementwise import swiglu
from ..layers.block import Block
from ..layers.decoder import Decoder
from ..layers.mlp import GatedMLP
from ..layers.norms import PerHeadLayerNorm
from .fast_layers import DecodeBatch, FastLayers, Lora, base_and_loras
from .paged_cache import KVPool, PageTable


class JoinedLinear(NamedTuple):
    """Layers with the same input, as one product."""

    weight: Tensor | QuantizedWeight
    bias: Tensor | None
    widths: list[int]
    lora: Lora | None  # theirs, side by side


class TritonLayers(FastLayers):
    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        super().__init__(decoder, pool)
        self.joined: dict[tuple[nn.Module, ...], JoinedLinear | None] = {}

    def __call__(self, batch: DecodeBatch) -> Tensor:
        self.batch = batch
        hidden = batch.hidden[:, 0].clone()
        with torch.cuda.device_of(hidden):
            self.layers(hidden)
        return self.decoder.final_norm(hidden[:, None], batch.step)

    @staticmethod
    def paged_attention(query: Tensor, keys: Tensor, values: Tensor, table: PageTable) -> Tensor:
        return paged_attention(query, keys, values, table.pages, table.lengths, table.visible)

    def knows_linear(self, layer: nn.Module) -> bool:
        return True  # one that cannot be joined is called as it is

    def linears(self, hidden: Tensor, *layers: nn.Module) -> list[Tensor]:
        if layers not in self.joined:
            self.joined[layers] = join(layers, hidden)
        if (joined := self.joined[layers]) is None:
            return [self.call(layer, hidden) for layer in layers]
        if isinstance(joined.weight, Tensor):
            output = F.linear(hidden, joined.weight, joined.bias)
        else:
            output = quantized_linear(hidden, joined.weight, joined.bias)
        if joined.lora is not None:
            inner = F.linear(hidden, joined.lora.down)
            if joined.lora.is_masked and (mask := self.batch.lora_mask) is not None:
                inner.view(len(inner), -1, mask.shape[-1]).mul_(mask)
            output.addmm_(inner, joined.lora.up.T)
        return list(output.split(joined.widths, dim=1))

    def norm(self, norm: Any, hidden: Tensor, branch: Tensor | None = None) -> Tensor:
        is_centred = isinstance(norm, PerHeadLayerNorm)
        return add_and_norm(hidden, branch, norm.weight, getattr(norm, "bias", None), norm.eps, is_centred)

    def add_normed(self, hidden: Tensor, norm: Any, branch: Tensor) -> None:
        norm_and_add(hidden, branch, norm.weight, norm.eps)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        table, cache = self.batch.table, self.pool.layer(layer_index)
        assert self.batch.step.rotation is not None
        rotate_and_store(query, key, value, *self.batch.step.rotation, *cache, table.pages, table.lengths)
        return self.paged_attention(query, *cache, table)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)

    def add(self, hidden: Tensor, branch: Tensor | None) -> None:
        if branch is not None:
            hidden += branch

    def call(self, module: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        return module(hidden[:, None])[:, 0].contiguous()

    def call_layer(self, layer: nn.Module, hidden: Tensor) -> None:
        hidden.copy_(layer(hidden[:, None], self.batch.step)[:, 0])


def join_projections(decoder: Decoder) -> None:
    for block in decoder.layers:
        if isinstance(block, Block):
            attention = block.self_attn
            joined_matrix([base_and_loras(own)[0] for own in (attention.q_proj, attention.k_proj, attention.v_proj)])
            if isinstance(block.mlp, GatedMLP):
                joined_matrix([base_and_loras(own)[0] for own in (block.mlp.gate_proj, block.mlp.up_proj)])


def join(layers: Sequence[nn.Module], hidden: Tensor) -> JoinedLinear | None:
    bases, loras = zip(*map(base_and_loras, layers), strict=True)
    if (weight := joined_matrix(bases)) is None:
        return None
    bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
    widths = [base.out_features for base in bases]
    if not (parts := [lora for own in loras for lora in own]):
        return JoinedLinear(weight, bias, widths, None)
    ups = [
        torch.cat([lora.up for lora in own], dim=1).to(hidden) if own else hidden.new_empty(width, 0)
        for own, width in zip(loras, widths, strict=True)
    ]
    down = torch.cat([lora.down for lora in parts]).to(hidden)
    return JoinedLinear(weight, bias, widths, Lora(down, torch.block_diag(*ups), parts[0].is_masked))


def joined_matrix(layers: Sequence[Any]) -> Tensor | QuantizedWeight | None:
    """None unless all are plain matrices, or are quantised alike: not sharded or observed ones."""
    if any(map(is_observed, layers)) or len({(type(own), getattr(own, "bias", None) is None) for own in layers}) > 1:
        return None
    if type(layers[0]) is nn.Linear and not any(hasattr(layer.weight, "__tensor_flatten__") for layer in layers):
        return joined_weight([layer.weight for layer in layers])
    if type(layers[0]) is not QuantizedLinear or any(layer.order is not None for layer in layers):
        return None
    parts = [layer.quantized for layer in layers]
    if len({(own.codes.dtype, own.scales.dtype, own.group_size, own.zeros is None) for own in parts}) > 1:
        return None
    codes = joined_weight([layer.weight for layer in layers]).view(parts[0].codes.dtype)
    zeros = None if parts[0].zeros is None else torch.cat([own.zeros for own in parts])
    return QuantizedWeight(codes, torch.cat([own.scales for own in parts]), parts[0].group_size, zeros)


@torch.inference_mode(False)  # or the weights could never train again
@torch.no_grad()
def joined_weight(weights: Sequence[nn.Parameter]) -> Tensor:
    """The weights become views of one matrix, which so takes no further memory. Then it is found again."""
    first, heights = weights[0], [len(weight) for weight in weights]
    end = (first.storage_offset() + sum(weight.numel() for weight in weights)) * first.itemsize
    are_adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(weights))
    if are_adjacent and end <= first.untyped_storage().nbytes() and all(weight.is_contiguous() for weight in weights):
        return first.detach().as_strided((sum(heights), first.shape[1]), first.stride())
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, view in zip(weights, joined.split(heights), strict=True):
        weight.data = view
    return joined
