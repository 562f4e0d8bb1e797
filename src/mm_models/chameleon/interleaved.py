"""Answers in which the model itself decides when to write and when to draw."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList

from ..core.text_generation import listed
from ..generation.drawing import DrawingForCausalLM, InterleavedAnswer
from ..generation.sampling import GeneratorChoice, row_generators
from ..integrations.transformers_generation import CACHE_NAME
from ..processing.processor import MultimodalProcessor


@torch.no_grad()
def generate_interleaved(
    model: DrawingForCausalLM,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    pixel_values: Tensor | None = None,
    image_sizes: Tensor | None = None,
    *,
    processor: MultimodalProcessor[Any],
    max_new_tokens: int | None = None,
    generator: GeneratorChoice = None,
    image_options: dict[str, Any] | None = None,
    **text_options: Any,
) -> list[InterleavedAnswer]:
    """For each prompt, the parts of an assistant message: {"type": "text", "text"} and {"type": "image", "image"}.

    A picture's tokens count towards `max_new_tokens`, and one is begun only if all of it fits. `image_options` go to
    `generate_images`, and other keywords to `generate`. `generator` seeds the pictures; text uses torch's own seed.
    """
    ids, mask = model.drawing_prompt(input_ids, attention_mask, pixel_values, image_sizes)
    ids = model.model.with_codes(ids, pixel_values, image_sizes)
    shared = {"do_sample": text_options["do_sample"]} if "do_sample" in text_options else {}
    answers = []
    for row, keep, row_generator in zip(ids, mask, row_generators(generator, len(ids)), strict=True):
        limit = model.config.context_length
        if max_new_tokens is not None:
            limit = min(limit, int(keep.sum()) + max_new_tokens)
        drawing = shared | (image_options or {}) | {"generator": row_generator}
        answers.append(write_and_draw(model, processor, row[keep][None], limit, text_options, drawing))
    return answers


def write_and_draw(
    model: DrawingForCausalLM,
    processor: MultimodalProcessor[Any],
    sequence: Tensor,
    limit: int,
    text_options: dict[str, Any],
    image_options: dict[str, Any],
) -> InterleavedAnswer:
    """Continue one sequence (1, length) until it ends or holds `limit` tokens."""
    boi, eoi = map(model.config.token_id, ("boi_token_id", "eoi_token_id"))
    stop_tokens = listed(text_options.get("eos_token_id", model.generation_config.eos_token_id))
    last_start = limit - (model.grid_side**2 + 2)
    text_only = model.text_bias().to(sequence.device)
    text_or_image = text_only.index_fill(0, sequence.new_tensor([boi]), 0)

    def constrain(ids: Tensor, scores: Tensor) -> Tensor:
        return scores + (text_or_image if ids.shape[1] <= last_start else text_only)

    processors = LogitsProcessorList([constrain, *text_options.get("logits_processor", [])])
    options = text_options | {"logits_processor": processors, "eos_token_id": [*stop_tokens, boi]}
    if options.get("use_cache", True):
        options[CACHE_NAME] = DynamicCache()  # kept from text to text
    answer = InterleavedAnswer()
    while (start := sequence.shape[1]) < limit:
        mask = torch.ones_like(sequence)
        sequence = model.generate_freely(sequence, attention_mask=mask, max_new_tokens=limit - start, **options)
        words = [token for token in sequence[0, start:].tolist() if token not in (boi, *stop_tokens)]
        if words:
            answer.append({"type": "text", "text": processor.decode(words)})
        if (last := int(sequence[0, -1])) != boi:
            answer.finish_reason = "stop" if last in stop_tokens or sequence.shape[1] < limit else "length"
            break
        drawn = model.generate_images(sequence, **image_options)
        answer.append({"type": "image", "image": drawn.images[0]})
        assert drawn.tokens is not None
        codes = model.model.code_token_ids[drawn.tokens.flatten(1).cpu()].to(sequence.device)
        sequence = torch.cat([sequence, codes, sequence.new_tensor([[eoi]])], dim=1)
    return answer
