"""A conversation that computes nothing twice."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..integrations.transformers_generation import CACHE_NAME
from ..processing.image_batch import PreparedImage, pack_images
from ..processing.messages import as_list, user_message
from ..processing.processor import MultimodalProcessor
from .answer_text import AnswerText
from .answers import decode_answers, generate_options
from .prompt import read_prompt
from .reuse import ReuseCache
from .structured import require_whole


class Chat:
    """Keeps the messages and the model's cache, so that a turn reads only its own words and pictures.

    Other keywords, here or for one turn, are `json_schema` and those of `generate`. A turn that fails leaves the
    conversation as it was.
    """

    def __init__(
        self,
        model: MultimodalForCausalLM,
        processor: MultimodalProcessor[Any],
        system: str | None = None,
        think: bool = False,
        **options: Any,
    ) -> None:
        self.model, self.processor, self.options = model, processor, options
        self.system, self.think = system, think
        self.reset()

    def reset(self) -> None:
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        self.reuse = ReuseCache()

    def ask(self, text: str, images: Any = None, **options: Any) -> str:
        options = self.options | options
        if options.get("num_beams", 1) > 1 or options.get("num_return_sequences", 1) > 1:
            raise InputError("A chat continues one sequence. For beams or several answers, use model.generate.")
        question = user_message(text, self.processor.read_images(as_list(images)))
        prompt = read_prompt(self.processor, [*self.messages, question], self.think)
        cache = self.reuse.resume(prompt)
        unseen = [
            PreparedImage(0, self.processor.image_pixels(placed.image, placed.geometry), placed.geometry)
            for placed in prompt.images
            if placed.start >= cache.get_seq_length()
        ]
        ids = torch.tensor([prompt.ids])
        tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pack_images(unseen, 1)}
        inputs: dict[str, Any] = {name: tensor.to(self.model.device) for name, tensor in tensors.items()}
        inputs |= generate_options(self.model, self.processor, ids, options) | {CACHE_NAME: cache, "use_cache": True}
        sequence = self.model.generate(**inputs)
        (answer,) = decode_answers(self.processor, ids, sequence)
        if options.get("json_schema") is not None:
            require_whole(answer)
        self.messages += [question, {"role": "assistant", "content": answer}]
        self.reuse.keep_cache(prompt.keys(sequence[0, ids.shape[1] :].tolist()), cache)
        return answer

    def stream(self, text: str, images: Any = None, **options: Any) -> Iterator[str]:
        """Like `ask`, piece by piece. Closing the iterator ends the answer where it is."""
        streamer, closed = PieceStreamer(AnswerText(self.processor.decode_answer)), Event()

        def when_closed(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), closed.is_set(), device=ids.device)

        criteria = StoppingCriteriaList([when_closed, *(self.options | options).get("stopping_criteria", [])])
        with ThreadPoolExecutor(1) as thread:
            turn = thread.submit(
                self.ask, text, images, **options | {"streamer": streamer, "stopping_criteria": criteria}
            )
            turn.add_done_callback(lambda _: streamer.pieces.put(None))  # also after an error
            try:
                yield from filter(None, iter(streamer.pieces.get, None))
            finally:
                closed.set()
            turn.result()


class PieceStreamer:
    """A streamer for `generate`, which first passes it the prompt."""

    def __init__(self, text: AnswerText) -> None:
        self.text, self.has_prompt = text, False
        self.pieces: SimpleQueue[str | None] = SimpleQueue()

    def put(self, tokens: Tensor) -> None:
        for token in tokens.flatten().tolist() if self.has_prompt else []:
            self.pieces.put(self.text.add(token))
        self.has_prompt = True

    def end(self) -> None:
        self.pieces.put(self.text.finish())
