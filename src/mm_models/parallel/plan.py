"""What tensor parallelism splits, and what it cannot."""

import json
import re
from importlib.resources import files
from typing import Any

from torch import nn

from ..core.config import MultimodalConfig
from ..core.ranks import rank_count
from ..errors import InputError, require_extra
from ..integrations.deepspeed import prepare_import, shard_count


def prepare_deepspeed() -> None:
    require_extra("deepspeed", "Running on several GPUs", "deepspeed")
    prepare_import()


def shipped_config(name: str) -> dict[str, Any]:
    return json.loads((files(__package__) / "configs" / f"{name}.json").read_bytes())


def projections(model: nn.Module) -> dict[str, str]:
    """The name of each linear layer to split, with "column" to split its outputs or "row" to split its inputs."""
    rules = shipped_config("tensor_parallel")["tensor_parallel"]["partition_config"]["layer_specs"]
    return {
        name: rule["partition_type"]
        for name, module in model.named_modules()
        for rule in rules
        if isinstance(module, nn.Linear) and re.match(rule["patterns"][0], f"{name}.weight")
    }


def check_size(config: MultimodalConfig, size: int) -> None:
    if not isinstance(size, int) or size < 1:
        raise InputError(f"The size of tensor parallelism must be a whole number of at least 1, not {size!r}.")
    text = config.get_text_config()
    if (num_kv_heads := text.num_key_value_heads) % size:
        sizes = ", ".join(str(count) for count in range(1, num_kv_heads + 1) if num_kv_heads % count == 0)
        raise InputError(
            f"Tensor parallelism of size {size} does not divide this model's {text.num_attention_heads} heads and "
            f"{num_kv_heads} key-value heads. These sizes do: {sizes}."
        )
    if rank_count() % size:
        raise InputError(
            f"Tensor parallelism of size {size} needs a multiple of {size} processes, not {rank_count()}. "
            f"Start the program with torchrun --nproc-per-node {size}."
        )


def check_unquantised(config: MultimodalConfig, requested: Any = None) -> None:
    if requested is not None or getattr(config, "quantization_config", None) is not None:
        raise InputError("Quantised weights cannot be split between ranks. Load the model without quantisation.")


def check_splittable(model: nn.Module) -> None:
    if shard_count(model) > 1:
        raise InputError("This model is sharded already. To train, give Trainer the whole model.")
    for name, adapter in getattr(model, "peft_config", {}).items():
        if adapter.peft_type != "LORA" or any(getattr(part, "lora_variant", None) for part in model.modules()):
            raise InputError(f"Tensor parallelism splits plain LoRA adapters only, and {name!r} is another kind.")
