"""Short names for the types that most of training handles."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from ..processing.processor import MultimodalProcessor

if TYPE_CHECKING:
    from peft import PeftModel

    from ..core.causal_lm import MultimodalForCausalLM

Model: TypeAlias = "MultimodalForCausalLM | PeftModel"
Processor: TypeAlias = MultimodalProcessor[Any]  # of any family's settings
Say: TypeAlias = Callable[[str], None]
