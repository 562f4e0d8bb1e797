"""The two kinds of feed-forward network."""

from torch import Tensor, nn
from transformers.activations import ACT2FN


class GatedMLP(nn.Module):
    def __init__(
        self, width: int, inner: int, activation: str = "silu", bias: bool = False, output: int | None = None
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, output or width, bias)
        self.activation, self.activation_name = ACT2FN[activation], activation

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, activation: str, output: int | None = None) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, output or width)
        self.activation = ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(hidden)))
