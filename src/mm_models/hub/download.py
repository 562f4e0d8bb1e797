"""The size of a checkpoint's weights, and how much of them is still to be fetched."""

import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, model_info

from ..checkpoints.source import Source
from ..integrations.huggingface_hub import explaining_download


class Download(NamedTuple):
    """In bytes."""

    total: int
    missing: int

    @classmethod
    def of(cls, name: str) -> "Download":
        """For an adapter, that of the checkpoint under it."""
        source = Source.of(name).base()
        paths = {file: source.on_disk(file) for file in weight_files(source)}
        present, missing = sum(path.stat().st_size for path in paths.values() if path), 0
        if source.hub_files is not None and not all(paths.values()):
            with explaining_download(source.name):
                listed = model_info(source.name, files_metadata=True).siblings or []
            missing = sum(file.size or 0 for file in listed if file.rfilename in paths and not paths[file.rfilename])
        return cls(present + missing, missing)


def weight_files(source: Source) -> list[str]:
    """Repositories often hold the same weights in several formats, of which one is loaded."""
    if files := source.weight_files():
        return files
    if index := source.json("pytorch_model.bin.index.json"):
        return sorted(set(index["weight_map"].values()))
    if source.has("pytorch_model.bin"):
        return ["pytorch_model.bin"]
    names = source.hub_files or [path.name for path in source.required_path("config.json").parent.iterdir()]
    return sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)


def free_in_the_cache() -> int:
    cache = Path(constants.HF_HUB_CACHE)
    return shutil.disk_usage(next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())).free
