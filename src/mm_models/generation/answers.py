"""The few things that every route from a prompt to a text answer shares."""

import math
from typing import Any

from torch import Tensor, nn

from ..core.causal_lm import MultimodalForCausalLM
from ..core.text_generation import listed
from ..errors import InputError
from ..processing.messages import as_list
from ..processing.processor import MultimodalProcessor
from .structured import JsonConstraint

CAPTION_PROMPT = "Describe this image."
ANSWER_TOKENS = 512
RANDOM_OPTIONS = {"temperature", "top_p", "top_k", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}
FLOAT_OPTIONS = {"temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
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
    raise InputError(f"{type(wrapped).__name__} is not a full model of mm_models. Load it with mm_models.load.")


def read_options(given: dict[str, Any]) -> dict[str, Any]:
    """As every route reads them: checked, without those that are None, and with `do_sample` if others imply it."""
    options = {name: value for name, value in given.items() if value is not None}
    for name, low, high in (("max_new_tokens", 1, 2**63), ("seed", -(2**63), 2**64)):
        if name in options and not (isinstance(options[name], int) and low <= options[name] < high):
            raise InputError(f"{name} must be a whole number from {low} to {high - 1}, not {options[name]!r}.")
    for name in options.keys() & FLOAT_OPTIONS:
        if not (isinstance(options[name], int | float) and math.isfinite(options[name])):
            raise InputError(f"{name} must be a finite number, not {options[name]!r}.")
        options[name] = float(options[name])  # transformers refuses an int
    if not all(isinstance(stop, str) and stop for stop in as_list(options.get("stop_strings"))):
        raise InputError("stop_strings must be strings that are not empty.")
    if not 0 < options.get("top_p", 1) <= 1:  # transformers would ignore more than 1
        raise InputError(f"top_p must be above 0 and at most 1, not {options['top_p']}.")
    if options.get("temperature") == 0 or options.get("do_sample") is False:
        return {name: options[name] for name in options.keys() - RANDOM_OPTIONS} | {"do_sample": False}
    if options.keys() & RANDOM_OPTIONS:
        options["do_sample"] = True  # or a greedy checkpoint would ignore them
    return options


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
