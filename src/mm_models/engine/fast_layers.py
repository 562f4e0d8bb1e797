"""The shared layers' arithmetic in a few operations, which the native and the Triton step each supply.

Each method follows the `forward` of a shared layer. Any other module, such as a family's own layer or one with a
hook, is called as it is. Every tensor here is (rows, width).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..integrations.torch import is_observed
from ..layers.attention import Attention
from ..layers.block import Block, NormAfterBlock
from ..layers.decoder import Decoder
from ..layers.lora import active_factors
from ..layers.mlp import GatedMLP
from ..layers.norms import AcrossHeadsRMSNorm, PerHeadLayerNorm, RMSNorm
from ..layers.step import Step
from .adapters import MultiLoraLinear
from .paged_cache import KVPool, PageTable

Norm = RMSNorm | PerHeadLayerNorm
NORMS = (RMSNorm, AcrossHeadsRMSNorm, PerHeadLayerNorm, nn.Identity)


class DecodeBatch(NamedTuple):
    """The next token of each sequence."""

    hidden: Tensor  # (rows, 1, width)
    step: Step  # with the positions
    table: PageTable
    image_table: PageTable | None = None
    lora_mask: Tensor | None = None  # see `Selection`


class Lora(NamedTuple):
    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank), scaled
    is_masked: bool


class FastLayers:
    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        self.decoder, self.pool = decoder, pool

    def layers(self, hidden: Tensor) -> None:
        """Changes `hidden` in place. A block's last branch is added by the next block's norm."""
        branch = None
        for layer in self.decoder.layers:
            self.begin_layer()
            forward = getattr(type(layer), "text_forward", type(layer).forward)
            if not isinstance(layer, Block) or forward not in FORWARDS or not self.knows_block(layer):
                self.add(hidden, branch)
                self.call_layer(layer, hidden)
                branch = None
            elif forward is Block.forward:
                branch = self.attention(layer.self_attn, self.norm(layer.input_layernorm, hidden, branch))
                branch = self.mlp(layer.mlp, self.norm(layer.post_attention_layernorm, hidden, branch))
            else:
                self.add(hidden, branch)
                self.add_normed(hidden, layer.input_layernorm, self.attention(layer.self_attn, hidden))
                self.add_normed(hidden, layer.post_attention_layernorm, self.mlp(layer.mlp, hidden))
                branch = None
        self.add(hidden, branch)

    def attention(self, attention: Attention, hidden: Tensor) -> Tensor:
        query, key, value = self.linears(hidden, attention.q_proj, attention.k_proj, attention.v_proj)
        query, key = (
            self.head_norm(attention, attention.q_norm, query),
            self.head_norm(attention, attention.k_norm, key),
        )
        return self.linears(self.attend(query, key, value, attention.cache_index), attention.o_proj)[0]

    def head_norm(self, attention: Attention, norm: nn.Module, heads: Tensor) -> Tensor:
        if not isinstance(norm, Norm):
            return heads
        if norm.weight.numel() <= heads.shape[1]:
            return self.norm(norm, heads)
        # Under tensor parallelism the layer finds this rank's part of its weight.
        return self.call(lambda own: norm(attention.split_heads(own)).flatten(-2), heads)

    def mlp(self, mlp: nn.Module, hidden: Tensor) -> Tensor:
        if not isinstance(mlp, GatedMLP) or not self.knows_mlp(mlp):
            return self.call(mlp, hidden)
        return self.linears(self.swiglu(*self.linears(hidden, mlp.gate_proj, mlp.up_proj)), mlp.down_proj)[0]

    def knows_block(self, block: Block) -> bool:
        attention = block.self_attn
        if type(attention) is not Attention or is_observed(block) or is_observed(attention):
            return False
        norms = (block.input_layernorm, block.post_attention_layernorm, attention.q_norm, attention.k_norm)
        plain = all(type(norm) in NORMS and not is_observed(norm) for norm in norms)
        plain = plain and type(norms[0]) is type(norms[1]) is RMSNorm
        projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        return plain and all(map(self.knows_linear, projections))

    def knows_mlp(self, mlp: GatedMLP) -> bool:
        plain = type(mlp) is GatedMLP and mlp.activation_name == "silu"
        if not plain or is_observed(mlp) or is_observed(mlp.activation):
            return False
        return all(map(self.knows_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))

    def add_normed(self, hidden: Tensor, norm: Any, branch: Tensor) -> None:
        self.add(hidden, self.norm(norm, branch))

    def begin_layer(self) -> None:
        """From here on, only `hidden` and the last branch are in use."""

    def knows_linear(self, layer: nn.Module) -> bool:
        raise NotImplementedError

    def linears(self, hidden: Tensor, *layers: nn.Module) -> list[Tensor]:
        raise NotImplementedError

    def norm(self, norm: Any, hidden: Tensor, branch: Tensor | None = None) -> Tensor:
        """Adds the branch to `hidden` first."""
        raise NotImplementedError

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        raise NotImplementedError

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        raise NotImplementedError

    def add(self, hidden: Tensor, branch: Tensor | None) -> None:
        raise NotImplementedError

    def call(self, module: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """A module that keeps the shape (rows, 1, width)."""
        raise NotImplementedError

    def call_layer(self, layer: nn.Module, hidden: Tensor) -> None:
        raise NotImplementedError


FORWARDS = (Block.forward, NormAfterBlock.forward)


def base_and_loras(layer: Any) -> tuple[Any, list[Lora]]:
    """A layer under plain LoRA as its parts. Any other layer is its own base."""
    if is_observed(layer):
        return layer, []
    if isinstance(layer, MultiLoraLinear):
        return layer.base_layer, [Lora(layer.down, layer.up, is_masked=True)]
    if (factors := active_factors(layer)) is None:
        return layer, []
    return layer.base_layer, [Lora(own.down, own.up * own.scale, is_masked=False) for own in factors]
