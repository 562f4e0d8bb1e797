"""How a published checkpoint's tensors map to ours, in both directions.

Names are prefixes of whole dotted components, and `*` stands for one index. Renames apply in order, each to the
result of the ones before; saving undoes them in reverse. Conversions see the renamed tensors.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

Transform = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class TensorConversion:
    """Tensors that are split, joined or reshaped. Their names are `prefix` followed by one of the tails."""

    prefix: str
    published: tuple[str, ...]
    ours: tuple[str, ...]
    load: Transform
    save: Transform


def join_rows(*tensors: Tensor) -> list[Tensor]:
    return [torch.cat(tensors)]


def split(prefix: str, fused: str, parts: Mapping[str, int]) -> TensorConversion:
    """One published tensor holds ours, with these numbers of rows."""
    return TensorConversion(
        prefix, (fused,), tuple(parts), partial(torch.split, split_size_or_sections=[*parts.values()]), join_rows
    )


def join(prefix: str, parts: Mapping[str, int], joined: str) -> TensorConversion:
    opposite = split(prefix, joined, parts)
    return TensorConversion(prefix, opposite.ours, opposite.published, opposite.save, opposite.load)


def reshape(prefix: str, published: str, ours: str, pattern: str, **sizes: int) -> TensorConversion:
    """`pattern` is einops', from the published shape to ours."""

    def transform(pattern: str, tensor: Tensor) -> list[Tensor]:
        return [rearrange(tensor, pattern, **sizes).contiguous()]

    backwards = " -> ".join(reversed(pattern.split(" -> ")))
    return TensorConversion(prefix, (published,), (ours,), partial(transform, pattern), partial(transform, backwards))


def name_pattern(name: str, index: str = r"(\d+)") -> str:
    return "^" + name.replace(".", r"\.").replace("*", index)


def under(prefix: str, renames: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.{published}": f"{prefix}.{ours}" for published, ours in renames.items()}


def siglip_renames(tower: str, output_projection: str = "out_proj") -> dict[str, str]:
    """From the names that transformers gives a SigLIP tower."""
    return under(
        tower,
        {
            "embeddings.patch_embedding": "patch_embedding",
            "embeddings.position_embedding": "position_embedding",
            "encoder.layers": "layers",
            "layers.*.layer_norm1": "layers.*.input_layernorm",
            "layers.*.layer_norm2": "layers.*.post_attention_layernorm",
            f"layers.*.self_attn.{output_projection}": "layers.*.self_attn.o_proj",
        },
    )


@dataclass(frozen=True)
class CheckpointLayout:
    renames: Mapping[str, str] = field(default_factory=dict)  # published: ours
    conversions: Sequence[TensorConversion] = ()

    def converted(self, published: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Published tensors under our names and in our shapes."""
        tensors = {renamed(name, self.renames.items()): tensor for name, tensor in published.items()}
        for conversion in self.conversions:
            first = conversion.published[0]
            for name in [name for name in tensors if re.fullmatch(name_pattern(f"{conversion.prefix}.{first}"), name)]:
                stem = name.removesuffix(first)
                results = conversion.load(*(tensors.pop(stem + tail) for tail in conversion.published))
                tensors |= {stem + tail: result for tail, result in zip(conversion.ours, results, strict=True)}
        return tensors

    def with_our_names(self) -> "CheckpointLayout":
        """For saving under our names. A reshape that keeps the name is applied on every load, so it must be undone."""
        return CheckpointLayout(
            conversions=[conversion for conversion in self.conversions if conversion.published == conversion.ours]
        )

    def published_name(self, name: str) -> str:
        """What the checkpoint calls one of our tensors, for error messages."""
        for conversion in self.conversions:
            for tail in conversion.ours:
                if re.fullmatch(name_pattern(f"{conversion.prefix}.{tail}"), name):
                    stem = name.removesuffix(tail)
                    return " or ".join(self.renamed_back(stem + published) for published in conversion.published)
        return self.renamed_back(name)

    def renamed_back(self, name: str) -> str:
        return renamed(name, ((ours, published) for published, ours in reversed(list(self.renames.items()))))


def renamed(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for old, new in renames:
        name = re.sub(name_pattern(old) + r"(?=\.|$)", new.replace("*", r"\1"), name)
    return name
