"""A processor's files: the published ones, which other runtimes read too, and one of ours for what they cannot say."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints.source import Source
from .settings import Settings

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
        contents = {name: source.json(name) for name in PUBLISHED_FILES}
        return cls({name: without(content, *NOT_KEPT) for name, content in contents.items() if content})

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
        nested = prompts.get("image_processor", {})
        stated = type(settings).from_published(self.keys).to_published()
        for key, value in settings.to_published().items():
            if value != stated.get(key):
                usual = prompts if key in settings.prompt_keys else nested or images
                for place in [place for place in (images, nested, prompts) if key in place] or [usual]:
                    place[key] = value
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


def without(content: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {name: value for name, value in content.items() if name not in keys}


def read_own_settings(source: Source) -> dict[str, Any] | None:
    own = source.json(OWN_FILE)
    if own.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise OSError(f"{OWN_FILE} of {source.name} has format {own['format']}. Upgrade mm_models to read it.")
    return own.get("settings")
