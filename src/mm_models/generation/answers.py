"""The few things that every route from a prompt to a text answer shares."""

from typing import Any

from torch import Tensor, nn

from ..core.causal_lm import MultimodalForCausalLM
from ..core.text_generation import listed
from ..errors import InputError
from ..processing.processor import MultimodalProcessor
from .structured import JsonConstraint

CAPTION_PROMPT = "Describe this image."
ANSWER_TOKENS = 512
# The keywords with which `apply_chat_template` returns what `generate` takes.
MODEL_INPUTS: dict[str, Any] = {
    "add_generation_prompt": True,
    "tokenize": True,
    "return_dict": True,
    "return_tensors": "pt",
}


def unwrapped(wrapped: nn.Module) -> MultimodalForCausalLM:
    """The model inside peft's, torch's or accelerate's wrappers."""
    for module in wrapped.modules():
        if isinstance(module, MultimodalForCausalLM):
            return module
    raise TypeError(f"{type(wrapped).__name__} is not a full model of mm_models. Load it with AutoModelForCausalLM.")


def json_constraints(
    model: MultimodalForCausalLM, processor: MultimodalProcessor[Any], options: dict[str, Any]
) -> list[JsonConstraint]:
    if (schema := options.get("json_schema")) is None:
        return []
    if options.get("stop_strings") or options.get("min_new_tokens") or options.get("num_beams", 1) > 1:
        raise InputError("json_schema decides where an answer ends. Leave out stop_strings, min_new_tokens and beams.")
    stop_tokens = listed(options.get("eos_token_id", model.generation_config.eos_token_id))
    vocab_size = model.config.get_text_config().vocab_size
    return [JsonConstraint(schema, processor.tokenizer.backend_tokenizer, vocab_size, stop_tokens)]


def decode_answers(processor: MultimodalProcessor[Any], prompts: Tensor, sequences: Tensor) -> list[str]:
    return [processor.decode_answer(answer).strip() for answer in sequences[:, prompts.shape[1] :].tolist()]
