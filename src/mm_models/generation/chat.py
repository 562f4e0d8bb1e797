"""A conversation that computes nothing twice."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import torch
from transformers import DynamicCache, StoppingCriteriaList, TextIteratorStreamer

from ..errors import InputError
from ..integrations.transformers_generation import CACHE_NAME
from ..processing.batching import BatchOptions
from ..processing.image_batch import PreparedImage, pack_images
from ..processing.images import read_picture
from ..processing.messages import as_list, read_conversation, user_message
from ..processing.pieces import Row
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request
from .answers import decode_answers, with_answer_limit


class Chat:
    """Keeps the messages and the model's cache, so that a turn reads only its own words and pictures.

    Other keywords, here or for one turn, go to `generate`. A turn that fails leaves the conversation as it was.
    """

    def __init__(
        self,
        model: Any,
        processor: MultimodalProcessor[Any],
        system: str | None = None,
        think: bool = False,
        **options: Any,
    ) -> None:
        self.model, self.processor, self.options = model, processor, options
        self.system, self.request = system, Request(add_generation_prompt=True, think=think)
        self.reset()

    def reset(self) -> None:
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        self.cache, self.cached = DynamicCache(), Row()

    def ask(self, text: str, images: Any = None, **options: Any) -> str:
        options = self.options | options
        if options.get("num_beams", 1) > 1 or options.get("num_return_sequences", 1) > 1:
            raise InputError("A chat continues one sequence. For beams or several answers, use model.generate.")
        if "stop_strings" in options:
            options.setdefault("tokenizer", self.processor.tokenizer)
        question, row = self.encode(text, images)

        kept = shared_length(self.cached, row)
        cache, self.cache, self.cached = self.cache, DynamicCache(), Row()  # an interrupted turn spoils the cache
        cache.crop(kept - cache.get_seq_length())
        unseen = [placed for placed in row.images if placed.start >= kept]
        pictures = [
            PreparedImage(0, self.processor.image_pixels(image, geometry), geometry) for image, geometry, *_ in unseen
        ]
        ids = torch.tensor([row.ids])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pack_images(pictures, 1)}
        sequence = self.model.generate(
            **{name: tensor.to(self.model.device) for name, tensor in inputs.items()},
            **with_answer_limit(self.model, ids, options) | {CACHE_NAME: cache, "use_cache": True},
        )

        (answer,) = decode_answers(self.processor, ids, sequence)
        self.messages += [question, {"role": "assistant", "content": answer}]
        self.cache, self.cached = cache, Row(sequence[0, : cache.get_seq_length()].tolist(), images=row.images)
        return answer

    def encode(self, text: str, images: Any) -> tuple[dict[str, Any], Row]:
        """The new message, and the whole prompt with it."""
        question = user_message(text, map(read_picture, as_list(images)))
        pieces = self.processor.write(read_conversation([*self.messages, question]), self.request)
        return question, self.processor.fitted_row(pieces, 0, BatchOptions())

    def stream(self, text: str, images: Any = None, **options: Any) -> Iterator[str]:
        """Like `ask`, piece by piece. Closing the iterator ends the answer where it is."""
        streamer = TextIteratorStreamer(self.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
        closed = Event()

        def when_closed(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.full((len(ids),), closed.is_set(), device=ids.device)

        criteria = StoppingCriteriaList([when_closed, *(self.options | options).get("stopping_criteria", [])])
        with ThreadPoolExecutor(1) as thread:
            turn = thread.submit(
                self.ask, text, images, **options | {"streamer": streamer, "stopping_criteria": criteria}
            )
            turn.add_done_callback(lambda _: streamer.on_finalized_text("", stream_end=True))  # also after an error
            try:
                yield from stripped(streamer)
            finally:
                closed.set()
            turn.result()


def shared_length(cached: Row, wanted: Row) -> int:
    """How much of the cache still holds: never part of a picture, and never the last token, which has to be run."""
    differences = (index for index, (old, new) in enumerate(zip(cached.ids, wanted.ids, strict=False)) if old != new)
    length = min(next(differences, len(cached.ids)), len(wanted.ids) - 1)
    for index, placed in enumerate(wanted.images):
        # Equal placeholders do not make equal pictures, and `messages` may have been edited.
        known = index < len(cached.images) and cached.images[index].image.tobytes() == placed.image.tobytes()
        if placed.start < length and (length < placed.stop or not known):
            return placed.start
    return length


def stripped(pieces: Iterator[str]) -> Iterator[str]:
    """Pieces that add up to the text without its outer whitespace."""
    held = None  # whitespace that may turn out to be the last
    for piece in pieces:
        text = piece.lstrip() if held is None else held + piece
        if shown := text.rstrip():
            yield shown
        if shown or held is not None:
            held = text[len(shown) :]
