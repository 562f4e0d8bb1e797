"""The engine as its callers see it."""

import inspect
import os
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self

import torch
from torch import nn

from ..core.ranks import has_process_group
from ..errors import InputError
from ..generation.answers import MODEL_INPUTS, unwrapped
from ..generation.drawing import DrawingOutput, check_seeds, summed_progress
from ..generation.judge import Question
from ..generation.tool_calls import ToolCall, ToolChoice, read_offer
from ..kernels.cpu.packed_linear import PackedLinear, pack_linears
from ..processing.processor import MultimodalProcessor
from ..processing.tools import Tool
from .adapters import Adapters
from .core import EngineCore, ranks_of
from .limits import Limits
from .orders import DrawingOrder, ScoreOrder, TextOrder
from .prompt import read_prompt
from .request import Answer
from .request_queue import RequestQueue
from .scoring import Choice, checked_choices, read_candidates


class Engine:
    """Continuous batching of answers and drawings. Each is what it would be alone. Any thread may call it.

    Args:
        model: A full model. Closing the engine gives it back as it was.
        processor: The model's processor.
        max_batch_size: How many answers and pictures share a step: by default 256 on a GPU, and 8 elsewhere.
        max_num_batched_tokens: The token budget of a step, for chunked prefill: 8,192 on a GPU, and 256 elsewhere.
        kv_memory: Bytes for keys and values. By default what is free on a GPU, and half of that on a CPU.
        reuse_memory: Bytes that the prefix cache, and the encoder cache, may each keep. 0 turns them off.
        kv_cache_dtype: "fp8" stores keys and values in 8 bits, which approximates.
        adapters: LoRA adapters' folders, by the names that requests choose them with.
        processors: For those of the `adapters` that have their own picture size or chat template.

    Example:
        >>> with mm_models.Engine(model, processor) as engine:
        ...     print(engine.submit(messages, max_new_tokens=64).result().text)
    """

    def __init__(
        self,
        model: nn.Module,
        processor: MultimodalProcessor[Any],
        max_batch_size: int | None = None,
        *,
        max_num_batched_tokens: int | None = None,
        kv_memory: int | None = None,
        reuse_memory: int | None = None,
        kv_cache_dtype: str | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        processors: Mapping[str, MultimodalProcessor[Any]] | None = None,
    ) -> None:
        self.model, self.processor = unwrapped(model), processor
        self.processors = dict(processors or {})
        if unknown := self.processors.keys() - (adapters or {}).keys():
            raise InputError(f"`processors` names {min(unknown)!r}, which is not among the `adapters`.")
        refuse_learned_prompts(model)
        self.limits = Limits(max_batch_size, max_num_batched_tokens, kv_memory, reuse_memory, kv_cache_dtype)
        self.max_batch_size = self.limits.on(self.model.device).max_batch_size
        self.was_training = [module for module in self.model.modules() if module.training]
        self.packed: list[PackedLinear] = []
        self.adapters = Adapters(self.model, adapters or {})
        self.core: EngineCore | None = None
        try:
            self.start_core()
        except BaseException:
            self.restore_model()
            raise
        self.queue = RequestQueue(ranks_of(self.model))
        self.thread = Thread(target=self.work, name="mm-models engine", daemon=True)
        self.thread.start()

    def submit(
        self,
        messages: Any,
        *,
        adapter: str | None = None,
        think: bool = False,
        continue_final_message: bool = False,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        on_text: Callable[[str], None] | None = None,
        on_tool_call: Callable[[int, ToolCall], None] | None = None,
        **options: Any,
    ) -> Future[Answer]:
        """Ask for an answer. Its pictures are prepared on the calling thread. Raises at once if it cannot be answered.

        Args:
            messages: A conversation, as `apply_chat_template` takes it.
            adapter: One of the engine's `adapters`, or None for the base model.
            think: Whether BAGEL thinks first.
            continue_final_message: Whether to go on with the last message, an answer that has begun.
            tools: Python functions, or their descriptions as OpenAI writes them.
            tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`.
            parallel_tool_calls: Whether a model that knows tools may make several calls in one answer.
            on_text: Is given each piece of the answer, on the engine's thread.
            on_tool_call: Likewise, a call's index and the call with the next piece of its arguments, at first none.
            **options: `max_new_tokens`, `seed`, `json_schema`, `logprobs`, and the sampling options.

        Returns:
            The future `Answer`. Cancelling it frees its place.
        """
        processor = self.processor_of(adapter)
        offer = read_offer(processor, tools, tool_choice, parallel_tool_calls)
        prompt = read_prompt(processor, messages, think, continues=continue_final_message, offer=offer)

        def listen(*news: Any) -> None:
            if listener := on_text if isinstance(news[0], str) else on_tool_call:
                listener(*news)

        return self.post(TextOrder(prompt, options, adapter), listen)

    def post(self, order: TextOrder | ScoreOrder, listener: Callable[..., None] | None = None) -> Future[Any]:
        """What cannot be answered is refused here, on the caller's thread."""
        request = order.job(self.model, self.processor_of(order.adapter))
        if (core := self.core) is not None:
            core.check_fits(request)
        return self.queue.post(order, request, listener)

    def processor_of(self, adapter: str | None) -> MultimodalProcessor[Any]:
        self.adapters.check(adapter)
        return self.processor if adapter is None else self.processors.get(adapter, self.processor)

    def stream(self, messages: Any, **options: Any) -> Generator[str, None, None]:
        """An answer's text, piece by piece. Closing the iterator cancels the request.

        Args:
            messages: A conversation.
            **options: Those of `submit`.
        """
        pieces: SimpleQueue[str | None] = SimpleQueue()
        answer = self.submit(messages, on_text=pieces.put, **options)
        answer.add_done_callback(lambda _: pieces.put(None))

        def read() -> Generator[str, None, None]:
            try:
                yield ""
                yield from iter(pieces.get, None)
                answer.result()
            finally:
                answer.cancel()

        next(reader := read())  # now that it has started, closing it cancels even before the first piece
        return reader

    def map(self, conversations: Iterable[Any], **options: Any) -> Iterator[Answer]:
        """Answers in order. It reads only so far ahead as keeps the batch full.

        Args:
            conversations: Any iterable of conversations.
            **options: Those of `submit`, for all of them.
        """
        ahead: deque[Future[Answer]] = deque()
        try:
            for messages in conversations:
                ahead.append(self.submit_or_fail(messages, options))
                while ahead and (ahead[0].done() or len(ahead) >= 4 * self.max_batch_size):
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            for answer in ahead:
                answer.cancel()

    def submit_or_fail(self, messages: Any, options: dict[str, Any]) -> Future[Answer]:
        """A refusal is raised in its turn, so that the answers before it are not lost."""
        try:
            return self.submit(messages, **options)
        except (ValueError, OSError) as error:
            refused: Future[Answer] = Future()
            refused.set_exception(error)
            return refused

    def score(self, messages: Any, candidates: Sequence[str], *, adapter: str | None = None) -> Future[list[float]]:
        """Ask how likely each of some answers is. The prompt is read once.

        Args:
            messages: A conversation.
            candidates: Up to 4,096 answers.
            adapter: One of the engine's `adapters`, or None for the base model.

        Returns:
            The future log-probability of each, over the tokens that training labels: its own, and the one that ends it.
        """
        return self.post(ScoreOrder(*read_candidates(self.processor_of(adapter), messages, candidates), adapter))

    def choose(self, messages: Any, choices: Sequence[str], *, adapter: str | None = None) -> Future[Choice]:
        """Ask for the likeliest of some answers, by their `score`.

        Args:
            messages: A conversation. The model does not see the choices unless this names them.
            choices: Two or more answers, spelled as the model would write them.
            adapter: One of the engine's `adapters`, or None for the base model.

        Returns:
            The future `Choice`, with the winner in `text` and its `probability`.
        """
        texts = checked_choices(choices)
        candidates = read_candidates(self.processor_of(adapter), messages, texts)
        return self.post(ScoreOrder(*candidates, adapter, texts))

    def draw(
        self,
        messages: Any,
        *,
        seed: int | None = None,
        best_of: int | None = None,
        adapter: str | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        **options: Any,
    ) -> Future[DrawingOutput]:
        """Ask for pictures. They share steps with other callers' pictures, and with text.

        Args:
            messages: A conversation. Pictures in it mean editing.
            seed: Picture i is what `generate_images` draws with `torch.Generator().manual_seed(seed + i)`.
            best_of: Draw so many, and keep those that the model itself judges best. The output then has their
                `seeds` and `scores`.
            adapter: One of the engine's `adapters`, or None for the base model.
            on_progress: Is given the steps done and their total, on the engine's thread.
            **options: Those of `generate_images`, such as `guidance_scale` and `num_images_per_prompt`.

        Returns:
            The future output, with its `images`. It can be cancelled.
        """
        processor, think = self.processor_of(adapter), options.get("think", False)
        inputs = processor.apply_chat_template([messages], generation_mode="image", think=think, **MODEL_INPUTS)
        known = inspect.signature(self.model.generate_images).parameters.keys() - {"generator", "progress_bar", *inputs}
        if unknown := options.keys() - known:
            raise InputError(f"The engine cannot draw with `{min(unknown)}` on {self.processor.family}.")
        seed = secrets.randbits(31) if seed is None else seed
        check_seeds(seed, options.get("num_images_per_prompt", 1), best_of)
        order = DrawingOrder({**inputs, **options}, seed, adapter)
        if best_of is not None and best_of > 1:
            question = Question.of(messages)
            question.check(processor)
            order = order._replace(best_of=best_of, question=question)
            if inputs.get("pixel_values") is not None:  # edits are drawn one after another
                on_progress = summed_progress(on_progress, best_of)
        return self.queue.post(order, None, on_progress)

    def arriving_together(self) -> AbstractContextManager[object]:
        """No request made in this block begins before it ends, so they are batched alike in every run."""
        return self.queue.changed

    @property
    def running(self) -> int:
        return 0 if (core := self.core) is None else len(core.jobs) - core.waiting

    @property
    def waiting(self) -> int:
        return len(self.queue.arrived) + (0 if (core := self.core) is None else core.waiting)

    def start_core(self) -> None:
        self.stop_core()  # its pool goes before the next is made
        self.model.eval()
        # Libraries that train on several ranks keep their own views of the weights, and offloading moves them.
        if not has_process_group() and all(weight.is_cpu for weight in self.model.parameters()):
            self.packed += pack_linears(self.model)
        self.core = EngineCore(self.model, self.limits, self.adapters)

    def stop_core(self) -> None:
        core, self.core = self.core, None
        if core is not None:
            core.release()

    def work(self) -> None:
        if self.model.device.type == "cuda":
            torch.cuda.set_device(self.model.device)  # each thread starts on the first GPU
        try:
            while self.turn():
                pass
        except BaseException as error:
            self.queue.fail_all(error)
            raise
        self.queue.fail_all(RuntimeError("The first rank closed its engine without having made this request."))

    def turn(self) -> bool:
        """Whether more can follow."""
        assert self.core is not None
        arrivals = self.queue.receive(not self.core.jobs, self.core.has_model_changed)
        if arrivals.model_changed:
            for handle in list(self.core.jobs):
                error = RuntimeError("The model changed during this request. For several adapters, use `adapters`.")
                self.core.end(handle, error=error)
            self.start_core()
        for handle, order, request in arrivals.new:
            self.core.add(handle, request or order.job(self.model, self.processor_of(order.adapter)))
        for handle in arrivals.cancelled:
            if handle.error is None:
                handle.future.cancel()
            self.core.end(handle)
        self.core.step()
        return bool(self.core.jobs) or not arrivals.closing

    def close(self, cancel: bool = False) -> None:
        """Give the model back as it was. Other ranks wait for the first.

        Args:
            cancel: Whether to cancel the requests that were submitted, instead of finishing them.
        """
        self.queue.close(abandon=cancel)
        self.thread.join()
        self.stop_core()
        self.restore_model()

    def restore_model(self) -> None:
        for layer in self.packed:
            if isinstance(layer, PackedLinear):
                layer.restore()
        self.adapters.remove()
        for module in self.was_training:
            module.training = True
        self.packed, self.was_training = [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=error_type is not None)


def refuse_learned_prompts(model: nn.Module) -> None:
    """These adapters act in peft's own `generate`, which the engine does not call."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError("The engine cannot run prompt tuning or activated LoRA. Use model.generate.")
