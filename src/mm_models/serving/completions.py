"""Answers as OpenAI writes them: one object, or a stream of chunks."""

import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection
from typing import Any

from starlette.concurrency import run_in_threadpool

from ..core.text_generation import listed
from ..engine.request import Answer
from ..generation.structured import vocabulary_of
from .chat import Update
from .fields import ChatRequest
from .refusals import Refusal
from .service import Service

IMPOSSIBLE = -9999.0  # OpenAI's log-probability in place of minus infinity, which JSON lacks

logger = logging.getLogger(__name__)


class Completion:
    def __init__(self, service: Service, request: ChatRequest, updates: AsyncIterator[Update]) -> None:
        self.engine, self.request, self.updates = service.engine, request, updates
        self.heading = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": service.name}

    async def whole(self) -> dict[str, Any]:
        answers = {index: answer async for index, answer in self.updates if isinstance(answer, Answer)}
        choices = [
            {"index": index, "message": {"role": "assistant", "content": answer.text}, **await self.ending(answer)}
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
        answers, unfinished = [], {"finish_reason": None, "logprobs": None}
        for index in range(self.request.n):
            yield {"choices": [{"index": index, "delta": {"role": "assistant", "content": ""}, **unfinished}]}
        async for index, item in self.updates:
            if isinstance(item, str):
                yield {"choices": [{"index": index, "delta": {"content": item}, **unfinished}]}
            else:
                answers.append(item)
                yield {"choices": [{"index": index, "delta": {}, **await self.ending(item)}]}
        if self.request.stream_options.include_usage:
            yield {"choices": [], "usage": usage(answers)}

    async def ending(self, answer: Answer) -> dict[str, Any]:
        logprobs = {"content": await run_in_threadpool(self.logprobs, answer)} if self.request.logprobs else None
        return {"finish_reason": answer.finish_reason, "logprobs": logprobs}

    def logprobs(self, answer: Answer) -> list[dict[str, Any]]:
        model, tokenizer = self.engine.model, self.engine.processor.tokenizer.backend_tokenizer
        stop_tokens = tuple(listed(model.generation_config.eos_token_id))
        classes = model.config.get_text_config().vocab_size
        # A token may be part of a character, whose bytes the tokenizer itself would not give.
        vocabulary = vocabulary_of(tokenizer, tokenizer.get_vocab_size(), classes, stop_tokens)

        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            spelling = vocabulary.decode_bytes([token_id])
            text = spelling.decode(errors="backslashreplace")
            return {"token": text, "bytes": list(spelling), "logprob": max(IMPOSSIBLE, logprob)}

        return [
            entry(token.token_id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}
            for token in answer.logprobs or []
            if token.token_id not in stop_tokens
        ]


def usage(answers: Collection[Answer]) -> dict[str, Any]:
    """The choices share one prompt, which counts once."""
    prompt, completion = max(one.prompt_tokens for one in answers), sum(one.completion_tokens for one in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": min(one.cached_tokens for one in answers)},
    }


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
