"""A chat request, handed to the engine."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from PIL import Image
from starlette.concurrency import run_in_threadpool

from ..engine.request import Answer
from ..generation.answers import ANSWER_TOKENS
from .fields import ChatRequest
from .penalties import Penalties
from .pictures import read_pictures
from .refusals import Refusal
from .service import Service, Visit
from .settings import ServerSettings

LOW_DETAIL_EDGE = 512
COLDEST = 1e-5  # below this temperature the logits could overflow, and sampling is greedy anyway

# The index of a choice, with a piece of its text or, at last, its whole answer.
Update = tuple[int, str | Answer]


async def start_chat(visit: Visit, request: ChatRequest) -> AsyncIterator[Update]:
    """Raises if the request cannot be answered. Pieces of text come only if it asks for a stream."""
    service, loop = visit.service, asyncio.get_running_loop()
    choices = [engine_options(service, request, index) for index in range(request.n)]
    visit.admit(request)
    news: asyncio.Queue[tuple[int, str | Future[Answer]]] = asyncio.Queue()
    has_spoken = False

    def tell(index: int, item: str | Future[Answer]) -> None:
        loop.call_soon_threadsafe(news.put_nowait, (index, item))

    def on_text(index: int, piece: str) -> None:
        nonlocal has_spoken
        if not has_spoken:
            has_spoken = True
            service.metrics.first_token.observe(visit.seconds)
        if request.stream:
            tell(index, piece)

    def submit() -> None:
        messages = engine_messages(request, service.settings)
        for index, options in enumerate(choices):
            future = service.engine.submit(messages, on_text=partial(on_text, index), **options)
            visit.keep(future)
            future.add_done_callback(partial(tell, index))

    await run_in_threadpool(submit)
    return read_updates(service, news, request.n)


async def read_updates(
    service: Service, news: asyncio.Queue[tuple[int, str | Future[Answer]]], unfinished: int
) -> AsyncIterator[Update]:
    while unfinished:
        index, item = await news.get()
        if isinstance(item, str):
            yield index, item
            continue
        answer, unfinished = item.result(), unfinished - 1
        service.metrics.tokens.labels("prompt").inc(answer.prompt_tokens)
        service.metrics.tokens.labels("cached").inc(answer.cached_tokens)
        service.metrics.tokens.labels("completion").inc(answer.completion_tokens)
        yield index, answer


def engine_messages(request: ChatRequest, settings: ServerSettings) -> list[dict[str, Any]]:
    """They hold decoded pictures only: the engine would take a string for a path."""
    urls: dict[str, bytes | str] = {
        f"messages[{turn}].content[{place}].image_url": part.image_url.url
        for turn, message in enumerate(request.messages)
        for place, part in enumerate(message.content)
        if part.image_url
    }
    images = iter(read_pictures(urls, settings).values())
    return [
        {
            "role": "system" if message.role == "developer" else message.role,
            "content": [
                with_detail(next(images), part.image_url.detail) if part.image_url else part.text
                for part in message.content
            ],
        }
        for message in request.messages
    ]


def with_detail(image: Image.Image, detail: str) -> Image.Image:
    if detail == "low":
        image.thumbnail((LOW_DETAIL_EDGE, LOW_DETAIL_EDGE), Image.Resampling.LANCZOS)
    return image


def engine_options(service: Service, request: ChatRequest, choice: int) -> dict[str, Any]:
    if request.top_p == 0 or (request.temperature is not None and request.temperature < COLDEST):
        sampling: dict[str, Any] = {"do_sample": False}
    else:
        sampling = request.model_dump(include={"temperature", "top_p", "top_k", "min_p"})
    return sampling | {
        "max_new_tokens": answer_length(service, request),
        "stop_strings": request.stop or None,
        "seed": None if request.seed is None else request.seed + choice,
        "repetition_penalty": request.repetition_penalty,
        "logits_processor": penalties(service, request),
        "logprobs": request.top_logprobs if request.logprobs else None,
        "json_schema": request.response_format.enforced,
        "think": request.think,
    }


def answer_length(service: Service, request: ChatRequest) -> int:
    limit, asked = service.settings.max_tokens, request.max_tokens or request.max_completion_tokens
    if asked is None:
        return min(limit, service.engine.model.generation_config.max_new_tokens or ANSWER_TOKENS)
    if asked > limit:
        param = "max_tokens" if request.max_tokens else "max_completion_tokens"
        raise Refusal(f"{param} is {asked}, but this server's limit is {limit}.", param)
    return asked


def penalties(service: Service, request: ChatRequest) -> list[Penalties]:
    bias = {int(token): shift for token, shift in request.logit_bias.items()}
    classes = service.engine.model.config.get_text_config().vocab_size
    if max(bias, default=0) >= classes:
        raise Refusal(f"logit_bias names the token {max(bias)}, but the last is {classes - 1}.", "logit_bias")
    if not (bias or request.frequency_penalty or request.presence_penalty):
        return []
    return [Penalties(request.frequency_penalty, request.presence_penalty, bias)]
