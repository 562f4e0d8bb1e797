"""The one language decoder. A family chooses its layers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from .attention import Attention, AttentionSpec
from .block import Block, NormAfterBlock
from .mlp import GatedMLP
from .norms import RMSNorm
from .rotary import Rotary
from .step import Step


@dataclass(frozen=True)
class DecoderSpec:
    embedding_rows: int
    depth: int
    attention: AttentionSpec
    rotary: Rotary
    mlp_width: int
    norm_eps: float
    activation: str = "silu"
    mlp_bias: bool = False
    norm_after: bool = False

    @property
    def width(self) -> int:
        return self.attention.width

    def norm(self) -> RMSNorm:
        return RMSNorm(self.width, self.norm_eps)

    def mlp(self) -> GatedMLP:
        return GatedMLP(self.width, self.mlp_width, self.activation, self.mlp_bias)

    def block(self, attention: Attention, mlp: nn.Module | None = None) -> Block:
        return (NormAfterBlock if self.norm_after else Block)(attention, mlp or self.mlp(), self.norm)

    def head_normed_attention(self, cache_index: int, kind: type[Attention] = Attention) -> Attention:
        """Attention whose queries and keys pass an RMSNorm that all heads share."""
        q_norm, k_norm = (RMSNorm(self.attention.head_dim, self.norm_eps) for _ in range(2))
        return kind(self.attention, cache_index, q_norm, k_norm)


class Decoder(nn.Module):
    """Llama, unless other `layers` are given."""

    def __init__(self, spec: DecoderSpec, layers: Iterable[nn.Module] | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = nn.Embedding(spec.embedding_rows, spec.width)
        self.layers = nn.ModuleList(layers or (spec.block(Attention(spec.attention, i)) for i in range(spec.depth)))
        self.norm = spec.norm()

    def forward(
        self, hidden: Tensor, step: Step, observe: Callable[[Tensor], None] | None = None, normalize: bool = True
    ) -> Tensor:
        """Embeddings (batch, length, width) to final states. `observe` is shown each layer's input."""
        assert step.positions is not None
        device = step.positions.device
        step = replace(step, rotation=self.spec.rotary(step.positions))
        for layer in self.layers:
            if observe is not None:
                observe(hidden)
            hidden = layer(hidden, step)
            if hidden.device != device:  # moved once here, the layers there share one plan of the attention
                device = hidden.device
                step = step.to(device)
        return self.final_norm(hidden, step) if normalize else hidden

    def final_norm(self, hidden: Tensor, step: Step) -> Tensor:
        return self.norm(hidden)
