"""A model that reads as the judge of drawings, and the best of several drawings by its verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from ..processing.messages import read_conversation, user_message
from ..processing.processor import MultimodalProcessor
from .answers import MODEL_INPUTS
from .drawing import DrawingOutput, DrawingSteps, steps_of

QUESTION = 'Does the picture show this: "{prompt}"? Answer yes or no.'
EDIT_QUESTION = 'Is the last picture the result of this edit: "{prompt}"? Answer yes or no.'
YES, NO = ("yes", "Yes", "YES"), ("no", "No", "NO")
WHOLE_CONVERSATION: dict[str, Any] = MODEL_INPUTS | {"add_generation_prompt": False, "padding_side": "left"}

Messages = list[dict[str, Any]]


class Question(NamedTuple):
    """What the judge is asked about the pictures that one prompt gave."""

    text: str
    sources: list[Image.Image]  # of an edit. They are shown before its result

    @classmethod
    def of(cls, messages: Messages) -> Self:
        conversation = read_conversation(messages)
        latest = next((message.images for message in reversed(conversation) if message.images), [])
        prompt = " ".join(text.strip() for text in conversation[-1].texts)
        return cls((EDIT_QUESTION if latest else QUESTION).format(prompt=prompt), [part.picture() for part in latest])

    def about(self, picture: Image.Image) -> dict[str, Any]:
        return user_message(self.text, [*self.sources, picture])

    def check(self, processor: MultimodalProcessor[Any]) -> None:
        """Raises if it is too long or has too many pictures. It needs no weights."""
        judge_inputs(processor, [self.about(Image.new("RGB", (64, 64)))])


def judge_inputs(processor: MultimodalProcessor[Any], questions: Messages, answer: str = YES[0]) -> Any:
    conversations = [[question, {"role": "assistant", "content": answer}] for question in questions]
    return processor.apply_chat_template(conversations, **WHOLE_CONVERSATION)


def verdict_tokens(processor: MultimodalProcessor[Any]) -> tuple[list[int], list[int], int]:
    """The tokens at which a yes and a no part, and how far from the end of a "yes" conversation that is."""
    rows = {word: judge_inputs(processor, [user_message("?")], word)["input_ids"][0].tolist() for word in (*YES, *NO)}
    plain_yes, plain_no = rows[YES[0]], rows[NO[0]]
    fork = next(index for index, (one, other) in enumerate(zip(plain_yes, plain_no, strict=False)) if one != other)
    tokens = {word: row[fork] for word, row in rows.items() if row[:fork] == plain_yes[:fork]}
    yes, no = ({tokens[word] for word in words if word in tokens} for words in (YES, NO))
    # A token that begins both, such as a bare space, counts only for the spelling in lower case.
    return sorted(yes - no | {plain_yes[fork]}), sorted(no - yes | {plain_no[fork]}), len(plain_yes) - fork


@torch.no_grad()
def yes_probabilities(model: Any, processor: MultimodalProcessor[Any], questions: Messages) -> list[float]:
    """P(yes) / (P(yes) + P(no)) at each answer's first token, so that "Yes, it does." counts too."""
    yes, no, from_end = verdict_tokens(processor)
    inputs = judge_inputs(processor, questions).to(model.device)
    logits = model(**inputs, logits_to_keep=from_end + 1, use_cache=False).logits[:, 0].cpu().double()
    return (logits[:, yes].logsumexp(1) - logits[:, no].logsumexp(1)).sigmoid().tolist()


def best_drawings(
    model: Any,
    processor: MultimodalProcessor[Any],
    question: Question,
    seeds: Sequence[int],
    options: Mapping[str, Any],
) -> DrawingSteps:
    """Draws each seed as a call for it alone would, and keeps the best `num_images_per_prompt`, the best first.

    `options` are those of `generate_images`, with the inputs of the one prompt.
    """
    # The edits of one call would share a random encoding of their source pictures.
    calls = [seeds] if options.get("pixel_values") is None else [[seed] for seed in seeds]
    drawn: list[tuple[DrawingOutput, int]] = []
    for call in calls:
        generators = [torch.Generator().manual_seed(seed) for seed in call]
        output = yield from steps_of(model, {**options, "num_images_per_prompt": len(call), "generator": generators})
        drawn += [(output, index) for index in range(len(call))]
    scores = []
    for output, index in drawn:
        scores += yes_probabilities(model, processor, [question.about(output.images[index])])
        yield None
    if any(map(math.isnan, scores)):
        raise FloatingPointError("A picture has no score: the judge overflowed.")
    best = sorted(range(len(seeds)), key=lambda index: -scores[index])[: options.get("num_images_per_prompt", 1)]
    kept = joined([drawn[index] for index in best])
    kept.seeds, kept.scores = [seeds[index] for index in best], [scores[index] for index in best]
    return kept


def joined(pictures: Sequence[tuple[DrawingOutput, int]]) -> DrawingOutput:
    """One output of some pictures, each given as its output and its index there."""
    columns: dict[str, Any] = {}
    for name in (entry.name for entry in fields(DrawingOutput)):
        if getattr(pictures[0][0], name) is not None:
            values = [getattr(output, name)[index] for output, index in pictures]
            columns[name] = torch.stack(values) if isinstance(values[0], Tensor) else values
    return DrawingOutput(**columns)
