"""bitsandbytes."""

from transformers import (
    PreTrainedModel,
)


def keep_4bit_weights_as_loaded(model: PreTrainedModel) -> None:
    """On some CPUs bitsandbytes repacks weights at their first use, and fails on widths such as SigLIP's 4304."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
