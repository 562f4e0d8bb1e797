"""A folder that loads where mm_models is not installed: weights, processor, code and model card."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoints.adapter_names import with_our_names, with_published_names
from ..checkpoints.adapters import Adapter
from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..core.family import Family
from ..errors import InputError
from ..processing.processor import MultimodalProcessor
from .cards import History, save_card
from .entry import ENTRY, config_keys, entry_source, reference
from .families import BUILT_IN, family_of_type
from .flatten import flatten
from .folders import check_destination, replacing
from .loading import Checkpoint
from .merging import merged


def export(
    model: nn.Module,
    processor: MultimodalProcessor[Any],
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
    family, config = exportable(family_of_type(plain.config.model_type)), type(plain.config)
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


def exportable(family: Family | None) -> Family:
    if family is None or family not in BUILT_IN:
        raise InputError(
            "An export carries a copy of mm_models' code, which lacks this family. "
            "Share the folder that save_pretrained writes, with the package that registers the family."
        )
    return family


def export_for_peft(checkpoint: Checkpoint, folder: Path, overwrite: bool = False) -> Path:
    """Write an adapter under the names of the published class, for peft without mm_models."""
    check_destination(folder, overwrite)
    source = Source.of(checkpoint.name)
    if not Adapter.is_in(source):
        raise InputError(f"{checkpoint.name} is not an adapter. Leave out --format peft to export a whole model.")
    model, processor = checkpoint.skeleton(), checkpoint.processor()
    adapter = with_published_names(with_our_names(Adapter.read(source), model, model.layout), model.layout)
    with replacing(folder) as new:
        adapter.save(new)
        processor.save_pretrained(new)
        save_card(new, History.read(checkpoint.name), can_draw(model, processor))
    return folder


def can_draw(model: MultimodalForCausalLM, processor: MultimodalProcessor[Any]) -> bool:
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
