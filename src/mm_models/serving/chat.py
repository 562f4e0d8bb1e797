"""A chat request, handed to the engine, and its answers as OpenAI writes them: one object, or a stream of chunks."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

from PIL import Image
from starlette.concurrency import run_in_threadpool

from ..core.text_generation import listed
from ..engine.engine import Engine
from ..engine.request import Answer, TokenLogprob
from ..engine.scoring import Choice
from ..generation.answers import ANSWER_TOKENS
from ..generation.structured import vocabulary_of
from ..generation.tool_calls import ToolCall
from .fields import Part
from .refusals import Refusal
from .requests import ChatRequest
from .service import Service, Visit

LOW_DETAIL_EDGE = 512
MIN_TEMPERATURE = 1e-5  # below it the logits could overflow, and sampling is greedy anyway
DESCRIPTION: dict[str, Any] = {"include": {"name", "description", "parameters"}, "exclude_none": True}
IMPOSSIBLE = -9999.0  # OpenAI's log-probability in place of minus infinity, which JSON lacks

AnswerPiece = str | tuple[int, ToolCall]  # of the text, or of the call with this index
Update = tuple[int, AnswerPiece | Answer]  # the index of a choice, with a piece or, at last, its whole answer

logger = logging.getLogger(__name__)


async def start_chat(visit: Visit, request: ChatRequest) -> AsyncIterator[Update]:
    """Raises if the admitted request cannot be answered. Pieces come only if it asks for a stream."""
    service = visit.service
    loop = asyncio.get_running_loop()
    choices = [engine_options(service, request, index) for index in range(request.n)]
    queue: asyncio.Queue[tuple[int, AnswerPiece | Future[Answer]]] = asyncio.Queue()
    has_spoken = False

    def tell(index: int, item: AnswerPiece | Future[Answer]) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, (index, item))

    def on_piece(index: int, piece: AnswerPiece) -> None:
        nonlocal has_spoken
        if not has_spoken:
            has_spoken = True
            service.metrics.first_token.observe(visit.seconds)
        if request.stream:
            tell(index, piece)

    def on_call(index: int, number: int, call: ToolCall) -> None:
        on_piece(index, (number, call))

    def submit(images: list[Image.Image]) -> None:
        messages = engine_messages(request, images)
        for index, options in enumerate(choices):
            options |= {"on_text": partial(on_piece, index), "on_tool_call": partial(on_call, index)}
            if request.choices:
                future: Future[Any] = service.engine.choose(messages, request.choices, adapter=options["adapter"])
            else:
                future = service.engine.submit(messages, **options)
            visit.keep(future)
            future.add_done_callback(partial(tell, index))

    async def updates(unfinished: int) -> AsyncIterator[Update]:
        while unfinished:
            index, item = await queue.get()
            if not isinstance(item, Future):
                yield index, item
                continue
            unfinished -= 1
            answer = item.result()
            if isinstance(answer, Choice) and request.stream:
                yield index, answer.text
            service.metrics.tokens.labels("prompt").inc(answer.prompt_tokens)
            service.metrics.tokens.labels("cached").inc(answer.cached_tokens)
            service.metrics.tokens.labels("completion").inc(answer.completion_tokens)
            yield index, answer

    await visit.with_pictures(submit)
    return updates(request.n)


def engine_messages(request: ChatRequest, images: list[Image.Image]) -> list[dict[str, Any]]:
    """They hold decoded pictures only: the engine would take a string for a path."""
    left = iter(images)

    def content(part: Part) -> list[Any]:
        link = part.link
        return [with_detail(next(left), link.detail) for _ in range(link.pictures)] if link else [part.text]

    messages = []
    for message in request.messages:
        parts = [item for part in message.content for item in content(part)]
        calls = [*message.tool_calls, *filter(None, [message.function_call])]
        keys = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        keys |= {"tool_calls": [call.model_dump() for call in calls]} if calls else {}
        messages.append(keys | {"content": parts or [message.refusal or ""]})
    return messages


def with_detail(image: Image.Image, detail: str) -> Image.Image:
    if detail == "low":
        image.thumbnail((LOW_DETAIL_EDGE, LOW_DETAIL_EDGE), Image.Resampling.LANCZOS)
    return image


def engine_options(service: Service, request: ChatRequest, choice: int) -> dict[str, Any]:
    model = service.engine.model
    if request.top_p == 0 or (request.temperature is not None and request.temperature < MIN_TEMPERATURE):
        sampling: dict[str, Any] = {"do_sample": False}
    else:
        sampling = request.model_dump(include={"temperature", "top_p", "top_k", "min_p"})
    length = request.max_tokens or request.max_completion_tokens or model.generation_config.max_new_tokens
    bias = {int(token): shift for token, shift in request.logit_bias.items()}
    if max(bias, default=0) >= (vocab_size := model.config.get_text_config().vocab_size):
        raise Refusal(f"logit_bias names the token {max(bias)}, but the last is {vocab_size - 1}.", "logit_bias")
    return sampling | {
        "max_new_tokens": min(length or ANSWER_TOKENS, service.settings.max_tokens),
        "stop_strings": request.stop or None,
        "seed": None if request.seed is None else request.seed + choice,
        "repetition_penalty": request.repetition_penalty,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "sequence_bias": {(token,): shift for token, shift in bias.items()} or None,
        "logprobs": request.top_logprobs if request.logprobs else None,
        "json_schema": request.response_format.enforced,
        "tools": [{"type": "function", "function": tool.function.model_dump(**DESCRIPTION)} for tool in request.tools],
        **request.model_dump(include={"think", "ignore_eos", "continue_final_message"}),
        **request.model_dump(include={"tool_choice", "parallel_tool_calls"}),
        "adapter": service.adapter(request.model),
    }


class Completion:
    def __init__(self, service: Service, request: ChatRequest, updates: AsyncIterator[Update]) -> None:
        self.engine = service.engine
        self.request = request
        self.updates = updates
        model = request.model or service.name
        self.heading = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        answers = {index: answer async for index, answer in self.updates if isinstance(answer, Answer)}
        choices = [
            {"index": index, "message": answer.message, **await self.ending(answer)}
            for index, answer in sorted(answers.items())
        ]
        return self.heading | {"object": "chat.completion", "choices": choices, "usage": usage(answers.values())}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self.chunks():
                yield event(self.heading | {"object": "chat.completion.chunk"} | chunk)
        except Exception as error:  # the status has been sent, so the stream itself must tell
            refusal = Refusal.of(error)
            if refusal.status_code >= 500:
                logger.exception("An answer failed.")
            yield event(refusal.body())
        yield "data: [DONE]\n\n"

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        answers = []
        unopened = set(range(self.request.n))
        unfinished = {"finish_reason": None, "logprobs": None}
        async for index, item in self.updates:
            if index in unopened:  # no sooner, since clients take the first chunk for the first token
                unopened.remove(index)
                yield {"choices": [{"index": index, "delta": {"role": "assistant", "content": ""}, **unfinished}]}
            if isinstance(item, str):
                yield {"choices": [{"index": index, "delta": {"content": item}, **unfinished}]}
            elif isinstance(item, tuple):
                yield {"choices": [{"index": index, "delta": {"tool_calls": [call_delta(*item)]}, **unfinished}]}
            else:
                answers.append(item)
                yield {"choices": [{"index": index, "delta": {}, **await self.ending(item)}]}
        if self.request.stream_options.include_usage:
            yield {"choices": [], "usage": usage(answers)}

    async def ending(self, answer: Answer) -> dict[str, Any]:
        logprobs = {"content": await logprobs_of(self.engine, answer)} if self.request.logprobs else None
        ending: dict[str, Any] = {"finish_reason": answer.finish_reason, "logprobs": logprobs}
        if isinstance(answer, Choice):
            ending |= {"probability": answer.probability, "probabilities": answer.probabilities}
        return ending


def call_delta(index: int, call: ToolCall) -> dict[str, Any]:
    """Clients join the pieces of every field, so only the first has the name and the id."""
    return {"index": index, **({"function": {"arguments": call.arguments}} if call.arguments else call.to_dict())}


async def logprobs_of(engine: Engine, answer: Answer) -> list[dict[str, Any]]:
    return await run_in_threadpool(logprob_entries, engine, answer.logprobs) if answer.logprobs else []


def logprob_entries(engine: Engine, tokens: list[TokenLogprob]) -> list[dict[str, Any]]:
    tokenizer = engine.processor.tokenizer.backend_tokenizer
    stop_tokens = tuple(listed(engine.model.generation_config.eos_token_id))
    vocab_size = engine.model.config.get_text_config().vocab_size
    # A token may be part of a character, whose bytes the tokenizer itself would not give.
    vocabulary = vocabulary_of(tokenizer, tokenizer.get_vocab_size(), vocab_size, stop_tokens)

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelling = vocabulary.decode_bytes([token_id])
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(spelling), "logprob": max(IMPOSSIBLE, logprob)}

    return [
        entry(token.token_id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}
        for token in tokens
        if token.token_id not in stop_tokens
    ]


def usage(answers: Collection[Answer]) -> dict[str, Any]:
    """The choices share one prompt, which counts once."""
    prompt = max(one.prompt_tokens for one in answers)
    completion = sum(one.completion_tokens for one in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": min(one.cached_tokens for one in answers)},
    }


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
