"""The features of frozen towers, computed once and kept on disk."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from ..core.config import MultimodalConfig
from ..core.model import MultimodalModel
from ..evaluation.predictions import digest, is_partitioned
from ..integrations.torch import times_written
from ..processing.image_batch import Encode, PreparedImage, Purpose

FORMAT = 1  # raise it whenever a family's `compute_image_features` changes its results
VALUES_SAMPLED = 8


def cache_features(model: nn.Module, folder: str | os.PathLike[str] | None) -> None:
    """From now on, keep what the model's frozen vision tower and autoencoder compute on disk.

    Args:
        model: A model, with or without an adapter. A tower that trains or has an adapter is always run.
        folder: Processes may share it, and it may be deleted at any time. None ends the caching.

    Example:
        ```python
        mm_models.cache_features(model, "features")
        ```
    """
    base = next((module for module in model.modules() if isinstance(module, MultimodalModel)), None)
    if base is None:
        raise TypeError(f"cache_features needs a model of mm_models, not {type(model).__name__}.")
    base.feature_store = None if folder is None else FeatureStore(base, Path(folder).absolute())


class FeatureStore:
    def __init__(self, model: MultimodalModel, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.model = model
        self.folder = folder
        self.config = config_text(model.config)
        # Features are large, and checkpoints need room too. Those of earlier runs count toward their half.
        stored = sum(file.stat().st_size for file in folder.glob("*/*.safetensors"))
        self.reserve = (shutil.disk_usage(folder).free + stored) // 2
        # For each tower: a fingerprint of its weights, and their hash.
        self.digests: dict[str, tuple[list[object], str]] = {}

    def __call__(self, images: Sequence[PreparedImage], encode: Encode) -> list[Tensor]:
        towers = [self.tower_of(image) for image in images]
        weights = {tower: self.weights_digest(tower) for tower in set(towers)}
        paths = [self.path(image, weights[tower]) for image, tower in zip(images, towers, strict=True)]
        live = [image for image, path in zip(images, paths, strict=True) if path is None]
        computed = iter(encode(live) if live else [])
        return [
            next(computed) if path is None else self.kept(image, path, encode)
            for image, path in zip(images, paths, strict=True)
        ]

    def tower_of(self, image: PreparedImage) -> str:
        looks = image.geometry.purpose == Purpose.LOOK and hasattr(self.model, "vision_model")
        return "vision_model" if looks else "autoencoder"

    def weights_digest(self, name: str) -> str | None:
        """None if the tower's results cannot be kept. Hashing is slow, so it is repeated only after a change."""
        tower = getattr(self.model, name, None)
        if tower is None or not is_frozen(tower):
            self.digests.pop(name, None)
            return None
        seen = fingerprint(tower)
        if name not in self.digests or self.digests[name][0] != seen:
            self.digests[name] = seen, digest(self.config, *tower.state_dict().values())
        return self.digests[name][1]

    def path(self, image: PreparedImage, weights: str | None) -> Path | None:
        """Prepared pixels stand for both the picture and its preprocessing."""
        if weights is None or image.pixels.requires_grad:
            return None
        device = image.pixels.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        key = digest(FORMAT, weights, device, autocast, self.model.backend, image.geometry, image.pixels)
        return self.folder / key[:2] / f"{key}.safetensors"

    def kept(self, image: PreparedImage, path: Path, encode: Encode) -> Tensor:
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())["features"].to(image.pixels.device)
        # Alone, because rounding depends on the batch, and a resumed run must find the very same values.
        with torch.no_grad():
            features = encode([image])[0].contiguous()
        self.write(features, path)
        return features

    def write(self, features: Tensor, path: Path) -> None:
        """The file appears whole or not at all. If it cannot be written, the features are computed again."""
        draft = path.with_name(f"{uuid.uuid4().hex}.part")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free > self.reserve:
                draft.write_bytes(save({"features": features.cpu()}))
                draft.replace(path)


def config_text(config: MultimodalConfig) -> str:
    """Without the keys that trainers rewrite and no tower reads."""
    keys = json.loads(config.to_json_string())
    return json.dumps({key: value for key, value in keys.items() if not key.endswith(("use_cache", "_token_id"))})


def is_frozen(tower: nn.Module) -> bool:
    """Whether nothing in it trains or adapts, and all its weights are here: neither offloaded nor partitioned."""
    adapted = any(hasattr(module, "adapter_layer_names") for module in tower.modules())
    return not adapted and not any(
        weight.requires_grad or weight.is_meta or is_partitioned(weight) for weight in tower.parameters()
    )


def fingerprint(tower: nn.Module) -> list[object]:
    """A cheap sign of changed weights. Writes through `.data`, as when LoRA is merged, show only in the values."""
    tensors = [*tower.parameters(), *tower.buffers()]
    versions = [(t.data_ptr(), t.dtype, times_written(t)) for t in tensors]
    return [versions, sampled_digest(tensors)]


def sampled_digest(tensors: Iterable[Tensor]) -> str:
    samples = [t.detach().flatten()[:: max(1, t.numel() // VALUES_SAMPLED)] for t in tensors]
    return digest(torch.cat([sample.to(samples[0].device, torch.float32) for sample in samples]) if samples else None)
