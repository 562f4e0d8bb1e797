"""Model cards. They say what is known of a model's making, and guess nothing."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, hf_hub_url
from huggingface_hub.utils import yaml_dump
from yaml import YAMLError

from ..checkpoints.source import Source
from .card_text import example_lines, listing, literal, results_lines, section, usage
from .entry import ENTRY

CARD_FILE = "README.md"
HISTORY_KEY = "mm_models"  # in the metadata, from where an export reads it back
RECORDED = ("base_model", "datasets", "training", "results", "held_out", "example")
SAMPLES_FILE = "samples.png"
LICENCE_KEYS = ("license", "license_name", "license_link")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class History:
    """How a model was made. Names are those of the Hub where there is one, and never hold a local path."""

    base_model: str
    datasets: list[str] = field(default_factory=list)
    training: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    licence: dict[str, Any] = field(default_factory=dict)  # the base model's, as its card's metadata has it
    held_out: dict[str, Any] = field(default_factory=dict)  # "source" and "rows" of what the results were measured on
    # With any of "prompt", "has_image", "expected", "answer" and "drawing_prompt".
    example: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, base_model: str | os.PathLike[str]) -> "History":
        """For a model of which only the base is known."""
        source = Source.of(base_model)
        licence = licence_in(read_metadata(source))
        if "://" not in str(link := licence.pop("license_link", None)):  # a file in the base model's repository
            link = hf_hub_url(source.name, str(link)) if link and is_on_hub(source.name) else None
        return cls(public_name(source.name), licence=licence | ({"license_link": link} if link else {}))

    @classmethod
    def read(cls, name: str | os.PathLike[str]) -> "History":
        """What the card of this adapter or checkpoint recorded, if we wrote it."""
        source = Source.of(name)
        metadata = read_metadata(source)
        if not isinstance(recorded := metadata.get(HISTORY_KEY), dict):
            return cls.of(source.base().name)
        # The card's licence may have been filled in by hand. If it is still open, the base may be in reach by now.
        licence = licence_in(metadata) or cls.of(source.base().name).licence
        return replace(cls("", licence=licence), **{key: recorded[key] for key in RECORDED if key in recorded})


class EscapedCardData(ModelCardData):
    def to_yaml(self, *_: Any, **__: Any) -> str:
        """In ASCII, because PyYAML does not read back all of Unicode's line breaks as it writes them."""
        return yaml_dump(self.to_dict(), sort_keys=False, allow_unicode=False).strip()


def write_card(
    folder: str | os.PathLike[str],
    base_model: str | os.PathLike[str],
    datasets: Sequence[str | os.PathLike[str]] = (),
    training: Mapping[str, Any] | None = None,
    results: Mapping[str, Any] | None = None,
    draws: bool = False,
    *,
    held_out: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
) -> Path:
    """Write the README.md of a saved adapter or model. Call it last: peft's `save_pretrained` edits that file.

    `base_model` and `datasets` are Hub names or paths. `training` and `results` may be nested.
    """
    settings, figures = (json.loads(json.dumps(dict(given or {}), default=plain)) for given in (training, results))
    names = list(map(public_name, datasets))
    history = replace(History.of(base_model), datasets=names, training=settings, results=figures)
    return save_card(Path(folder), replace(history, held_out=dict(held_out or {}), example=dict(example or {})), draws)


def save_card(folder: Path, history: History, draws: bool) -> Path:
    is_adapter, is_export = (folder / "adapter_config.json").exists(), (folder / f"{ENTRY}.py").exists()
    base_on_hub = HUB_NAME.fullmatch(history.base_model) is not None
    metadata = EscapedCardData(
        base_model=history.base_model if base_on_hub else None,
        datasets=list(filter(HUB_NAME.fullmatch, history.datasets)) or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="any-to-any" if draws else "image-text-to-text",
        tags=["mm-models", "image-to-text", *["text-to-image"] * draws],
        **history.licence,
    )
    metadata[HISTORY_KEY] = {key: getattr(history, key) for key in RECORDED}
    has_samples = (folder / SAMPLES_FILE).is_file()
    kind = "An adapter" if is_adapter else "A model"
    base = f" based on {literal(history.base_model)}" if history.base_model else ""
    blocks = [
        f"# {kind}{base}",
        f"It answers questions about pictures{', and draws' * draws}. It was made with mm_models.",
        usage(is_export, is_adapter, draws, history.example),
        section("Example", example_lines(history.example)),
        section("Measured results", results_lines(history.results, history.held_out)),
        section("Samples", [f"![The same prompts and seeds, drawn as training went on]({SAMPLES_FILE})"] * has_samples),
        section("Training data", [f"- {literal(name)}" for name in history.datasets]),
        section("Training settings", listing(history.training)),
        section("Licence", [licence_sentence(history.licence)]),
    ]
    card = ModelCard("---\n{}\n---\n\n" + "\n\n".join(filter(None, blocks)) + "\n")
    card.data = metadata
    card.save(folder / CARD_FILE)
    return folder / CARD_FILE


def licence_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in LICENCE_KEYS if key in metadata}


def licence_sentence(licence: Mapping[str, Any]) -> str:
    if name := licence.get("license_name") or licence.get("license"):
        return f"The base model's card names the licence {literal(name)}."
    return "The base model's licence was not found. Look it up before you use or share this model."


def read_metadata(source: Source) -> dict[str, Any]:
    """The head of a model's card. A card that is absent, out of reach or malformed says nothing."""
    try:
        path = source.path(CARD_FILE)
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path else ""
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.lstrip().startswith("---") else {}
    except (OSError, ValueError, YAMLError):
        return {}


def is_on_hub(name: str) -> bool:
    return HUB_NAME.fullmatch(name) is not None and not Path(name).exists()


def public_name(name: str | os.PathLike[str]) -> str:
    """Of a path only the last part, since the rest tells of its owner's machine."""
    name = os.fspath(name)
    return name if not name or is_on_hub(name) else Path(name).resolve().name


def plain(value: Any) -> Any:
    """What JSON lacks: numbers of numpy and torch, paths, sets and the like."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return public_name(Path(value))
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
