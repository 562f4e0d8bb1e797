"""The usual jobs of a model, and the memory that they take besides its weights. A skeleton suffices to tell."""

from typing import Any, NamedTuple

from torch import nn

from ..layers.autoencoder import ConvDecoder, ConvEncoder
from ..layers.block import Block

TEXT_TOKENS = 640  # a question and a long answer


class Workload(NamedTuple):
    """The sizes for one large photo, as the published processor prepares it, and for one drawn picture."""

    patches: int = 1024  # in the vision tower
    photo_tokens: int = 1024  # in the decoder
    side: int = 0  # of the autoencoder's pictures, in pixels
    drawing_keys: int = 0  # of all the branches of guidance
    drawing_queries: int = 0  # of the longest pass


def answering_memory(model: Any, width: int) -> int:
    """In bytes, for a base model whose numbers are `width` bytes wide."""
    tokens = model.workload.photo_tokens + TEXT_TOKENS
    decoding = tokens * (cached_numbers(model) + passing_numbers(model.language_model)) * width
    return max(looking_memory(model, width), decoding)


def looking_memory(model: Any, width: int) -> int:
    if hasattr(model, "vision_model"):
        return model.workload.patches * passing_numbers(model.vision_model) * width
    return feature_map_memory(model, ConvEncoder)


def drawing_memory(model: Any, width: int) -> int:
    work = model.workload
    passing = work.drawing_queries * passing_numbers(model.language_model)
    return work.drawing_keys * cached_numbers(model) * width + max(passing * width, feature_map_memory(model))


def cached_numbers(model: Any) -> int:
    """The keys and values of one token."""
    decoder = model.language_model
    return 2 * len(decoder.layers) * decoder.spec.attention.key_heads * decoder.spec.attention.head_dim


def passing_numbers(stack: nn.Module) -> int:
    """What one token holds at the widest point of a block: the MLP's inner states, beside a few outer ones."""
    outer, inner, gated = block_widths(stack)
    return 4 * outer + (3 if gated else 2) * inner


def saved_numbers(stack: nn.Module) -> int:
    """What one token leaves in one block for the backward pass."""
    outer, inner, gated = block_widths(stack)
    return 10 * outer + (4 if gated else 2) * inner


def block_widths(stack: nn.Module) -> tuple[int, int, bool]:
    mlp = next((module.mlp for module in stack.modules() if isinstance(module, Block)), stack)
    linears = [module for module in mlp.modules() if isinstance(module, nn.Linear)]
    if not linears:
        return 0, 0, False
    return linears[0].in_features, max(linear.out_features for linear in linears), len(linears) > 2


def feature_map_memory(model: Any, half: type[nn.Module] = ConvDecoder) -> int:
    """A residual block at full resolution holds four maps in float32."""
    convolutions: Any = next((module for module in model.modules() if isinstance(module, half)), None)
    if convolutions is None:
        return 0
    levels = convolutions.up if half is ConvDecoder else convolutions.down
    finest = min(levels, key=lambda level: level.block[0].conv1.in_channels)
    return 4 * finest.block[0].conv1.in_channels * model.workload.side**2 * 4
