"""What the commands need for `--tensor-parallel`."""

from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..hub.loading import Checkpoint, best_device
from .mapped import load_mapped
from .sharding import tensor_parallel


def sharded_model(
    checkpoint: Checkpoint,
    size: int,
    device: str | None,
    dtype: str | None,
    bits: int | None,
    draws: bool,
    compile: bool,
) -> MultimodalForCausalLM:
    """`Checkpoint.inference_model`, split between `size` ranks if that is more than one."""
    if size == 1:
        return checkpoint.inference_model(device, dtype, bits, draws)
    if device or bits or compile:
        raise InputError("--tensor-parallel cannot be combined with --device, --bits or --compile.")
    config = checkpoint.needed_config(draws)
    precision = dtype or checkpoint.best_dtype(config, best_device(), None)
    return tensor_parallel(checkpoint.name, size, config=config, dtype=precision)


def model_to_shard(checkpoint: Checkpoint, dtype: str | None, draws: bool) -> MultimodalForCausalLM:
    """A model that stays on the host until `Trainer` shards it. Without a `dtype`, its files are only mapped."""
    config = checkpoint.needed_config(draws)
    if dtype:
        return checkpoint.family.model.from_pretrained(checkpoint.name, config=config, dtype=dtype)
    return load_mapped(Source.of(checkpoint.name), config, {})[0]
