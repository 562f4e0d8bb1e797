"""The transformer block of every decoder and every ViT."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import Attention
from .step import Step


class Block(GradientCheckpointingLayer):
    def __init__(self, attention: Attention, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.self_attn, self.mlp = attention, mlp
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()

    def forward(self, hidden: Tensor, step: Step) -> Tensor:  # (batch, length, width)
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), step)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class NormAfterBlock(Block):
    """The same tensors, with each norm behind its branch."""

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        hidden = hidden + self.input_layernorm(self.self_attn(hidden, step))
        return hidden + self.post_attention_layernorm(self.mlp(hidden))
