"""The projections around `attend`, for decoders, ViTs and cross-attention alike."""

from dataclasses import dataclass

from torch import Tensor, nn

from .attend import attend
from .rotary import rotate
from .step import Step


@dataclass(frozen=True)
class AttentionSpec:
    width: int
    heads: int
    key_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    input_width: int | None = None  # where it differs from the output's


class Attention(nn.Module):
    """Self-attention. `q_norm` and `k_norm` receive (..., heads, head_dim); `cache_index` is its KV layer."""

    def __init__(
        self,
        spec: AttentionSpec,
        cache_index: int = 0,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.head_dim, self.cache_index = spec.head_dim, cache_index
        input_width = spec.input_width or spec.width
        self.q_proj = nn.Linear(input_width, spec.heads * spec.head_dim, spec.qkv_bias)
        self.k_proj = nn.Linear(input_width, spec.key_heads * spec.head_dim, spec.qkv_bias)
        self.v_proj = nn.Linear(input_width, spec.key_heads * spec.head_dim, spec.qkv_bias)
        self.o_proj = nn.Linear(spec.heads * spec.head_dim, spec.width, spec.output_bias)
        self.q_norm = q_norm or nn.Identity()
        self.k_norm = k_norm or nn.Identity()

    def forward(self, hidden: Tensor, step: Step) -> Tensor:  # (batch, length, width)
        return self.o_proj(self.mix(self.queries(hidden), *self.keys_and_values(hidden), step))

    def queries(self, hidden: Tensor) -> Tensor:  # (..., heads, head_dim)
        return self.q_norm(self.split_heads(self.q_proj(hidden)))

    def keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:  # (..., key heads, head_dim)
        return self.k_norm(self.split_heads(self.k_proj(hidden))), self.split_heads(self.v_proj(hidden))

    def split_heads(self, projected: Tensor) -> Tensor:
        # The number of heads is not stored: tensor parallelism leaves each rank only some of them.
        return projected.unflatten(-1, (projected.shape[-1] // self.head_dim, self.head_dim))

    def mix(self, query: Tensor, key: Tensor, value: Tensor, step: Step) -> Tensor:
        """Rotate, cache and attend: (batch, length, heads, head_dim) in, (batch, length, heads * head_dim) out."""
        if step.rotation is not None:
            query, key = rotate(query, *step.rotation), rotate(key, *step.rotation)
        # Under autocast the norms return float32, and the values stay in half precision.
        query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
        if step.paged_cache is not None:
            return step.paged_cache.attend(query, key, value, self.cache_index)
        if step.cache is not None:
            key, value = step.cache.update(key, value, self.cache_index)
        return attend(query, key, value, step)
