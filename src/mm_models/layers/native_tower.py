"""A vision tower's layers through the CPU kernels, for a model that `optimize` or an engine has packed."""

from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.torch import is_observed
from ..kernels.cpu.packed_linear import PackedLinear, needs_gradient
from ..kernels.cpu.program import GELU_FORMS, Program
from .attention import Attention
from .block import Block
from .mlp import MLP


class TowerMLP(MLP):
    """torch's GELU would take a tenth of a packed tower's time."""

    def __init__(self, width: int, inner: int, activation: str) -> None:
        super().__init__(width, inner, activation)
        self.activation_name = activation

    def forward(self, hidden: Tensor) -> Tensor:
        first, second = self.fc1, self.fc2
        if not isinstance(first, PackedLinear) or not isinstance(second, PackedLinear) or needs_gradient(hidden):
            return super().forward(hidden)
        if self.activation_name not in GELU_FORMS or any(map(is_observed, self.children())):
            return super().forward(hidden)
        program = Program()
        inner = first.record(program, hidden.flatten(0, -2).float().contiguous())
        program.gelu(inner, self.activation_name)
        output = second.record(program, inner)
        program.run()
        return output.view(hidden.shape).to(hidden.dtype)


def is_wholly_packed(blocks: Any) -> bool:
    """Whether `native_blocks` computes what these ViT blocks do: no adapter, hook or gradient needs their modules."""
    plain = (nn.ModuleList, Block, Attention, TowerMLP, nn.LayerNorm, nn.Identity, type(blocks[0].mlp.activation))
    for module in blocks.modules():
        if is_observed(module) or not (type(module) in plain or isinstance(module, PackedLinear)):
            return False
    return blocks[0].mlp.activation_name in GELU_FORMS and not torch.is_grad_enabled()


def native_blocks(blocks: Any, view: Tensor) -> Tensor:
    """One view (patches, width) through all blocks in one program, whose few buffers stay in the processor's cache."""
    program, patches = Program(), len(view)
    hidden = view.to(torch.float32, copy=True)
    normed, inner = torch.empty_like(hidden), hidden.new_empty(patches, blocks[0].mlp.fc1.out_features)
    projected = hidden.new_empty(4, patches, blocks[0].self_attn.q_proj.out_features)
    query, key, value, mixed = projected.unflatten(2, (-1, blocks[0].self_attn.head_dim))  # (patches, heads, head_dim)
    spans = torch.tensor([[0], [patches]]).repeat(1, patches)

    def normalize(norm: nn.LayerNorm) -> None:
        program.norm(hidden, normed, norm.weight.float(), norm.bias.float(), norm.eps, centred=True)

    for block in blocks:
        attention, mlp = block.self_attn, block.mlp
        normalize(block.input_layernorm)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        program.linears(normed, [layer.product(output) for layer, output in zip(projections, projected, strict=False)])
        heads_first = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
        program.span_attention(*heads_first, spans, mixed, attention.q_proj.packed.in_integers)
        program.linears(mixed.flatten(1), [attention.o_proj.product(hidden)], accumulate=True)
        normalize(block.post_attention_layernorm)
        program.linears(normed, [mlp.fc1.product(inner)])
        program.gelu(inner, mlp.activation_name)
        program.linears(inner, [mlp.fc2.product(hidden)], accumulate=True)
    program.run()
    return hidden.to(view.dtype)
