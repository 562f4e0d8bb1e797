"""The two kinds of feed-forward network."""

from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..integrations.torch import is_observed
from ..kernels.triton.elementwise import can_launch, swiglu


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
        return self.down_proj(self.gated(self.gate_proj(hidden), self.up_proj(hidden)))

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        # For one token, a kernel's launch costs more than it saves.
        is_silu = self.activation_name == "silu" and not is_observed(self.activation)
        if is_silu and gate.ndim > 1 and gate.shape[-2] > 1 and can_launch(gate):
            return swiglu(gate, up)
        return self.activation(gate) * up


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, activation: str, output: int | None = None) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, output or width)
        self.activation = ACT2FN[activation]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(hidden)))


def routed_modules(model: nn.Module) -> set[nn.Module]:
    """Those inside a mixture of experts, which see only some of a batch's tokens."""
    routers = [module for module in model.modules() if getattr(module, "routes_tokens", False)]
    return {inner for router in routers for inner in router.modules()}
