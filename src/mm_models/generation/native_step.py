"""Records a decoder's layers as a program for the CPU kernels.

Each method follows the `forward` of a shared layer. Any other module, such as a family's own layer or one with a
hook, is called as it is from within the program.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.torch import is_observed
from ..kernels.cpu_program import AttentionInputs, Product, Program
from ..kernels.packed_linear import PackedLinear
from ..kernels.packed_weight import PackedWeight
from ..layers.attention import Attention
from ..layers.block import Block, NormAfterBlock
from ..layers.decoder import Decoder
from ..layers.mlp import GatedMLP
from ..layers.norms import AcrossHeadsRMSNorm, PerHeadLayerNorm, RMSNorm
from ..layers.step import Step
from .kv_buffers import KVBuffers

NORMS = (RMSNorm, AcrossHeadsRMSNorm, PerHeadLayerNorm, nn.Identity)


class NativeStep:
    """One new token for each of batch x queries rows. Every tensor here is (rows, width)."""

    def __init__(self, decoder: Decoder, buffers: KVBuffers, batch: int, queries: int) -> None:
        self.decoder, self.buffers, self.program = decoder, buffers, Program()
        self.hidden = torch.empty(batch, queries, decoder.spec.width)
        self.shared = AttentionInputs(
            cos=torch.empty(batch, queries, decoder.spec.attention.head_dim),
            signed_sin=torch.empty(batch, queries, decoder.spec.attention.head_dim),
            place=torch.empty(queries, dtype=torch.long),
            start=torch.empty(batch, queries, dtype=torch.long),
            stop=torch.empty(batch, queries, dtype=torch.long),
            expiry=torch.empty(batch, buffers.capacity, dtype=torch.long),
        )
        self.running: list[Step] = []  # the step, for the layers that Python computes
        self.adapted: list[nn.Module] = []
        self.spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # by width; all layers use the same memory
        self.taken: Counter[int] = Counter()
        for layer in decoder.layers:
            self.taken.clear()
            self.layer(layer)
        self.recorded_adapters = self.adapters()

    def __call__(self, hidden: Tensor, step: Step, place: Tensor) -> Tensor:
        assert step.positions is not None and step.visibility is not None
        visibility, rotation = step.visibility, self.decoder.spec.rotary(step.positions)
        self.hidden.copy_(hidden)
        self.shared.cos.copy_(rotation[0][:, :, 0])
        self.shared.signed_sin.copy_(rotation[1][:, :, 0])
        self.shared.place.copy_(place)
        self.shared.start.copy_(visibility.start)
        self.shared.stop.copy_(visibility.stop)
        self.shared.expiry[:, : visibility.keys] = visibility.expiry
        self.running[:] = [replace(step, rotation=rotation, cache=self.buffers)]
        self.program.run()
        return self.decoder.final_norm(self.hidden, self.running.pop())

    def adapters(self) -> list[Any]:
        """peft switches all of a model's layers together, so one tells."""
        return [(layer.disable_adapters, layer.merged, str(layer.active_adapters)) for layer in self.adapted[:1]]

    def layer(self, layer: nn.Module) -> None:
        hidden = self.hidden.flatten(0, 1)
        forward = getattr(type(layer), "text_forward", type(layer).forward)
        if (
            not isinstance(layer, Block)
            or forward not in (Block.forward, NormAfterBlock.forward)
            or not is_known(layer)
        ):
            states, running = self.hidden, self.running  # not `self`, whose memory a cycle would keep
            self.program.call(lambda: states.copy_(layer(states, running[0])))
        elif forward is Block.forward:
            self.program.add(hidden, self.attention(layer.self_attn, self.norm(layer.input_layernorm, hidden)))
            self.program.add(hidden, self.mlp(layer.mlp, self.norm(layer.post_attention_layernorm, hidden)))
        else:
            self.program.add(hidden, self.norm(layer.input_layernorm, self.attention(layer.self_attn, hidden)))
            self.program.add(hidden, self.norm(layer.post_attention_layernorm, self.mlp(layer.mlp, hidden)))

    def attention(self, attention: Attention, hidden: Tensor) -> Tensor:
        query, key, value = self.linears(hidden, attention.q_proj, attention.k_proj, attention.v_proj)
        query, key = self.norm(attention.q_norm, query), self.norm(attention.k_norm, key)
        mixed = self.scratch(query.shape[1])
        self.program.attention(query, key, value, self.buffers.layers[attention.cache_index], self.shared, mixed)
        return self.linears(mixed, attention.o_proj)[0]

    def mlp(self, mlp: nn.Module, hidden: Tensor) -> Tensor:
        if not isinstance(mlp, GatedMLP) or not is_known_mlp(mlp):
            return self.in_python(mlp, hidden)
        gate, up = self.linears(hidden, mlp.gate_proj, mlp.up_proj)
        self.program.swiglu(gate, up)
        return self.linears(gate, mlp.down_proj)[0]

    def norm(self, norm: nn.Module, hidden: Tensor) -> Tensor:
        if not isinstance(norm, RMSNorm | PerHeadLayerNorm):
            return hidden
        output, bias = self.scratch(hidden.shape[1]), getattr(norm, "bias", None)
        self.program.norm(hidden, output, norm.weight, bias, norm.eps, centred=isinstance(norm, PerHeadLayerNorm))
        return output

    def linears(self, hidden: Tensor, *layers: nn.Module) -> list[Tensor]:
        bases: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
        products = [Product(base.packed, base.bias, self.scratch(base.out_features)) for base in bases]
        self.program.linears(hidden, products)
        for layer, base, product in zip(layers, bases, products, strict=True):
            if layer is not base:
                self.lora(layer, hidden, product.output)
        return [product.output for product in products]

    def lora(self, layer: Any, hidden: Tensor, output: Tensor) -> None:
        self.adapted.append(layer)
        for name in [] if layer.disable_adapters or layer.merged else layer.active_adapters:
            if name in layer.lora_A:
                down, up = (PackedWeight.of(matrices[name].weight, 32) for matrices in (layer.lora_A, layer.lora_B))
                inner = self.scratch(down.outputs)
                self.program.linears(hidden, [Product(down, None, inner)])
                self.program.linears(inner, [Product(up, None, output)], layer.scaling[name], accumulate=True)

    def in_python(self, module: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        output, shape = self.scratch(hidden.shape[1]), self.hidden.shape
        self.program.call(lambda: output.view(shape).copy_(module(hidden.view(shape))))
        return output

    def scratch(self, width: int) -> Tensor:
        if self.taken[width] == len(self.spare[width]):
            self.spare[width].append(torch.empty(self.hidden.shape[:2].numel(), width))
        self.taken[width] += 1
        return self.spare[width][self.taken[width] - 1]


def is_known(block: Block) -> bool:
    attention = block.self_attn
    if type(attention) is not Attention or is_observed(block) or is_observed(attention):
        return False
    norms = (block.input_layernorm, block.post_attention_layernorm, attention.q_norm, attention.k_norm)
    projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    return all(type(norm) in NORMS and not is_observed(norm) for norm in norms) and all(
        map(is_known_linear, projections)
    )


def is_known_mlp(mlp: GatedMLP) -> bool:
    plain = type(mlp) is GatedMLP and mlp.activation_name == "silu" and not any(map(is_observed, (mlp, mlp.activation)))
    return plain and all(map(is_known_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))


def is_known_linear(layer: Any) -> bool:
    """A packed layer, alone or under plain LoRA."""
    if not hasattr(layer, "lora_A"):
        return type(layer) is PackedLinear and not is_observed(layer)
    plain = type(layer).__name__ == "Linear" and not layer.lora_variant and not any(layer.lora_bias.values())
    return plain and not layer.merged and not is_observed(layer) and is_known_linear(layer.base_layer)
