"""A processor's files: the published ones, kept as they are, and one of ours for what they do not say."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from ..checkpoints.source import Source

PUBLISHED_FILES = ("preprocessor_config.json", "processor_config.json")
OWN_FILE = "mm_processor.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ProcessorFiles:
    published: dict[str, dict[str, Any]] = field(default_factory=dict)  # file name: content

    @classmethod
    def read(cls, source: Source) -> "ProcessorFiles":
        contents = {name: source.json(name) for name in PUBLISHED_FILES}
        # `auto_map` names the authors' code, which a saved folder will not hold.
        return cls({name: without(content, "auto_map") for name, content in contents.items() if content})

    @property
    def keys(self) -> dict[str, Any]:
        """All settings in one dict. transformers 5 nests the picture settings in processor_config.json."""
        images, processor = (self.published.get(name, {}) for name in PUBLISHED_FILES)
        return images | processor.get("image_processor", {}) | processor

    def naming(self, code: str) -> "ProcessorFiles":
        """These files, telling AutoProcessor to load the class `code` ("module.Class") from the same folder."""
        keys = self.published.get("processor_config.json", {}) | {"auto_map": {"AutoProcessor": code}}
        return ProcessorFiles(self.published | {"processor_config.json": keys})

    def write(self, folder: Path, model_type: str, settings: dict[str, Any]) -> list[Path]:
        own = {"format": FORMAT_VERSION, "model_type": model_type, "settings": settings}
        contents = self.published | {OWN_FILE: own}
        for name, content in contents.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        return [folder / name for name in contents]


def without(content: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in content.items() if name != key}


def read_own_settings(source: Source) -> dict[str, Any] | None:
    own = source.json(OWN_FILE)
    if own.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise OSError(f"{OWN_FILE} of {source.name} has format {own['format']}. Upgrade mm_models to read it.")
    return own.get("settings")


def read_tokenizer(source: Source) -> PreTrainedTokenizerFast:
    """Exactly tokenizer.json. The classes that checkpoints name rebuild it, and some lose spaces or accents."""
    file = source.required_path("tokenizer.json")
    config = source.json("tokenizer_config.json")
    named = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    # Our prompts come from the messages' structure. The template is kept only to be saved for other libraries.
    template_file = source.path("chat_template.jinja")
    template = source.json("chat_template.json").get("chat_template") or config.get("chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_file=str(file),
        name_or_path=source.name,
        chat_template=template_file.read_text(encoding="utf-8") if template_file else template,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        **{key: value["content"] if isinstance(value, dict) else value for key, value in named.items()},
    )
