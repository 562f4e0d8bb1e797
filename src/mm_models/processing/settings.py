"""A processor's settings: their fields, the files that hold them, and transformers' view of them."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from transformers import BatchFeature

from ..checkpoints.source import Source
from ..errors import InputError
from .video import check_sampling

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
    # In no published file under these names.
    own_fields: ClassVar[tuple[str, ...]] = ("context_length", "max_images", "longest_edge", "num_frames", "fps")
    own_fields += ("auto_tool_choice",)

    context_length: int | None = None  # longer prompts are refused
    max_images: int = 256  # prompts with more are refused before any is read
    longest_edge: int | None = None  # pictures to understand are made no larger, which saves tiles and so time
    num_frames: int | None = None  # of a video, at most. Without it, videos are refused
    fps: float | None = None  # frames for each second of a video, until there are `num_frames`
    auto_tool_choice: bool = False  # whether it may choose to call tools, although its template prints none
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.longest_edge is not None and self.longest_edge < 1:
            raise InputError(f"longest_edge must be a positive number of pixels, not {self.longest_edge}.")
        check_sampling(self.num_frames, self.fps)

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
        # In place, since a photograph's tiles take 100 MiB in float64.
        return levels.to(torch.float64, copy=True).mul_(self.rescale_factor).float().sub_(mean).div_(std)


IMAGE_FILE, PROMPT_FILE = PUBLISHED_FILES = ("preprocessor_config.json", "processor_config.json")
OWN_FILE = "mm_processor.json"
FORMAT_VERSION = 1
# `auto_map` names the authors' code, which a saved folder will not hold. The template gets a file of its own.
NOT_KEPT = ("auto_map", "chat_template")


@dataclass(frozen=True)
class ProcessorFiles:
    published: dict[str, dict[str, Any]] = field(default_factory=dict)  # file name: content

    @classmethod
    def read(cls, source: Source) -> "ProcessorFiles":
        published = {}
        for name in PUBLISHED_FILES:
            if content := source.json(name):
                published[name] = {key: value for key, value in content.items() if key not in NOT_KEPT}
        return cls(published)

    @property
    def image_keys(self) -> dict[str, Any]:
        """transformers 5 nests these in processor_config.json."""
        return self.published.get(IMAGE_FILE, {}) | self.published.get(PROMPT_FILE, {}).get("image_processor", {})

    @property
    def keys(self) -> dict[str, Any]:
        """All settings in one dict."""
        return self.image_keys | self.published.get(PROMPT_FILE, {})

    def naming(self, code: str) -> "ProcessorFiles":
        """These files, telling AutoProcessor to load the class `code` ("module.Class") from the same folder."""
        keys = self.published.get(PROMPT_FILE, {}) | {"auto_map": {"AutoProcessor": code}}
        return ProcessorFiles(self.published | {PROMPT_FILE: keys})

    def stating(self, settings: Settings) -> "ProcessorFiles":
        """These files with each changed setting written where other runtimes look for it."""
        images, prompts = (json.loads(json.dumps(self.published.get(name, {}))) for name in PUBLISHED_FILES)
        nested, videos = prompts.get("image_processor", {}), prompts.get("video_processor", {})
        stated = type(settings).from_published(self.keys).to_published()
        for key, value in settings.to_published().items():
            if value != stated.get(key):
                usual = prompts if key in settings.prompt_keys else nested or images
                for place in [place for place in (images, nested, prompts) if key in place] or [usual]:
                    place[key] = value
                if key in videos:
                    videos[key] = value
        contents = {IMAGE_FILE: images, PROMPT_FILE: prompts}
        return ProcessorFiles({name: content for name, content in contents.items() if content})

    def write(self, folder: Path, model_type: str, settings: Settings) -> list[Path]:
        files = self.stating(settings)
        stated = asdict(type(settings).from_published(files.keys))
        rest = {name: value for name, value in asdict(settings).items() if value != stated[name]}
        contents = files.published | {OWN_FILE: {"format": FORMAT_VERSION, "model_type": model_type, "settings": rest}}
        for name, content in contents.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        return [folder / name for name in contents]


def read_own_settings(source: Source) -> dict[str, Any] | None:
    own = source.json(OWN_FILE)
    if own.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise OSError(f"{OWN_FILE} of {source.name} has format {own['format']}. Upgrade mm_models to read it.")
    return own.get("settings")


class Owner(Protocol):
    settings: Settings
    files: ProcessorFiles

    def changed(self, changes: dict[str, Any]) -> "Owner": ...
    def __call__(self, images: Any = None, **keywords: Any) -> BatchFeature: ...
    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> list[str]: ...


class ImageProcessor:
    """A view of a processor: its attributes are that processor's settings, and setting one changes the processor."""

    model_input_names = ("pixel_values", "image_sizes")
    processor: Owner

    def __init__(self, processor: Owner) -> None:
        vars(self)["processor"] = processor

    def __call__(self, images: Any, **keywords: Any) -> BatchFeature:
        return self.processor(images=images, **keywords)

    preprocess = __call__

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: Any) -> list[str]:
        """The whole processor, because its settings load only together."""
        return self.processor.save_pretrained(save_directory, **keywords)

    def to_dict(self) -> dict[str, Any]:
        settings = self.processor.settings
        published = {key: value for key, value in settings.to_published().items() if key not in settings.prompt_keys}
        return self.processor.files.image_keys | published

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.to_json_string()}"

    def __getattr__(self, name: str) -> Any:
        known = vars(self.processor.settings) | self.to_dict() if "processor" in vars(self) else {}
        if name not in known:
            raise AttributeError(f"The image processor has no {name!r}. See processor.settings.")
        value = known[name]
        return LiveDict(value, partial(setattr, self, name)) if isinstance(value, dict) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self.processor.settings = self.processor.changed({name: value}).settings


class LiveDict(dict[str, Any]):
    """Lets `image_processor.size["longest_edge"] = 512` take effect. Copies of it are plain dicts."""

    def __init__(self, values: dict[str, Any], assign: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(values)
        self.assign = assign

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *values: Any, **named: Any) -> None:
        super().update(*values, **named)
        self.assign(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
