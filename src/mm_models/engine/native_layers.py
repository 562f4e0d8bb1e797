"""A decoder's layers as a program for the CPU kernels, for one number of rows."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.torch import is_observed
from ..kernels.cpu.packed_linear import PackedLinear
from ..kernels.cpu.packed_weight import PackedWeight
from ..kernels.cpu.program import AttentionInputs, Product, Program
from ..layers.decoder import Decoder
from ..layers.norms import PerHeadLayerNorm, RMSNorm
from ..layers.step import Step
from .fast_layers import DecodeBatch, FastLayers, base_and_loras
from .paged_cache import KVPool

PackedLoras = dict[nn.Module, list[tuple[PackedWeight, PackedWeight, bool]]]


class NativeLayers(FastLayers):
    """Making it records the program, and calling it runs that. Programs share their `loras`."""

    def __init__(self, decoder: Decoder, pool: KVPool, like: DecodeBatch, max_pages: int, loras: PackedLoras) -> None:
        super().__init__(decoder, pool)
        rows, head_dim = len(like.hidden), decoder.spec.attention.head_dim
        self.program, self.loras = Program(), loras
        self.hidden = torch.empty(rows, decoder.spec.width)
        self.shared = AttentionInputs(
            cos=torch.empty(rows, head_dim),
            signed_sin=torch.empty(rows, head_dim),
            pages=torch.empty(rows, max_pages, dtype=torch.long),
            lengths=torch.empty(rows, dtype=torch.long),
            visible=None if like.table.visible is None else torch.empty_like(like.table.visible),
        )
        self.lora_mask = torch.empty(rows, 0 if like.lora_mask is None else like.lora_mask.shape[-1])
        self.running: list[Step] = []  # the step, for the layers that Python computes
        self.spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # by width; all layers use the same memory
        self.taken: Counter[int] = Counter()
        self.layers(self.hidden)
        is_plain = type(decoder).final_norm is Decoder.final_norm and type(decoder.norm) is RMSNorm
        self.normed = self.norm(decoder.norm, self.hidden) if is_plain and not is_observed(decoder.norm) else None

    def __call__(self, batch: DecodeBatch) -> Tensor:
        assert batch.step.rotation is not None
        self.hidden.copy_(batch.hidden[:, 0])
        self.shared.cos.copy_(batch.step.rotation[0][:, 0, 0])
        self.shared.signed_sin.copy_(batch.step.rotation[1][:, 0, 0])
        self.shared.pages[:, : batch.table.pages.shape[1]] = batch.table.pages
        self.shared.lengths.copy_(batch.table.lengths)
        if self.shared.visible is not None and batch.table.visible is not None:
            self.shared.visible.copy_(batch.table.visible)
        if batch.lora_mask is not None:
            self.lora_mask.copy_(batch.lora_mask.view(-1, self.lora_mask.shape[1]))
        self.running[:] = [batch.step]
        self.program.run()
        step = self.running.pop()
        if self.normed is None:
            return self.decoder.final_norm(self.hidden[:, None], step)
        return self.normed[:, None].clone()

    def begin_layer(self) -> None:
        self.taken.clear()

    def scratch(self, width: int) -> Tensor:
        if self.taken[width] == len(self.spare[width]):
            self.spare[width].append(torch.empty(len(self.hidden), width))
        self.taken[width] += 1
        return self.spare[width][self.taken[width] - 1]

    def knows_linear(self, layer: nn.Module) -> bool:
        base, _ = base_and_loras(layer)
        return isinstance(base, PackedLinear) and not is_observed(base)

    def linears(self, hidden: Tensor, *layers: nn.Module) -> list[Tensor]:
        products = []
        for layer in layers:
            base, loras = base_and_loras(layer)
            products.append(base.product(self.scratch(base.out_features)))
            if layer not in self.loras:
                self.loras[layer] = [(PackedWeight.exact(a), PackedWeight.exact(b), masked) for a, b, masked in loras]
        self.program.linears(hidden, products)
        for layer, product in zip(layers, products, strict=True):
            for down, up, is_masked in self.loras[layer]:
                inner = self.scratch(down.outputs)
                self.program.linears(hidden, [Product(down, None, inner)])
                if is_masked:
                    self.program.multiply(inner, self.lora_mask)
                self.program.linears(inner, [Product(up, None, product.output)], accumulate=True)
        return [product.output for product in products]

    def norm(self, norm: Any, hidden: Tensor, branch: Tensor | None = None) -> Tensor:
        self.add(hidden, branch)
        output, bias = self.scratch(hidden.shape[1]), getattr(norm, "bias", None)
        self.program.norm(hidden, output, norm.weight, bias, norm.eps, centred=isinstance(norm, PerHeadLayerNorm))
        return output

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        mixed = self.scratch(query.shape[1])
        self.program.attention(query, key, value, self.pool.layer(layer_index), self.shared, mixed)
        return mixed

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        self.program.swiglu(gate, up)
        return gate

    def add(self, hidden: Tensor, branch: Tensor | None) -> None:
        if branch is not None:
            self.program.add(hidden, branch)

    def call(self, module: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        output = self.scratch(hidden.shape[1])
        self.program.call(lambda: output.copy_(module(hidden[:, None])[:, 0]))
        return output

    def call_layer(self, layer: nn.Module, hidden: Tensor) -> None:
        running = self.running  # not `self`, whose memory a cycle would keep
        self.program.call(lambda: hidden.copy_(layer(hidden[:, None], running[0])[:, 0]))
