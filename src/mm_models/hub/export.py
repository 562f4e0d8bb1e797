"""A folder that loads where mm_models is not installed: weights, processor, code and model card."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from .cards import History, save_card
from .entry import ENTRY, config_keys, entry_source, reference
from .families import BY_MODEL_TYPE
from .flatten import flatten
from .folders import check_destination, replacing
from .merging import merged


def export(
    model: nn.Module,
    processor: Any,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    card_from: str | os.PathLike[str] | None = None,
) -> Path:
    """Write a folder for `from_pretrained(folder, trust_remote_code=True)`. An adapter is merged; `model` is unchanged.

    An earlier export in `folder` is replaced, and anything else only with `overwrite`. `card_from` is the adapter or
    checkpoint whose card recorded how these weights were trained.
    """
    folder = Path(folder).expanduser()
    check_destination(folder, overwrite)
    plain = merged(model)
    family, config = BY_MODEL_TYPE[plain.config.model_type], type(plain.config)
    if not isinstance(processor, family.processor):
        raise TypeError(f"{type(plain).__name__} needs {family.processor.__name__}, not {type(processor).__name__}.")
    history = History.of(plain.name_or_path) if card_from is None else History.read(card_from)
    draws = can_draw(plain, processor)
    processor = copy.copy(processor)
    processor.files = processor.files.naming(reference(family.processor))
    with replacing(folder) as new:
        plain.save_pretrained(new)
        processor.save_pretrained(new)
        add_keys(new / "config.json", config_keys(family, config, draws))
        for file, text in flatten(ENTRY, entry_source(family, config, draws)).items():
            (new / file).write_text(text, encoding="utf-8")
        save_card(new, history, draws)
    return folder


def can_draw(model: Any, processor: Any) -> bool:
    """A family that draws may have been published or loaded without the weights for it."""
    if not processor.can_draw:
        return False
    try:
        model.require_autoencoder(decoding=True)
    except ValueError:
        return False
    return True


def add_keys(file: Path, keys: dict[str, Any]) -> None:
    file.write_text(json.dumps(json.loads(file.read_bytes()) | keys, indent=2) + "\n", encoding="utf-8")
