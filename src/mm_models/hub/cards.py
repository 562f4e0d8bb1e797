"""Model cards. They say what is known of a model's making, guess nothing, and hold no local path."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, hf_hub_url
from huggingface_hub.utils import yaml_dump
from yaml import YAMLError

from ..checkpoints.source import Source
from .remote_code import ENTRY

CARD_FILE = "README.md"
SAMPLES_FILE = "samples.png"
HISTORY_KEY = "mm_models"  # in the metadata, from where an export reads it back
FORMAT_VERSION = 2  # cards without a number quoted a row and its JSON keys unasked, and may hold paths
RECORDED = ("base_model", "datasets", "training", "results", "held_out", "example")
LICENCE_KEYS = ("license", "license_name", "license_link")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
CACHED_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[\\/]snapshots[\\/]\w+[\\/]?$")
FOLDERS = re.compile(r"^(/|~/|[A-Za-z]:[\\/]|\\\\)(.*[\\/](?=.))?")  # of an absolute path, on any system
# A card cannot know where it will be read. `push_to_hub` puts the repository's name in its place.
CHECKPOINT_LINE = 'checkpoint = "."  # this folder, or its name on the Hub'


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
        name = os.fspath(base_model)
        licence = {}
        with suppress(OSError):
            licence = licence_in(read_metadata(Source.of(name))) if name else {}
        if "://" not in str(link := licence.pop("license_link", None)):  # a file in the base model's repository
            link = hf_hub_url(name, str(link)) if link and is_on_hub(name) else None
        return cls(public_name(name), licence=licence | ({"license_link": link} if link else {}))

    @classmethod
    def read(cls, source: Source) -> "History":
        """What the card of this adapter or checkpoint recorded, if we wrote it."""
        metadata = read_metadata(source)
        if not isinstance(metadata.get(HISTORY_KEY), dict):
            return cls.of(source.base().name)
        # The card's licence may have been filled in by hand. If it is still open, the base may be in reach by now.
        licence = licence_in(metadata) or cls.of(source.base().name).licence
        return replace(cls.of_record(metadata[HISTORY_KEY]), licence=licence)

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "History":
        fields = {key: record[key] for key in RECORDED if key in record}
        if "format" not in record:
            fields = without_field_figures(without_paths(fields)) | {"example": {}}
        return replace(cls(""), **fields)

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **{key: getattr(self, key) for key in RECORDED}}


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
    `example` is the user's data, so pass one only if they asked for it.
    """
    told = {"training": training or {}, "results": results or {}, "held_out": held_out or {}}
    told = without_paths(json.loads(json.dumps(told, default=plain)))
    history = replace(History.of(base_model), datasets=list(map(public_name, datasets)), **told)
    return save_card(Path(folder), replace(history, example=dict(example or {})), draws)


def save_card(folder: Path, history: History, draws: bool) -> Path:
    is_adapter = (folder / "adapter_config.json").exists()
    metadata = {
        "base_model": history.base_model if HUB_NAME.fullmatch(history.base_model) else None,
        "datasets": list(filter(HUB_NAME.fullmatch, history.datasets)),
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "any-to-any" if draws else "image-text-to-text",
        "tags": ["mm-models", "image-to-text", *["text-to-image"] * draws],
        **history.licence,
        HISTORY_KEY: history.record(),
    }
    base = f" based on {literal(history.base_model)}" if history.base_model else ""
    blocks = [
        f"# {'An adapter' if is_adapter else 'A model'}{base}",
        f"It answers questions about pictures{', and draws' * draws}. It was made with mm_models.",
        *sections(folder, history, draws).values(),
    ]
    text = card_text({key: value for key, value in metadata.items() if value}, blocks)
    (folder / CARD_FILE).write_text(text, encoding="utf-8", newline="")
    return folder / CARD_FILE


def public_card(folder: Path) -> str:
    """The folder's card as others may read it: without the samples, a local base model, or a row quoted unasked."""
    text = (folder / CARD_FILE).read_text(encoding="utf-8-sig", errors="replace")
    if not (metadata := read_metadata(Source.of(folder))):
        return text
    if isinstance(base := metadata.get("base_model"), str) and public_name(base) != base:  # as peft writes it
        del metadata["base_model"]
        metadata["tags"] = [tag for tag in metadata.get("tags", []) if not str(tag).startswith("base_model:")]
    replaced = {}  # sections, by their headings
    if isinstance(record := metadata.get(HISTORY_KEY), dict):
        replaced["## Samples"] = ""
        if "format" not in record:
            history = History.of_record(record)
            metadata[HISTORY_KEY] = history.record()
            written = sections(folder, history, draws=metadata.get("pipeline_tag") == "any-to-any")
            for heading in ("## Usage", "## Example", "## Measured results", "## Training settings"):
                replaced[heading] = written.get(heading, "")
    blocks = re.split(r"(?m)^(?=## )", ModelCard(text, ignore_metadata_errors=True).text)
    return card_text(metadata, [replaced.get(block.partition("\n")[0], block.strip()) for block in blocks])


def card_text(metadata: dict[str, Any], blocks: list[str]) -> str:
    # In ASCII, because PyYAML does not read back all of Unicode's line breaks as it writes them.
    head = yaml_dump(metadata, sort_keys=False, allow_unicode=False)
    return "\n\n".join(filter(None, [f"---\n{head}---", *blocks])) + "\n"


def sections(folder: Path, history: History, draws: bool) -> dict[str, str]:
    """By their headings."""
    samples = f"![The same prompts and seeds, drawn as training went on]({SAMPLES_FILE})"
    licence = "The base model's licence was not found. Look it up before you use or share this model."
    if name := history.licence.get("license_name") or history.licence.get("license"):
        licence = f"The base model's card names the licence {literal(name)}."
    contents = {
        "## Usage": usage_lines(folder, draws, history.example),
        "## Example": example_lines(history.example),
        "## Measured results": results_lines(history.results, history.held_out),
        "## Samples": [samples] if (folder / SAMPLES_FILE).is_file() else [],
        "## Training data": [f"- {literal(name)}" for name in history.datasets],
        "## Training settings": listing(history.training),
        "## Licence": [licence],
    }
    return {heading: "\n".join([heading, "", *lines]) for heading, lines in contents.items() if lines}


def usage_lines(folder: Path, draws: bool, example: Mapping[str, Any]) -> list[str]:
    """With the prompts of `example`, where it has any."""
    is_export = (folder / f"{ENTRY}.py").exists()
    needs = "It needs the `mm_models` library."
    if is_export:
        needs = "Its own code needs `torch`, `einops`, `pillow`, `transformers>=5.17` and `huggingface_hub>=1.33`."
    elif (folder / "adapter_config.json").exists():
        needs = "It needs the `mm_models` library with its `train` extra, and the base model."
    model = "model=checkpoint, trust_remote_code=True" if is_export else "model=checkpoint"
    prompt = python_string(example.get("prompt", "") if example.get("has_image") else "What is this?")
    tokens = max(64, 2 * len(str(example.get("expected", ""))))
    code = [
        *([] if is_export else ["import mm_models"]),
        "from transformers import pipeline\n",
        CHECKPOINT_LINE,
        f'describe = pipeline("image-to-text", {model})',
        f'print(describe("photo.jpg", prompt={prompt}, max_new_tokens={tokens})[0]["generated_text"])',
    ]
    if draws:
        model = model if is_export else "model=describe.model, processor=describe.processor"
        prompt = python_string(example.get("drawing_prompt") or "A pear on a wooden table")
        code += [f'\ndraw = pipeline("text-to-image", {model})', f'draw({prompt}).save("drawn.png")']
    return [needs, "", "```python", *code, "```"]


def python_string(text: object) -> str:
    """On one line, so that it cannot end the block of code."""
    return json.dumps(str(text), ensure_ascii=False) if str(text).isprintable() else repr(str(text))


def example_lines(example: Mapping[str, Any]) -> list[str]:
    titles = {"prompt": "Prompt", "expected": "Expected", "answer": "This model's answer"}
    if "prompt" not in example:
        return []
    row = "The first held-out row" if "answer" in example else "A training row"
    items = [f"- {title}: {literal(example[key])}" for key, title in titles.items() if key in example]
    return [f"{row}{', without its picture' if example.get('has_image') else ''}:", "", *items]


def results_lines(results: Mapping[str, Any], held_out: Mapping[str, Any]) -> list[str]:
    """A table of the figures "before" and "after" training. Results of any other form are listed."""
    before, after = results.get("before", {}), results.get("after")
    if not isinstance(before, Mapping) or not isinstance(after, Mapping):
        return listing(results)
    rows = [[name, before.get(name, "-"), after.get(name, "-")] for name in {**after, **before}]
    cells = [" | ".join(literal(value).replace("|", "\\|") for value in row) for row in rows]
    lines = ["| | Before training | After training |", "| --- | --- | --- |", *(f"| {row} |" for row in cells)]
    if held_out:
        return [f"On {literal(held_out.get('rows'))} held-out rows of {literal(held_out.get('source'))}:", "", *lines]
    return lines


def literal(value: Any) -> str:
    """Inline code on one line, in which nothing is read as Markdown, HTML or a link."""
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split()) or "''"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def listing(entries: Mapping[str, Any], depth: int = 0) -> list[str]:
    """A nested list."""
    lines = []
    for name, value in entries.items():
        item = f"{'  ' * depth}- {literal(name)}:"
        if isinstance(value, Mapping):
            lines += [item, *listing(value, depth + 1)]
        else:
            lines.append(f"{item} {', '.join(map(literal, value if isinstance(value, list) else [value]))}")
    return lines


def licence_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in LICENCE_KEYS if key in metadata}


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
    if cached := CACHED_SNAPSHOT.search(name):
        return f"{cached[1]}/{cached[2]}"
    return name if not name or is_on_hub(name) else Path(name.replace("\\", "/")).resolve().name


def without_paths(value: Any) -> Any:
    """JSON in which each absolute path is cut to its last part."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return FOLDERS.sub("", value) if isinstance(value, str) else value


def without_field_figures(record: dict[str, Any]) -> dict[str, Any]:
    """The figure of a single JSON field is named by the rows' key, as in "field total"."""
    return {
        name: without_field_figures(value) if isinstance(value, dict) else value
        for name, value in record.items()
        if not name.startswith("field ") or name == "field accuracy"
    }


def plain(value: Any) -> Any:
    """What JSON lacks: numbers of numpy and torch, paths, sets and the like."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return public_name(Path(value))
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
