"""Answers that mix text and pictures. Each part reads those before it, as in the authors' interleaved inference."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.text_generation import listed
from ..generation.drawing import DrawingForCausalLM, InterleavedAnswer, check_options
from ..generation.sampling import GeneratorChoice, row_generators
from ..processing.image_batch import PreparedImage, Purpose, pack_images, unpack_images
from ..processing.processor import MultimodalProcessor
from .drawing import last_sources, latent_grid


@dataclass
class Transcript:
    """One prompt and its answer so far."""

    ids: list[int]
    images: list[PreparedImage]

    def inputs(self, device: torch.device) -> dict[str, Any]:
        ids = torch.tensor([self.ids])
        tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pack_images(self.images, 1)}
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    def extend(self, inputs: Any) -> None:
        self.ids += inputs["input_ids"][0].tolist()
        self.images += unpack_images(inputs["pixel_values"], inputs["image_sizes"])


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
    min_images: int = 1,
    generator: GeneratorChoice = None,
    image_options: dict[str, Any] | None = None,
    **text_options: Any,
) -> list[InterleavedAnswer]:
    """For each prompt, the parts of an assistant message: {"type": "text", "text"} and {"type": "image", "image"}.

    Texts and pictures alternate. A picture follows each of the first `min_images` texts, and after those any text at
    whose end the model itself opens one. The tokens as which a picture is read count towards `max_new_tokens`, and
    one is begun only if all of it fits. `image_options` go to `generate_images`, and other keywords to `generate`.
    `generator` seeds the pictures; text uses torch's own seed.
    """
    check_options({"max_new_tokens": 1 if max_new_tokens is None else max_new_tokens}, {"min_images": min_images})
    ids, mask = model.drawing_prompt(input_ids, attention_mask, pixel_values, image_sizes)
    images = unpack_images(pixel_values, image_sizes)
    last_sources(images, len(ids))  # refuses, before any text is written, pictures that cannot be drawn from
    answers = []
    for row, row_generator in enumerate(row_generators(generator, len(ids))):
        own_images = [image._replace(row=0) for image in images if image.row == row]
        transcript = Transcript(ids[row, mask[row]].tolist(), own_images)
        limit = model.config.context_length
        if max_new_tokens is not None:
            limit = min(limit, len(transcript.ids) + max_new_tokens)
        drawing = (image_options or {}) | {"generator": row_generator}
        answers.append(write_and_draw(model, processor, transcript, limit, min_images, text_options, drawing))
    return answers


def write_and_draw(
    model: DrawingForCausalLM,
    processor: MultimodalProcessor[Any],
    transcript: Transcript,
    limit: int,
    min_images: int,
    text_options: dict[str, Any],
    image_options: dict[str, Any],
) -> InterleavedAnswer:
    """Continue the transcript until the answer ends or it holds `limit` tokens."""
    start, end, block = map(model.config.token_id, ("text_start_token_id", "eos_token_id", "block_start_token_id"))
    stop_tokens = [*listed(text_options.get("eos_token_id", model.generation_config.eos_token_id)), block]

    def write(count: int, **changes: Any) -> list[int]:
        options: dict[str, Any] = text_options | {"eos_token_id": stop_tokens, "max_new_tokens": count} | changes
        return model.generate(**transcript.inputs(model.device), **options)[0, len(transcript.ids) :].tolist()

    if transcript.ids[-1] == start:
        transcript.ids.pop()
    answer, drawn = InterleavedAnswer(), 0
    while (room := limit - len(transcript.ids) - 1) > 0:
        transcript.ids.append(start)
        written = write(room)
        words = [token for token in written if token not in stop_tokens]
        if text := processor.decode_answer(words):
            answer.append({"type": "text", "text": text})
        transcript.ids = [*transcript.ids, *words, end] if words else transcript.ids[:-1]
        if len(words) == room:
            break
        opens_picture = drawn < min_images or written[-1] == block
        if not opens_picture and words:  # in training, a picture's marker comes after the end of the text
            opens_picture = write(1, min_new_tokens=None) == [block]
        if not opens_picture:
            answer.finish_reason = "stop"
            break
        if len(transcript.ids) + picture_tokens(model, processor, transcript, image_options) > limit:
            break
        # The first text is about the prompt, as a thought is. A later one is what its picture should follow.
        thought_length = len(words) + 2 if words and not drawn else 0
        inputs = transcript.inputs(model.device)
        (image,) = model.generate_images(**inputs, **image_options, thought_length=thought_length).images
        answer.append({"type": "image", "image": image})
        transcript.extend(processor(image, processor.image_token, generation_mode="image", return_tensors="pt"))
        drawn += 1
    return answer


def picture_tokens(
    model: DrawingForCausalLM, processor: MultimodalProcessor[Any], transcript: Transcript, options: dict[str, Any]
) -> int:
    """What the next picture will add to the transcript: a block of latents and one of patches, with their markers."""
    limits = model.config.latent_limits
    (source,) = last_sources(transcript.images, 1)
    rows, columns = latent_grid(source, options.get("height"), options.get("width"), limits)
    size = columns * limits.stride, rows * limits.stride
    geometries = [processor.plan_image(size, purpose) for purpose in (Purpose.CONDITION, Purpose.LOOK)]
    return sum(model.model.image_token_count(geometry) + 2 for geometry in geometries)
