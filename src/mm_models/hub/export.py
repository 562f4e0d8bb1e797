"""A folder that loads where mm_models is not installed: weights, processor, code and model card."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import nn

from ..checkpoints.adapter_names import with_our_names, with_published_names
from ..checkpoints.adapters import Adapter
from ..checkpoints.quantized_formats import StoredFormat
from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..generation.answers import unwrapped
from ..integrations.deepspeed import import_only_when_used
from ..processing.processor import MultimodalProcessor
from .cards import History, save_card
from .families import BUILT_IN, Family
from .loading import Checkpoint, can_draw
from .push import MANIFEST, check_push_options, public_config, push_to_hub
from .remote_code import ENTRY, config_keys, entry_source, flatten, reference


def export(
    model: nn.Module,
    processor: MultimodalProcessor[Any],
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    card_from: str | os.PathLike[str] | None = None,
) -> Path:
    """Write a folder that transformers alone loads, with `trust_remote_code=True`.

    Args:
        model: A loaded model. Its adapters are merged in the export, and it stays as it is.
        processor: Its processor.
        folder: A new or empty folder, or an earlier export, which is replaced.
        overwrite: Also replace a folder that holds other files, and delete those.
        card_from: The adapter or checkpoint whose model card recorded how these weights were trained.

    Returns:
        The folder.

    Example:
        ```python
        mm_models.export(*mm_models.load("my-adapter"), "my-model", card_from="my-adapter")
        ```
    """
    folder = Path(folder).expanduser()
    check_destination(folder, overwrite)
    family = exportable(Checkpoint.find((model, processor)).family)
    plain = merged(model)
    history = History.of(plain.name_or_path) if card_from is None else History.read(Source.of(card_from))
    write_model(plain, processor, family, history, folder)
    return folder


def export_checkpoint(
    model: str,
    folder: Path,
    revision: str | None = None,
    format: Literal["model", "peft"] = "model",
    *,
    overwrite: bool = False,
    push: str | None = None,
    private: bool | None = None,
) -> str | None:
    """Export from files, on the CPU and in their precision. Returns the address of the repository `push`."""
    check_destination(folder, overwrite)
    check_push_options(push, private)
    checkpoint = Checkpoint.find(model, revision)
    for source in (checkpoint.source, checkpoint.source.base()):
        if source.folder.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"The export would delete {source.name}, which it is made from. Choose another folder.")
    if format == "peft":
        write_adapter(checkpoint, folder)
    else:
        family = exportable(checkpoint.family)
        processor = checkpoint.processor()
        dtype = next(iter(checkpoint.source.base().stored_dtypes()), "auto")
        loaded = checkpoint.from_pretrained(config=checkpoint.config(dtype=None), dtype=dtype)
        if checkpoint.is_adapter and StoredFormat.of(loaded.config):
            loaded.dequantize()
        write_model(merged(loaded, reuse_weights=True), processor, family, History.read(checkpoint.source), folder)
    return None if push is None else push_to_hub(folder, push, private=private)


def exportable(family: Family) -> Family:
    if family not in BUILT_IN:
        raise InputError(
            "An export carries a copy of mm_models' code, which lacks this family. "
            "Share the folder that save_pretrained writes, with the package that registers the family."
        )
    return family


def write_model(
    model: MultimodalForCausalLM, processor: MultimodalProcessor[Any], family: Family, history: History, folder: Path
) -> None:
    draws = can_draw(model)
    processor = copy.copy(processor)
    processor.files = processor.files.naming(reference(family.processor))
    with replacing(folder) as new, import_only_when_used():
        model.save_pretrained(new)
        processor.save_pretrained(new)
        config = json.loads((new / "config.json").read_bytes()) | config_keys(family, type(model.config), draws)
        (new / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        for file, text in flatten(ENTRY, entry_source(family, type(model.config), draws)).items():
            (new / file).write_text(text, encoding="utf-8")
        save_card(new, history, draws)


def write_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    """Under the names of the published class, for peft without mm_models."""
    if not Adapter.is_in(checkpoint.source):
        raise InputError(f'{checkpoint.name} is not an adapter. Leave out `format="peft"` to export a whole model.')
    model = checkpoint.skeleton()
    ours = with_our_names(Adapter.read(checkpoint.source), model, model.layout)
    with replacing(folder) as new:
        with_published_names(ours, model.layout).save(new)
        checkpoint.processor().save_pretrained(new)
        save_card(new, History.read(checkpoint.source), can_draw(model))


def check_destination(folder: Path, overwrite: bool) -> None:
    """Without `overwrite`, a folder must be new, empty, or an export to which nothing was added."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Export to a folder.")
    if Path.cwd().is_relative_to(folder.resolve()) or folder.resolve().is_mount():
        raise InputError(f"An export replaces its folder, and {folder.resolve()} is in use. Name a folder inside it.")
    ours = Source.of(folder).json(MANIFEST).get("files", [])
    if not overwrite and (others := sorted(path.name for path in folder.iterdir() if path.name not in ours)):
        raise FileExistsError(
            f"{folder} holds {others[0]}, which no export wrote. Choose another folder, "
            "or delete all that is in it with `overwrite=True`."
        )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill. If the block ends well, it loses its local paths and takes the place of `folder`."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so on its file system, where renaming is atomic.
    with TemporaryDirectory(prefix=f".{folder.name}-unfinished-", dir=folder.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        yield new
        for config in new.glob("*config.json"):
            config.write_bytes(public_config(config))
        written = sorted([MANIFEST, *(path.name for path in new.iterdir())])
        (new / MANIFEST).write_text(json.dumps({"files": written}, indent=2) + "\n", encoding="utf-8")
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def merged(wrapped: nn.Module, reuse_weights: bool = False) -> MultimodalForCausalLM:
    """The plain model inside peft's, torch's or accelerate's wrappers, with its active adapters merged.

    Only adapted layers are copied, to the CPU. With `reuse_weights` not even they are, which spoils `wrapped`.
    """
    model = unwrapped(wrapped)
    if any(config.is_prompt_learning for config in getattr(wrapped, "peft_config", {}).values()):
        raise InputError("A learned prompt changes no weights, so it cannot be merged. Share the adapter itself.")
    if not (layers := dict(adapted_layers(model))):
        return model
    if getattr(model, "is_quantized", False) or any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(
            "An adapter cannot be merged exactly into quantised or offloaded weights. "
            "Save the adapter, and run `mm-models export` on its folder."
        )
    prefixes = tuple(f"{name}." for name in layers)
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefixes)}
    for name, layer in layers.items():
        weights |= merged_layer(layer if reuse_weights else copy.deepcopy(layer).cpu()).state_dict(prefix=f"{name}.")
    with torch.device("meta"):
        plain = type(model)(copy.deepcopy(model.config))
    plain.load_state_dict(weights, assign=True)
    plain.generation_config = copy.deepcopy(model.generation_config)
    return plain


def adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that peft has put in the place of ours."""
    for name, child in module.named_children():
        if hasattr(child, "adapter_layer_names"):
            yield prefix + name, child
        else:
            yield from adapted_layers(child, f"{prefix}{name}.")


def merged_layer(layer: Any) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):  # a module that was trained whole, or some of its rows
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    layer.merge(safe_merge=True)  # which refuses weights that are not finite
    return layer.get_base_layer()
