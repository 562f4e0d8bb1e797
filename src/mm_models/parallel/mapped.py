"""Loading without copying. Until something casts them, weights are pages of their files, which all ranks share."""

import copy
from typing import Any

import torch

from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..core.config import MultimodalConfig
from ..hub.families import family_of
from ..hub.loading import Checkpoint


def read_config(source: Source) -> MultimodalConfig:
    config_class, base = model_class(source).config_class, source.base()
    return config_class.from_pretrained(base.name, **base.options, **config_class.read_checkpoint(base))


def model_class(source: Source) -> type[MultimodalForCausalLM]:
    return (family_of(source) or Checkpoint.find(source.name).family).model  # `find` explains an unknown checkpoint


def load_mapped(
    source: Source, config: MultimodalConfig, keywords: dict[str, Any]
) -> tuple[MultimodalForCausalLM, torch.dtype]:
    """The model in the precision of its files, and the precision that `from_pretrained` would have given it."""
    wanted = config.dtype if keywords.get("dtype") in (None, "auto") else keywords["dtype"]
    wanted = getattr(torch, wanted) if isinstance(wanted, str) else wanted
    config = copy.deepcopy(config)
    config.dtype = None  # or "auto" would believe the config rather than the files
    dtype = mappable_dtype(source.base(), wanted) or "auto"
    model = model_class(source).from_pretrained(source.name, **(keywords | {"config": config, "dtype": dtype}))
    return model, wanted or model.dtype


def mappable_dtype(source: Source, wanted: torch.dtype | None) -> torch.dtype | None:
    """What most weights are stored in, unless that would round the others. None if there are no safetensors files."""
    if not (stored := source.stored_dtypes()):
        return None
    return wanted if wanted and len(stored) > 1 and wanted.itemsize > stored[0].itemsize else stored[0]
