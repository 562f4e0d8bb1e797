"""The few things that every route from a prompt to a text answer shares."""

from typing import Any

from torch import Tensor

CAPTION_PROMPT = "Describe this image."
ANSWER_TOKENS = 512
# The keywords with which `apply_chat_template` returns what `generate` takes.
MODEL_INPUTS: dict[str, Any] = {
    "add_generation_prompt": True,
    "tokenize": True,
    "return_dict": True,
    "return_tensors": "pt",
}


def with_answer_limit(model: Any, prompts: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Unless a length is asked for, allow a whole answer instead of transformers' 20 tokens."""
    if options.keys() & {"max_new_tokens", "max_length", "generation_config"} or model.generation_config.max_new_tokens:
        return options
    room = model.config.get_text_config().max_position_embeddings - prompts.shape[1]
    return options | {"max_new_tokens": max(1, min(ANSWER_TOKENS, room))}


def decode_answers(processor: Any, prompts: Tensor, sequences: Tensor) -> list[str]:
    return [processor.decode_answer(answer).strip() for answer in sequences[:, prompts.shape[1] :].tolist()]
