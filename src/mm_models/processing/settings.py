"""What a processor can be told."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every field is also a keyword of `from_pretrained`, `apply_chat_template` and the low-level call.

    A field with the name of a published key takes its value.
    """

    context_length: int | None = None  # longer prompts are refused
    longest_edge: int | None = None  # pictures to understand are made no larger, which saves tiles and so time
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.longest_edge is not None and self.longest_edge < 1:
            raise InputError(f"longest_edge must be a positive number of pixels, not {self.longest_edge}.")

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    @classmethod
    def from_published(cls, keys: Mapping[str, Any]) -> Self:
        return cls().changed({name: keys[name] for name in cls.names() if keys.get(name) is not None})

    def changed(self, changes: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in changes.items()}
        return replace(self, **values)

    def normalise(self, levels: Tensor) -> Tensor:
        """(..., 3, height, width) values in 0..255 as the model expects them."""
        mean, std = (torch.tensor(values).reshape(-1, 1, 1) for values in (self.image_mean, self.image_std))
        return ((levels.double() * self.rescale_factor).float() - mean) / std
