"""`processor.image_processor`, for programs that expect transformers' two parts."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from transformers import BatchFeature

from .processor_files import ProcessorFiles
from .settings import Settings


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
