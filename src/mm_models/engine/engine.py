"""The engine as its callers see it."""

import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self

import psutil
import torch
from torch import nn

from ..core.causal_lm import MultimodalForCausalLM
from ..core.ranks import has_process_group
from ..errors import InputError
from ..generation.answers import unwrapped
from ..generation.packing import pack_linears
from ..generation.prompt import read_prompt
from ..generation.reuse import ReuseCache
from ..integrations.deepspeed import shard_count, shard_group
from ..kernels.packed_linear import PackedLinear
from ..processing.processor import MultimodalProcessor
from .batch import Batch, bytes_per_token
from .inbox import Inbox, Question, Task
from .request import Answer, Request, checked_options
from .scheduler import Scheduler

SMALLEST_REUSE_MEMORY = 64 * 2**20


class Engine:
    """Answers many requests at once, each as it would be answered alone. Any thread may call it.

    `kv_memory` bounds the keys and values of running requests, and `reuse_memory` what is kept of finished ones and
    their pictures, both in bytes. Leave the model as it is until the engine is closed.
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
    ) -> None:
        self.model, self.processor = unwrapped(model), processor
        refuse_learned_prompts(model)
        max_batch_size = 8 if max_batch_size is None else max_batch_size
        if not isinstance(max_batch_size, int) or max_batch_size < 1 or min(kv_memory or 0, reuse_memory or 0) < 0:
            raise InputError("max_batch_size must be at least 1, and the memory budgets cannot be negative.")
        self.inbox = Inbox(shard_group() if shard_count(self.model) > 1 else None)
        kv_memory, reuse_memory = self.inbox.shared(
            (
                free_memory(self.model.device) // 2 if kv_memory is None else kv_memory,
                max(weight_memory(self.model) // 8, SMALLEST_REUSE_MEMORY) if reuse_memory is None else reuse_memory,
            )
        )
        self.max_batch_size = max_batch_size
        self.most_tokens = kv_memory // bytes_per_token(self.model)
        self.was_training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        # Libraries that train on several ranks keep their own views of the weights, and offloading moves them.
        may_pack = not has_process_group() and all(weight.is_cpu for weight in self.model.parameters())
        self.packed = pack_linears(self.model) if may_pack else []
        batch = Batch(self.model, max_batch_size, self.most_tokens)
        self.scheduler = Scheduler(self.model, processor, self.inbox, batch, ReuseCache(reuse_memory))
        self.thread = Thread(target=self.work, name="mm-models engine", daemon=True)
        self.thread.start()

    def submit(
        self, messages: Any, *, think: bool = False, on_text: Callable[[str], None] | None = None, **options: Any
    ) -> Future[Answer]:
        """Raises at once if the request cannot be answered. `cancel()` on the result frees its place.

        `on_text` is given each piece of the answer, on the engine's thread. Other keywords are
        `seed`, `json_schema`, `logprobs`, and the sampling options of `generate`.
        """
        prompt = read_prompt(self.processor, messages, think)
        options = checked_options(self.model, prompt, options)
        if (needed := len(prompt.ids) + options["max_new_tokens"]) > self.most_tokens:
            raise InputError(
                f"The prompt and max_new_tokens need {needed} tokens, but kv_memory holds {self.most_tokens}."
            )
        request = Request(self.model, self.processor, prompt, options)
        return self.inbox.post(Question(prompt, options), request, on_text).future

    def stream(self, messages: Any, **options: Any) -> Generator[str, None, None]:
        """The answer's text, piece by piece. Closing the iterator cancels the request."""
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
        """Answers in order. It reads only so far ahead as keeps the batch full."""
        ahead: deque[Future[Answer]] = deque()
        try:
            for messages in conversations:
                ahead.append(self.submit_or_fail(messages, options))
                if len(ahead) >= 4 * self.scheduler.batch.most_requests:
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

    def draw(self, messages: Any, *, seed: int | None = None, **options: Any) -> Future[Any]:
        """What `generate_images` gives when picture i has a generator seeded with `seed + i`."""
        seed = secrets.randbelow(2**31) if seed is None else seed
        count = options.get("num_images_per_prompt", 1)
        encode = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        if options.get("think"):
            encode["think"] = True
            options["processor"] = self.processor
        inputs = self.processor.apply_chat_template(messages, generation_mode="image", **encode)
        return self.run(partial(draw_seeded, {**inputs, **options}, range(seed, seed + count)))

    def run(self, task: Task) -> Future[Any]:
        """Call `task(model)` on the engine's thread, and on every rank, for which it must pickle.

        Tasks run one at a time. Requests go on between their passes through the decoder.
        """
        return self.inbox.post(task, None, None).future

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self.inbox.arrived) + len(self.scheduler.waiting) + len(self.scheduler.tasks)

    def work(self) -> None:
        if self.model.device.type == "cuda":
            torch.cuda.set_device(self.model.device)  # each thread starts on the first GPU
        self.scheduler.run()

    def close(self, cancel: bool = False) -> None:
        """Finish or `cancel` what was submitted, and give the model back as it was. Other ranks wait for the first."""
        self.inbox.close(abandon=cancel)
        self.thread.join()
        self.scheduler.batch.decode, self.scheduler.reuse = None, ReuseCache()
        for layer in self.packed:
            if isinstance(layer, PackedLinear):
                layer.restore()
        for module in self.was_training:
            module.training = True
        self.packed, self.was_training = [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=error_type is not None)


def draw_seeded(options: dict[str, Any], seeds: range, model: Any) -> Any:
    return model.generate_images(**options, generator=[torch.Generator().manual_seed(seed) for seed in seeds])


def refuse_learned_prompts(model: nn.Module) -> None:
    """These adapters act in peft's own `generate`, which the engine does not call."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError("The engine cannot run prompt tuning or activated LoRA. Use model.generate.")


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def weight_memory(model: MultimodalForCausalLM) -> int:
    packed = (module.packed.words.nbytes for module in model.modules() if isinstance(module, PackedLinear))
    return sum(packed) + sum(weight.nbytes for weight in model.parameters())
