"""OpenAI's Responses API, without stored state. A request is answered as the chat request that means the same."""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from itertools import count
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from ..engine.request import Answer
from ..generation.tool_calls import ToolCall
from .chat import AnswerPiece, Update, event, logprobs_of
from .fields import MAX_MESSAGES, MAX_TOOLS, Call, CalledFunction, ChatMessage, Fields, ImageUrl, Part, links_in
from .refusals import Refusal
from .requests import AnswerRequest, ChatRequest, Function, NamedSchema, OfferedTool, Positive, ResponseFormat
from .service import Service

LOGPROBS = "message.output_text.logprobs"
STATE_FIELDS = ("previous_response_id", "conversation")
ITEM_FIELDS = {
    "message": {"role", "content"},
    "function_call": {"call_id", "name", "arguments"},
    "function_call_output": {"call_id", "output"},
}

logger = logging.getLogger(__name__)


class InputPart(Part):
    harmless = (*Part.harmless, "annotations", "logprobs", "parsed")  # of an answer that is sent back

    @model_validator(mode="before")
    @classmethod
    def in_chats_words(cls, given: Any) -> Any:
        match given:
            case {"type": "input_text" | "output_text", **rest}:
                return {"type": "text", **rest}
            case {"type": "input_image", "image_url": str(url), **rest}:
                return {"type": "image_url", "image_url": {"url": url, "detail": rest.pop("detail", None)}, **rest}
            case {"type": "input_image"}:
                raise ValueError("A picture needs its image_url, since this server stores no files")
            case {"type": "input_file", "file_url": str(url), **rest} if not rest.get("file_data"):
                return {"type": "file", "file": {**rest, "file_data": url}}
            case {"type": "input_file", **rest}:
                return {"type": "file", "file": rest}
        return given


InputParts = Annotated[list[InputPart], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class InputItem(Fields):
    harmless = ("id", "status", "phase", "parsed_arguments")

    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: InputParts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: InputParts | None = None

    @field_validator("content", "output", mode="before")
    @classmethod
    def bare_text(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def holds_its_type(self) -> Self:
        given = self.model_fields_set - {"type"} - ({"name"} - ITEM_FIELDS[self.type])
        if given != ITEM_FIELDS[self.type]:
            raise ValueError(f"An item of type {self.type} holds {' and '.join(sorted(ITEM_FIELDS[self.type]))}")
        return self


class FunctionTool(Function):
    neutral = {"defer_loading": (False,)}
    harmless = (*Function.harmless, "output_schema")

    type: Literal["function"]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] = Field(default={}, alias="schema")

    @model_validator(mode="after")
    def has_its_schema(self) -> Self:
        if (self.type == "json_schema") != ("definition" in self.model_fields_set):
            raise ValueError("The type json_schema and the field schema go together")
        return self


class TextSettings(Fields):
    neutral = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text")


class ResponsesRequest(AnswerRequest):
    neutral = AnswerRequest.neutral | {
        "background": (False,),
        "truncation": ("disabled",),
        "reasoning": ({}, {"effort": "none"}),
    }
    harmless = (*AnswerRequest.harmless, "stream_options", "max_tool_calls")  # the last limits OpenAI's own tools

    input: Annotated[list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: Positive | None = None
    text: TextSettings = TextSettings()
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    include: list[str] = []  # all but the log-probabilities are parts of items that never occur here
    metadata: JsonValue = None

    @model_validator(mode="before")
    @classmethod
    def without_state(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if name := next(filter(given.get, STATE_FIELDS), None):
            message = f"This server stores nothing, so it has no {name}. Send the whole conversation as input."
            raise Refusal(message, name, code="unsupported_parameter")
        is_text = isinstance(given.get("input"), str)
        return given | {"input": [{"role": "user", "content": given["input"]}]} if is_text else given

    def links(self) -> Mapping[str, ImageUrl]:
        holders = {
            f"input[{index}].{name}": getattr(item, name) or []
            for index, item in enumerate(self.input)
            for name in ("content", "output")
        }
        return links_in(holders)

    def messages(self) -> list[ChatMessage]:
        messages = [ChatMessage.read({"role": "system", "content": self.instructions})] if self.instructions else []
        for item in self.input:
            if item.type == "function_call":
                if not messages or messages[-1].role != "assistant":
                    messages.append(ChatMessage(role="assistant", tool_calls=[]))
                function = CalledFunction(name=item.name or "", arguments=item.arguments or "")
                messages[-1].tool_calls.append(Call(id=item.call_id, function=function))
            else:
                parts: list[Part] = [*(item.content or item.output or ())]
                role = item.role or "tool"
                messages.append(ChatMessage.model_construct(role=role, content=parts, tool_call_id=item.call_id))
        return messages

    def as_chat(self) -> ChatRequest:
        fields = {name: getattr(self, name) for name in AnswerRequest.model_fields}
        match self.tool_choice:
            case {"type": "function", "name": name}:
                fields["tool_choice"] = {"type": "function", "function": {"name": name}}
            case {"type": "allowed_tools"}:
                fields["tool_choice"] = {"type": "allowed_tools", "allowed_tools": self.tool_choice}
        form = self.text.format
        return ChatRequest.model_construct(
            messages=self.messages(),
            max_tokens=self.max_output_tokens,
            logprobs=LOGPROBS in self.include or self.top_logprobs > 0,
            response_format=ResponseFormat(type=form.type, json_schema=form if form.type == "json_schema" else None),
            tools=[OfferedTool(type="function", function=tool) for tool in self.tools],
            **fields,
        )


class ModelResponse:
    """The answer's text is one item of the output, and each call is another."""

    def __init__(self, service: Service, request: ResponsesRequest, updates: AsyncIterator[Update]) -> None:
        self.engine = service.engine
        self.request = request
        self.updates = updates
        self.message_id = f"msg_{secrets.token_hex(12)}"
        self.item_ids: list[str] = []  # of those that the stream has announced
        form = request.text.format
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"}
        self.response: dict[str, Any] = request.model_dump(include=echoed | {"temperature", "top_p"}) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model or service.name,
            "status": "in_progress",
            "store": False,
            "output": [],
            "text": {"format": {name.replace("definition", "schema"): value for name, value in form if value}},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def whole(self) -> dict[str, Any]:
        (answer,) = [item async for _, item in self.updates if isinstance(item, Answer)]
        return await self.finished(answer)

    async def finished(self, answer: Answer) -> dict[str, Any]:
        is_cut = answer.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        output = list(map(call_item, answer.tool_calls))
        if answer.text or not output:
            output.insert(0, self.message_item([text_item(answer.text, await logprobs_of(self.engine, answer))]))
        return self.response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [item | {"status": status if item is output[-1] else "completed"} for item in output],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def message_item(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {"type": "message", "id": self.message_id, "role": "assistant", "content": content}

    async def events(self) -> AsyncIterator[str]:
        numbers = count()
        async for kind, content in self.news():
            yield f"event: {kind}\n" + event({"type": kind, "sequence_number": next(numbers), **content})

    async def news(self) -> AsyncIterator[tuple[str, dict[str, Any]]]:
        try:
            async for _, item in self.updates:
                if not self.item_ids:  # no sooner, since clients take the first event for the first token
                    yield "response.created", {"response": self.response}
                    yield "response.in_progress", {"response": self.response}
                for news in self.endings(await self.finished(item)) if isinstance(item, Answer) else self.piece(item):
                    yield news
        except Exception as error:  # the status has been sent, so the stream itself must tell
            refusal = Refusal.of(error)
            if refusal.status_code >= 500:
                logger.exception("An answer failed.")
            fault = refusal.body()["error"]
            yield "error", {"error": fault, **{key: fault[key] for key in ("code", "message", "param")}}

    def piece(self, piece: AnswerPiece) -> Iterator[tuple[str, dict[str, Any]]]:
        item = self.message_item([]) if isinstance(piece, str) else call_item(piece[1])
        yield from self.opening(item)
        if isinstance(piece, str):
            yield "response.output_text.delta", self.place(item) | {"content_index": 0, "delta": piece, "logprobs": []}
        elif item["arguments"]:
            yield "response.function_call_arguments.delta", self.place(item) | {"delta": item["arguments"]}

    def opening(self, item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        if item["id"] in self.item_ids:
            return
        self.item_ids.append(item["id"])
        begun: dict[str, Any] = item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
        yield "response.output_item.added", {"output_index": len(self.item_ids) - 1, "item": begun}
        if "content" in item:
            yield "response.content_part.added", self.place(item) | {"content_index": 0, "part": text_item("", [])}

    def endings(self, response: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        for index, item in enumerate(response["output"]):
            yield from self.opening(item)
            place = self.place(item)
            for part in item.get("content", ()):
                place["content_index"] = 0
                yield "response.output_text.done", place | {"text": part["text"], "logprobs": part["logprobs"]}
                yield "response.content_part.done", place | {"part": part}
            if "arguments" in item:
                yield "response.function_call_arguments.done", place | {key: item[key] for key in ("name", "arguments")}
            yield "response.output_item.done", {"output_index": index, "item": item}
        yield f"response.{response['status']}", {"response": response}

    def place(self, item: dict[str, Any]) -> dict[str, Any]:
        return {"item_id": item["id"], "output_index": self.item_ids.index(item["id"])}


def text_item(text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def call_item(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"type": "function_call", "id": f"fc_{call.id.removeprefix('call_')}", "call_id": call.id, **function}
