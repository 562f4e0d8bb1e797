"""A conversation on the engine's parts, without a thread."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from PIL import Image
from torch import nn

from ..errors import InputError
from ..generation.answers import unwrapped
from ..generation.drawing import DrawingOutput
from ..generation.drawing_request import DrawingRequest
from ..generation.history import as_context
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
        think: Whether BAGEL thinks before it answers or draws.
        **options: Those of `Engine.submit`, for every answer in words.

    Attributes:
        messages: The conversation so far. You may edit it.
        last_answer: The latest turn's `Answer`, whose `finish_reason` says whether it was cut short.
        last_drawing: What `generate_images` returned for the latest `draw`, with BAGEL's `thoughts`.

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
        self.last_drawing: DrawingOutput | None = None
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
        if options.get("seed") is None:
            options["seed"] = self.random_seed()
        question = user_message(text, self.processor.read_images(as_list(images)))
        context = as_context([*self.messages, question], self.processor, draws=False)
        self.prompt = read_prompt(self.processor, context, self.think, self.prompt)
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

    def draw(
        self, text: str, images: Any = None, *, seed: int | None = None, best_of: int | None = None, **options: Any
    ) -> Image.Image:
        """Take a turn whose answer is a picture, drawn with the whole conversation as its context.

        Janus-Pro cannot edit, so it draws from the conversation's words alone.

        Args:
            text: What to draw, or what to change.
            images: Pictures to edit, beyond those in the conversation.
            seed: As in `Engine.draw`.
            best_of: Draw so many, and keep the one that the model judges best. `last_drawing` has its seed and score.
            **options: Those of `generate_images`, such as `guidance_scale`.

        Returns:
            The picture. Later turns can ask about it, or change it.

        Example:
            >>> chat.draw("a pear on a plate")
            >>> chat.draw("make it red").save("red.png")
        """
        if several := options.keys() & {"num_images_per_prompt", "generator"}:
            raise InputError(f"A turn has one picture and its `seed`. For `{min(several)}`, use generate_images.")
        model = unwrapped(self.model)
        question = user_message(text, self.processor.read_images(as_list(images)))
        context = as_context([*self.messages, question], self.processor, draws=True)
        settings = ({"think": True} if self.think else {}) | options
        seed = self.random_seed() if seed is None else seed
        request = DrawingRequest(context, seed=seed, settings=settings, best_of=best_of)
        request.check(model, self.processor)
        self.last_drawing = drawn = request.run(model, self.processor)
        thoughts = [{"type": "text", "text": thought} for thought in drawn.thoughts or [] if thought]
        answer = {"role": "assistant", "content": [*thoughts, {"type": "image", "image": drawn.images[0]}]}
        self.messages += [question, answer]
        return drawn.images[0]

    def random_seed(self) -> int:
        """From torch's own generator, so that `torch.manual_seed` counts."""
        return from_first_rank(int(torch.randint(2**62, ())), ranks_of(unwrapped(self.model)))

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
