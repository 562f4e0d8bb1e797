"""Loss and exact match on a data set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from PIL import Image
from transformers.utils.logging import tqdm

from ..generation.answers import MODEL_INPUTS, decode_answers
from ..layers.loss import IGNORED
from ..processing.messages import read_conversation
from ..processing.processor import MultimodalProcessor
from .collator import ConversationCollator

SPARE_TOKENS = 16  # an answer that runs this far past the expected one cannot match, so it is cut there


@dataclass(frozen=True)
class Evaluation:
    loss: float  # the mean over all labelled tokens
    answers: list[str | None]  # for each row; None where the answer is a picture
    matches: list[bool | None]

    def results(self) -> dict[str, float | None]:
        judged = [match for match in self.matches if match is not None]
        return {"loss": self.loss, "exact_match": sum(judged) / len(judged) if judged else None}

    def __str__(self) -> str:
        judged = [match for match in self.matches if match is not None]
        score = f", exact match {sum(judged) / len(judged):.1%} ({sum(judged)} of {len(judged)})" if judged else ""
        return f"loss {self.loss:.4f}{score}"


@torch.no_grad()
def evaluate_rows(
    model: Any,
    processor: MultimodalProcessor[Any],
    data: Any,
    batch_size: int,
    max_length: int | None = None,
    progress_bar: bool = False,
) -> Evaluation:
    """The loss covers every answer of a conversation, and exact match its last. The model is left in eval mode."""
    model.eval()
    collator = ConversationCollator(processor, max_length)
    total, count = 0.0, 0
    answers: list[str | None] = []
    matches: list[bool | None] = []
    with torch.random.fork_rng():
        torch.manual_seed(0)  # a flow loss draws its noise
        for rows in batches(data, batch_size, progress_bar):
            batch = {name: tensor.to(model.device) for name, tensor in collator(rows).items()}
            total += model(**batch, logits_to_keep=1, num_items_in_batch=1).loss.item()
            count += int((batch["labels"] != IGNORED).sum())
            conversations = [row["messages"] for row in rows]
            written = iter(greedy_answers(model, processor, [c for c in conversations if is_answerable(c)]))
            for conversation in conversations:
                answer = next(written) if is_answerable(conversation) else None
                answers.append(answer)
                matches.append(None if answer is None else plain(answer) == plain(expected_text(conversation)))
    return Evaluation(total / count, answers, matches)


def batches(data: Any, size: int, progress_bar: bool) -> Iterator[list[Any]]:
    for start in tqdm(range(0, len(data), size), desc="Evaluating", leave=False, disable=not progress_bar):
        yield [data[index] for index in range(start, min(start + size, len(data)))]


def is_answerable(messages: Sequence[Any]) -> bool:
    """Whether the last message is text, and something leads to it."""
    return len(messages) > 1 and not read_conversation(messages)[-1].images


def expected_text(messages: Sequence[Any]) -> str:
    return "".join(read_conversation(messages)[-1].texts)


def plain(answer: str) -> str:
    return " ".join(answer.casefold().split()).removesuffix(".")


def greedy_answers(model: Any, processor: MultimodalProcessor[Any], conversations: Sequence[Any]) -> list[str]:
    if not conversations:
        return []
    prompts = [messages[:-1] for messages in conversations]
    inputs = processor.apply_chat_template(prompts, padding_side="left", **MODEL_INPUTS).to(model.device)
    expected = processor.tokenizer([expected_text(messages) for messages in conversations], split_special_tokens=True)
    limit = max(map(len, expected["input_ids"])) + SPARE_TOKENS
    sequences = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=limit, use_cache=True)
    return decode_answers(processor, inputs["input_ids"], sequences)


def drawn_answers(model: Any, processor: MultimodalProcessor[Any], data: Any, most: int) -> dict[int, Image.Image]:
    """What the model draws for the first rows that end in a picture, by their index. The seed is fixed."""
    wanted = ((i, row["messages"]) for i, row in enumerate(data) if read_conversation(row["messages"])[-1].images)
    drawn = {}
    for index, messages in islice(wanted, most):
        inputs = processor.apply_chat_template(messages[:-1], generation_mode="image", **MODEL_INPUTS).to(model.device)
        generator = torch.Generator().manual_seed(0)
        drawn[index] = model.generate_images(**inputs, generator=generator, progress_bar=True).images[0]
    return drawn
