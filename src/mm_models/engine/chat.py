"""A conversation on the engine's parts, without a thread."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import nn

from ..generation.answers import unwrapped
from ..generation.structured import check_answer
from ..processing.messages import as_list, user_message
from ..processing.processor import MultimodalProcessor
from .adapters import Adapters
from .core import EngineCore, ranks_of
from .engine import refuse_learned_prompts
from .limits import Limits
from .prompt import Prompt, read_prompt
from .request import Answer, TextRequest
from .request_queue import Handle, from_first_rank

MAX_PIECE = 2048  # tokens of a prefill; nobody else is waiting


class Chat:
    """Keeps the messages and a prefix cache, so that a turn reads only its own words and pictures.

    A turn that fails leaves the conversation as it was.

    Args:
        model: A full model, with or without an adapter.
        processor: The model's processor.
        system: The system message.
        think: Whether BAGEL thinks before it answers.
        **options: Those of `Engine.submit`, for every turn.

    Attributes:
        messages: The conversation so far. You may edit it.
        last_answer: The latest turn's `Answer`, whose `finish_reason` says whether it was cut short.

    Example:
        >>> chat = mm_models.Chat(model, processor, max_new_tokens=40)
        >>> chat.ask("What is this?", images=["photo.jpg"])
    """

    def __init__(
        self,
        model: nn.Module,
        processor: MultimodalProcessor[Any],
        system: str | None = None,
        think: bool = False,
        **options: Any,
    ) -> None:
        refuse_learned_prompts(model)
        self.model, self.processor, self.options = model, processor, options
        self.system, self.think = system, think
        self.core: EngineCore | None = None
        self.reset()

    def reset(self) -> None:
        """Start a new conversation."""
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        self.last_answer: Answer | None = None
        self.prompt: Prompt | None = None

    def ask(self, text: str, images: Any = None, **options: Any) -> str:
        """Take a turn.

        Args:
            text: The user's message.
            images: Its pictures: paths, URLs, bytes or PIL images.
            **options: Those of `Engine.submit`, for this turn.

        Returns:
            The answer's text.
        """
        return "".join(self.stream(text, images, **options))

    def stream(self, text: str, images: Any = None, **options: Any) -> Generator[str, None, None]:
        """Like `ask`, piece by piece. Closing the iterator ends the answer where it is.

        Args:
            text: The user's message.
            images: Its pictures.
            **options: Those of `Engine.submit`, for this turn.
        """
        model, options = unwrapped(self.model), self.options | options
        if options.get("seed") is None:  # from torch's own generator, so that `torch.manual_seed` counts
            options["seed"] = from_first_rank(int(torch.randint(2**62, ())), ranks_of(model))
        question = user_message(text, self.processor.read_images(as_list(images)))
        self.prompt = read_prompt(self.processor, [*self.messages, question], self.think, self.prompt)
        request = TextRequest(model, self.processor, self.prompt, options)
        shown = ""
        try:
            for piece in self.pieces(request):
                shown += piece
                yield piece
        except GeneratorExit:
            self.last_answer = request.answer("length")
        else:
            if request.schema is not None:
                check_answer(shown, request.schema)
            self.last_answer = request.answer(request.finish_reason or "length")
        self.messages += [question, {"role": "assistant", "content": shown}]

    def pieces(self, request: TextRequest) -> Iterator[str]:
        core, self.core = self.core, None  # one that is interrupted in the middle of a step is not used again
        if core is None or core.has_model_changed(has_arrivals=True):
            model = unwrapped(self.model)
            core = EngineCore(model, Limits(1, MAX_PIECE), Adapters(model, {}), grows=True)
        core.add(handle := Handle(), request)
        try:
            while not handle.future.done():
                core.step()
                while handle.unheard:
                    yield handle.unheard.pop(0)[0]
        except GeneratorExit:
            core.end(handle)
        self.core = core
        handle.future.result()
