"""What a model must know once DeepSpeed has split its decoder's projections between ranks."""

from torch import Tensor, nn

from ..errors import InputError
from ..integrations.deepspeed import shard_count


def state_to_save(model: nn.Module, gathered: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
    """The `state_dict` for `save_pretrained`. What DeepSpeed gathers from the shards lacks the buffers."""
    if shard_count(model) == 1:
        return gathered
    if gathered is None:
        raise InputError("This rank holds only a shard of the model. After training, save with trainer.save_model().")
    buffers = dict(model.named_buffers())
    return {name: tensor.cpu() for name, tensor in model.state_dict().items() if name in buffers} | gathered


def check_adapters_kept(model: nn.Module) -> None:
    """Unless `deepspeed_config` has prepared them, DeepSpeed drops the adapters of what it shards, without a word."""
    if hasattr(model, "peft_config") and not hasattr(model.model, "shards_adapters") and shard_count(model) > 1:
        raise InputError(
            "Tensor parallelism has dropped the adapters. Add them first, and then pass "
            "deepspeed=mm_models.deepspeed_config(model, tensor_parallel=...) to TrainingArguments."
        )
