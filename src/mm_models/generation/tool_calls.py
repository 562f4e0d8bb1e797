"""Answers that call tools: each call is held to its function's schema, and read out of the text as that grows."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ..errors import InputError
from ..integrations.tokenizers import Vocabulary
from ..processing.pieces import any_of
from ..processing.processor import MultimodalProcessor
from ..processing.tools import CallFormat, Tool, functions_of, tool_schemas
from .answer_text import AnswerText
from .structured import GrammarConstraint, JsonSchema, check_answer, parsed, read_schema

ToolChoice = str | Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """One call in an answer.

    Attributes:
        name: The function's.
        arguments: A JSON object, as text. It is unfinished if the answer was cut short.
        id: For the `tool_call_id` of the message with its result.
    """

    name: str
    arguments: str = ""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class ToolOffer(NamedTuple):
    """What an answer may call."""

    tools: list[dict[str, Any]]  # for the prompt
    parameters: dict[str, dict[str, Any]]  # the schema of each function that may be chosen
    format: CallFormat
    is_required: bool


def read_offer(
    processor: MultimodalProcessor[Any], tools: Sequence[Tool] | None, choice: ToolChoice | None, parallel: bool
) -> ToolOffer | None:
    """None if the answer will be text. Then the tools stay out of the prompt, where they would only mislead."""
    schemas = tool_schemas(tools or [])
    functions = functions_of(schemas)
    mode, names = read_choice(choice, list(functions))
    if mode == "required" and not names:
        raise InputError("`tool_choice` asks for a call, but there are no `tools` to choose from.")
    if unknown := [name for name in names if not isinstance(name, str) or name not in functions]:
        raise InputError(f"`tool_choice` names {unknown[0]!r}, which is not among the `tools`.")
    if mode == "none" or not names or (mode == "auto" and not processor.knows_tools):
        return None
    written = processor.call_format()
    # A model that never learnt to call tends to repeat its call until it is cut off.
    if not (parallel and processor.knows_tools) or (isinstance(choice, Mapping) and "function" in choice):
        written = written._replace(joint=None)
    parameters = {name: arguments_schema(name, functions[name].get("parameters")) for name in names}
    return ToolOffer(schemas, parameters, written, mode == "required")


def read_choice(choice: ToolChoice | None, names: list[str]) -> tuple[str, list[str]]:
    """The mode, and the functions to choose from."""
    match choice:
        case None:
            return "auto", names
        case "none" | "auto" | "required":
            return choice, names
        case {"function": {"name": name}}:
            return "required", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": allowed}}:
            return mode, list(functions_of(tool_schemas(allowed)))
    named = '{"type": "function", "function": {"name": ...}}'
    raise InputError(f'`tool_choice` is "none", "auto", "required" or {named}, not {choice!r:.80}.')


def arguments_schema(name: str, parameters: JsonSchema | None) -> dict[str, Any]:
    schema = parsed(parameters or {"properties": {}}, f"The schema of {name!r}")
    if schema.setdefault("type", "object") != "object":
        raise InputError(f"The parameters of {name!r} must have the type 'object'.")
    return schema


def without_turns_end(offer: ToolOffer, tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> CallFormat:
    """A template writes the stop token after a call, and often a line break."""
    stops = any_of(filter(None, map(tokenizer.id_to_token, stop_tokens)))
    return offer.format._replace(closing=re.split(stops, offer.format.closing)[0].rstrip())


def decoder(offer: ToolOffer, processor: MultimodalProcessor[Any]) -> Callable[[Sequence[int]], str]:
    """It shows the special tokens that mark a call, which an answer's text would lack."""
    marking = "".join(filter(None, (offer.format.opening, offer.format.between, offer.format.joint)))
    return partial(processor.decode_answer, keep=Vocabulary.of(processor.tokenizer).spelled_in(marking))


class CallConstraint(GrammarConstraint):
    """If no call is required, the answer is free until it names a function in the form of a call."""

    subject = "`tools`"

    def __init__(
        self,
        offer: ToolOffer,
        schema: JsonSchema | None,
        processor: MultimodalProcessor[Any],
        vocab_size: int,
        stop_tokens: Sequence[int],
    ) -> None:
        tokenizer, self.decode = processor.tokenizer.backend_tokenizer, decoder(offer, processor)
        self.added = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        written = without_turns_end(offer, tokenizer, stop_tokens)
        super().__init__(self.grammar(offer, written, schema), tokenizer, vocab_size, stop_tokens)
        self.is_free = not offer.is_required and schema is None
        self.heading = re.compile(
            f"{re.escape(written.opening)}(?:{any_of(offer.parameters)}){re.escape(written.between[0])}"
        )
        self.window = max(len(f"{written.opening}{name} ".encode()) for name in offer.parameters) + 1  # in tokens
        self.recent: list[int] = []

    def grammar(self, offer: ToolOffer, written: CallFormat, schema: JsonSchema | None) -> str:
        more = f"({self.literal(written.joint)} call)*" if written.joint else ""
        calls = [f"{self.literal(name + written.between)} arguments_{n}" for n, name in enumerate(offer.parameters)]
        rules = [f"calls: {self.literal(written.opening)} call {more} {self.literal(written.closing)}"]
        rules.append(f"call: {' | '.join(calls)}")
        for number, (name, parameters) in enumerate(offer.parameters.items()):
            # Others wrote these schemas, so a keyword that decoding cannot follow is left to the validator.
            followed = read_schema(parameters, f"The schema of {name!r}", lenient=True)
            rules.append(f"arguments_{number}: %json {json.dumps(followed)}")
        if offer.is_required or schema is None:
            return "\n".join(['start: " "? calls', *rules])
        return "\n".join(['start: " "? (calls | value)', f"value: %json {json.dumps(read_schema(schema))}", *rules])

    def chunks(self, text: str) -> list[str]:
        """Templates mark calls with added tokens, such as <tool_call>. These stand apart."""
        return [chunk for chunk in re.split(f"({any_of(name for name in self.added if name in text)})", text) if chunk]

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.added[chunk]}]>" if chunk in self.added else json.dumps(chunk, ensure_ascii=False)
            for chunk in self.chunks(text)
        )

    def allowed_after(self, tokens: list[int] | None, rows: int) -> Tensor:
        if not self.is_free:
            return super().allowed_after(tokens, rows)
        self.recent = [*self.recent, *(tokens or [])][-self.window :]
        text = self.decode(self.recent)
        if begun := self.heading.search(text):
            self.recent, matcher = [], self.fresh.deep_copy()
            ids = [
                [self.added[chunk]] if chunk in self.added else self.vocabulary.greedy_tokenize(chunk)
                for chunk in self.chunks(text[begun.start() :])
            ]
            if matcher.consume_tokens([token for own in ids for token in own]):
                self.is_free, self.rows = False, [matcher]
                return self.allowed(matcher)[None]
        return torch.ones(rows, self.vocab_size, dtype=torch.bool)


class CallingText(AnswerText):
    """Gives out the text before the first call. The calls go to `calls`, and piece by piece to `news`."""

    def __init__(
        self,
        offer: ToolOffer,
        processor: MultimodalProcessor[Any],
        stop_strings: Sequence[str],
        continued: Sequence[int] | None = None,
    ) -> None:
        opening, between, _, joint = offer.format
        self.first = {f"{opening}{name}{between}".strip(): name for name in offer.parameters}
        self.further = {f"{joint}{name}{between}".strip(): name for name in offer.parameters if joint}
        # Where a call is required, there is no text for a stop string to end.
        ends = [*self.first, *([] if offer.is_required else stop_strings)]
        super().__init__(decoder(offer, processor), ends, continued)
        self.offer = offer
        self.news: list[tuple[int, ToolCall]] = []  # a call's index, and the call with a piece of its arguments
        self.calls: list[ToolCall] = []
        self.scanner: ObjectScanner | None = None  # within a call's arguments

    def release(self, new: str, is_last: bool) -> str:
        ready = ""
        if self.calls:
            self.held += new
        else:
            ready = super().release(new, is_last and not self.offer.is_required)
        while (self.stopped or self.calls) and (self.scanner or self.opens_call()) and self.read_arguments():
            pass
        return ready

    def opens_call(self) -> bool:
        rest = self.held.lstrip()
        for heading, name in (self.further if self.calls else self.first).items():
            if rest.startswith(heading):
                self.held, self.stopped, self.scanner = rest.removeprefix(heading), False, ObjectScanner()
                self.calls.append(ToolCall(name))
                self.news.append((len(self.calls) - 1, self.calls[-1]))
                return True
        return False

    def read_arguments(self) -> bool:
        """Whether they are whole."""
        assert self.scanner is not None
        call = self.calls[-1]
        text = self.held if call.arguments else self.held.lstrip()
        end = self.scanner.end_in(text)
        piece, self.held = (text, "") if end is None else (text[:end], text[end:])
        if piece:
            self.calls[-1] = replace(call, arguments=call.arguments + piece)
            self.news.append((len(self.calls) - 1, replace(call, arguments=piece)))
        self.scanner = self.scanner if end is None else None
        return end is not None

    def take_news(self) -> list[tuple[int, ToolCall]]:
        news, self.news = self.news, []
        return news

    def checked_calls(self, are_whole: bool) -> list[ToolCall]:
        for call in self.calls if are_whole else ():
            check_answer(call.arguments, self.offer.parameters[call.name], f"the schema of {call.name!r}")
        return self.calls


class ObjectScanner:
    """Finds where a JSON object ends, in text that comes in pieces."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = self.is_escaped = False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self.is_escaped:
                self.is_escaped = False
            elif character == '"':
                self.in_string = not self.in_string
            elif self.in_string:
                self.is_escaped = character == "\\"
            elif character in "{}":
                self.depth += 1 if character == "{" else -1
                if not self.depth:
                    return index + 1
        return None
