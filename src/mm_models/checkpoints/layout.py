"""How a published checkpoint's tensors map to ours, in both directions.

Names are prefixes of whole dotted components, and `*` stands for one index. Renames apply in order, each to the
result of the ones before; saving undoes them in reverse. Conversions see the renamed tensors.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from ..errors import CheckpointError
from ..integrations.transformers_loading import Transform, name_pattern


@dataclass(frozen=True)
class TensorConversion:
    """Tensors that are split, joined or reshaped. Their names are `prefix` followed by one of the tails."""

    prefix: str
    published: tuple[str, ...]
    ours: tuple[str, ...]
    load: Transform
    save: Transform
    rows: tuple[int, ...] = ()  # of each of ours, if the published tensor is split


def join_rows(*tensors: Tensor) -> list[Tensor]:
    return [torch.cat(tensors)]


def split_rows(rows: Sequence[int], tensor: Tensor) -> Sequence[Tensor]:
    return tensor.split(list(rows))


def rearranged(pattern: str, sizes: Mapping[str, int], tensor: Tensor, unless_ndim: int | None = None) -> list[Tensor]:
    return [tensor if tensor.ndim == unless_ndim else rearrange(tensor, pattern, **sizes).contiguous()]


def split(prefix: str, fused: str, parts: Mapping[str, int]) -> TensorConversion:
    """One published tensor holds ours, with these numbers of rows."""
    rows = tuple(parts.values())
    return TensorConversion(prefix, (fused,), tuple(parts), partial(split_rows, rows), join_rows, rows)


def join(prefix: str, parts: Mapping[str, int], joined: str) -> TensorConversion:
    opposite = split(prefix, joined, parts)
    return TensorConversion(prefix, opposite.ours, opposite.published, opposite.save, opposite.load)


def reshape(prefix: str, published: str, ours: str, pattern: str, **sizes: int) -> TensorConversion:
    """`pattern` is einops', from the published shape to ours. A tensor that has our number of axes is ours already."""
    before, after = pattern.split(" -> ")
    load = partial(rearranged, pattern, sizes, unless_ndim=len(after.split()))
    return TensorConversion(prefix, (published,), (ours,), load, partial(rearranged, f"{after} -> {before}", sizes))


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
    """The one translation of names, for weights, adapters and quantisers' lists. Our own names pass unchanged."""

    renames: Mapping[str, str] = field(default_factory=dict)  # the published class's modules: ours
    conversions: Sequence[TensorConversion] = ()
    # Where the files' names are older than the published class's. These apply first.
    file_renames: Mapping[str, str] = field(default_factory=dict)

    @property
    def all_renames(self) -> dict[str, str]:
        return {**self.file_renames, **self.renames}

    def our_name(self, name: str) -> str:
        return renamed(name, self.all_renames.items())

    def class_name(self, name: str) -> str:
        """What the published class calls a module or a tensor of ours, conversions aside."""
        return renamed(name, backwards(self.renames))

    def file_name(self, name: str) -> str:
        return renamed(name, backwards(self.all_renames))

    def conversion_from(self, name: str) -> tuple[str, TensorConversion] | None:
        """The conversion that takes this renamed tensor, and the stem to which its tails attach."""
        return find(name, ((conversion, conversion.published) for conversion in self.conversions))

    def conversion_to(self, name: str) -> tuple[str, TensorConversion] | None:
        return find(name, ((conversion, conversion.ours) for conversion in self.conversions))

    def parts(self, module: str) -> dict[str, int]:
        """If this renamed linear layer is fused: the layers of ours that it holds, and their numbers of rows."""
        if not (found := self.conversion_from(f"{module}.weight")) or not found[1].rows:
            return {}
        stem, conversion = found
        return {
            stem + tail.removesuffix(".weight"): rows
            for tail, rows in zip(conversion.ours, conversion.rows, strict=True)
        }

    def fused_module(self, module: str) -> str:
        """The opposite of `parts`. A module that is part of none is returned."""
        if not (found := self.conversion_to(f"{module}.weight")) or not found[1].rows:
            return module
        stem, conversion = found
        return stem + conversion.published[0].removesuffix(".weight")

    def spellings(self, module: str) -> set[str]:
        """Each name by which someone may mean this module of ours."""
        fused = self.fused_module(module)
        return {module, self.class_name(fused), self.file_name(fused)}

    def published_name(self, name: str) -> str:
        """What the checkpoint calls one of our tensors, for error messages."""
        if found := self.conversion_to(name):
            return " or ".join(self.file_name(found[0] + tail) for tail in found[1].published)
        return self.file_name(name)

    def converted(self, published: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Published tensors under our names and in our shapes. Parts of a fused tensor are views of it."""
        tensors = {self.our_name(name): tensor for name, tensor in published.items()}
        for name in list(tensors):
            if name in tensors and (found := self.conversion_from(name)):
                stem, conversion = found
                self.convert(tensors, stem, conversion.published, conversion.ours, conversion.load)
        return tensors

    def restored(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Our tensors as the published class holds them."""
        tensors = dict(ours)
        for name in list(tensors):
            if name in tensors and (found := self.conversion_to(name)):
                stem, conversion = found
                self.convert(tensors, stem, conversion.ours, conversion.published, conversion.save)
        return {self.class_name(name): tensor for name, tensor in tensors.items()}

    def convert(
        self, tensors: dict[str, Tensor], stem: str, taken: Sequence[str], given: Sequence[str], apply: Transform
    ) -> None:
        try:
            results = apply(*(tensors.pop(stem + tail) for tail in taken))
        except (KeyError, RuntimeError) as error:
            names = " or ".join(self.file_name(stem + tail) for tail in taken)
            raise CheckpointError(f"{names} is missing or has the wrong shape.") from error
        tensors.update({stem + tail: result for tail, result in zip(given, results, strict=True)})


def find(name: str, among: Iterable[tuple[TensorConversion, Sequence[str]]]) -> tuple[str, TensorConversion] | None:
    for conversion, tails in among:
        for tail in tails:
            if re.fullmatch(name_pattern(f"{conversion.prefix}.{tail}"), name):
                return name.removesuffix(tail), conversion
    return None


def backwards(renames: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(ours, published) for published, ours in reversed(list(renames.items()))]


def renamed(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for old, new in renames:
        name = re.sub(name_pattern(old) + r"(?=\.|$)", new.replace("*", r"\1"), name)
    return name
