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


def generate_options(
    model: MultimodalForCausalLM, processor: MultimodalProcessor[Any], prompts: Tensor, options: dict[str, Any]
) -> dict[str, Any]:
    """A user's options as `generate` takes them. Unless a length is asked for, a whole answer is allowed."""
    options = dict(options)
    if "stop_strings" in options:
        options.setdefault("tokenizer", processor.tokenizer)
    if constraints := json_constraints(model, processor, options):
        options["logits_processor"] = [*(options.get("logits_processor") or []), *constraints]
    options.pop("json_schema", None)
    if options.keys() & {"max_new_tokens", "max_length", "generation_config"} or model.generation_config.max_new_tokens:
        return options
    room = model.config.get_text_config().max_position_embeddings - prompts.shape[1]
    return options | {"max_new_tokens": max(1, min(ANSWER_TOKENS, room))}


def json_constraints(
    model: MultimodalForCausalLM, processor: MultimodalProcessor[Any], options: dict[str, Any]
) -> list[JsonConstraint]:
    if (schema := options.get("json_schema")) is None:
        return []
    if options.get("stop_strings") or options.get("min_new_tokens") or options.get("num_beams", 1) > 1:
        raise InputError("json_schema decides where an answer ends. Leave out stop_strings, min_new_tokens and beams.")
    stop_tokens = listed(options.get("eos_token_id", model.generation_config.eos_token_id))
    classes = model.config.get_text_config().vocab_size
    return [JsonConstraint(schema, processor.tokenizer.backend_tokenizer, classes, stop_tokens)]


def decode_answers(processor: MultimodalProcessor[Any], prompts: Tensor, sequences: Tensor) -> list[str]:
    return [processor.decode_answer(answer).strip() for answer in sequences[:, prompts.shape[1] :].tolist()]
