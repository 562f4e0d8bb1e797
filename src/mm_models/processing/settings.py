"""What a processor can be told."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..errors import InputError

# Steps that transformers' image processors can leave out, and ours cannot.
ALWAYS_DONE = ("do_resize", "do_rescale", "do_normalize")


class Nested(NamedTuple):
    """A setting that transformers keeps in a dict, such as {"height": 560, "width": 560}."""

    setting: str
    entries: tuple[str, ...]

    def read(self, key: str, value: Any) -> Any:
        values = {value.get(entry) for entry in self.entries} if isinstance(value, Mapping) else {None}
        if len(values) > 1 or None in values:
            raise InputError(f"{key} must be like {dict.fromkeys(self.entries, 512)}, not {value!r}.")
        return values.pop()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every field is also a keyword of `from_pretrained`, `apply_chat_template` and the low-level call.

    A field with the name of a published key takes its value.
    """

    nested_keys: ClassVar[dict[str, Nested]] = {}
    prompt_keys: ClassVar[tuple[str, ...]] = ()  # published in processor_config.json, not with the image settings
    own_fields: ClassVar[tuple[str, ...]] = ("context_length", "max_images", "longest_edge")  # in no published file

    context_length: int | None = None  # longer prompts are refused
    max_images: int = 256  # prompts with more are refused before any is read
    longest_edge: int | None = None  # pictures to understand are made no larger, which saves tiles and so time
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.longest_edge is not None and self.longest_edge < 1:
            raise InputError(f"longest_edge must be a positive number of pixels, not {self.longest_edge}.")

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in fields(cls)} | cls.nested_keys.keys()

    @classmethod
    def from_published(cls, keys: Mapping[str, Any]) -> Self:
        if skipped := [step for step in ALWAYS_DONE if keys.get(step) is False]:
            raise InputError(f"{skipped[0]}=false in preprocessor_config.json is not supported.")
        return cls().changed({name: keys[name] for name in cls.names() if keys.get(name) is not None})

    def to_published(self) -> dict[str, Any]:
        """The settings that other runtimes know, under their names."""
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        nested = {key: dict.fromkeys(entries, values[setting]) for key, (setting, entries) in self.nested_keys.items()}
        flat = {name: value for name, value in values.items() if name not in self.own_fields}
        return flat | {key: value for key, value in nested.items() if None not in value.values()}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        given = {key: nested for key, nested in self.nested_keys.items() if key in changes}
        values = {nested.setting: nested.read(key, changes[key]) for key, nested in given.items()}
        values |= {key: tuple(v) if isinstance(v, list) else v for key, v in changes.items() if key not in given}
        return replace(self, **values)

    def normalise(self, levels: Tensor) -> Tensor:
        """(..., 3, height, width) values in 0..255 as the model expects them."""
        mean, std = (torch.tensor(values).reshape(-1, 1, 1) for values in (self.image_mean, self.image_std))
        return ((levels.double() * self.rescale_factor).float() - mean) / std
