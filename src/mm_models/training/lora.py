"""Which modules make up each part of a model, for LoRA and for freezing."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError, cannot_draw, require_extra
from ..hub.estimate import RANK
from ..integrations.peft import peft

if TYPE_CHECKING:
    from peft import LoraConfig

SHARED_PARTS = {"language": "model.language_model", "vision": "model.vision_model", "connector": "model.connector"}
PARTS = (*SHARED_PARTS, "drawing")


def part_of(model: MultimodalForCausalLM, name: str) -> str | None:
    """The part that a module or parameter belongs to. Autoencoders belong to none."""
    if any(re.match(rf"{pattern}(\.|$)", name) for pattern in model.drawing_modules):
        return "drawing"
    if re.match(r"lm_head(\.|$)", name):
        return "language"
    return next((part for part, root in SHARED_PARTS.items() if f"{name}.".startswith(f"{root}.")), None)


def present_parts(model: MultimodalForCausalLM) -> list[str]:
    present = {part_of(model, name) for name, _ in model.named_parameters()}
    return [part for part in PARTS if part in present]


def chosen_parts(model: MultimodalForCausalLM, parts: str | Iterable[str]) -> set[str]:
    chosen = {parts} if isinstance(parts, str) else set(parts)
    if not chosen or chosen - set(PARTS):
        raise InputError(f"Choose parts from {', '.join(PARTS)}, not {sorted(chosen - set(PARTS))}.")
    present = set(present_parts(model))
    if "drawing" in chosen - present:
        raise cannot_draw(type(model).__name__)
    if absent := sorted(chosen - present):
        raise InputError(f"{type(model).__name__} has no {absent[0]} part.")
    return chosen


def default_parts(model: MultimodalForCausalLM) -> list[str]:
    """The decoder, with the weights that only drawing uses. TRL refuses an adapted text head, so that is no default."""
    present = {part_of(model, name) for name, _ in model.named_parameters() if not name.startswith("lm_head.")}
    return [part for part in ("language", "drawing") if part in present]


def lora_config(model: MultimodalForCausalLM, parts: str | Iterable[str] | None = None, **options: Any) -> "LoraConfig":
    """Choose the linear layers of some parts of a model for LoRA.

    Args:
        model: The model to adapt.
        parts: Any of "language", "vision", "connector" and "drawing". By default the first and the last.
        **options: Other arguments of `LoraConfig`. The rank `r` is 16, and `lora_alpha` twice the rank.

    Returns:
        peft's `LoraConfig`.

    Example:
        ```python
        model = get_peft_model(model, mm_models.lora_config(model, ["language", "connector"], r=8))
        ```
    """
    require_extra("train", "LoRA", "peft")
    chosen = chosen_parts(model, default_parts(model) if parts is None else parts)
    pattern = pattern_of({n: adaptable(n, module, part_of(model, n), chosen) for n, module in model.named_modules()})
    rank = options.get("r", RANK)
    return peft().LoraConfig(
        **({"r": rank, "lora_alpha": 2 * rank, "task_type": "CAUSAL_LM", "target_modules": pattern} | options)
    )


def pattern_of(is_target: dict[str, bool]) -> str:
    """A regular expression for exactly the targets. It leaves out layer numbers wherever all layers are alike."""
    general = {name: re.sub(r"(?<=\.)\d+\b", r"\\d+", re.escape(name)) for name in is_target}
    too_wide = {general[name] for name, wanted in is_target.items() if not wanted}
    targets = (name for name, wanted in is_target.items() if wanted)
    return "|".join(sorted({re.escape(name) if general[name] in too_wide else general[name] for name in targets}))


def adaptable(name: str, module: nn.Module, part: str | None, chosen: set[str]) -> bool:
    if part not in chosen or name.endswith(".router"):  # moving a router would reassign tokens, not refine them
        return False
    if part == "drawing":
        return isinstance(module, nn.Linear | nn.Embedding)
    return isinstance(module, nn.Linear) and name != "lm_head"


def train_only(model: MultimodalForCausalLM, parts: str | Iterable[str]) -> None:
    """For full fine-tuning: freeze all of a model but some parts.

    Args:
        model: The model, which is changed in place.
        parts: Any of "language", "vision", "connector" and "drawing".

    Example:
        ```python
        mm_models.train_only(model, "connector")
        ```
    """
    chosen = chosen_parts(model, parts)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(part_of(model, name) in chosen)
