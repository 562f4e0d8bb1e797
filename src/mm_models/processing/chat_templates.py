"""A conversation written by a Jinja chat template, as the same pieces that a built-in format gives.

A template returns one string, in which its own control tokens and a user's look alike. So before rendering, a mark is
put into each control token's name in the users' texts. The names that are still whole afterwards are the template's.
Two more marks show where answers start and stop. No mark reaches the tokenizer.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any, SupportsIndex

from jinja2 import TemplateError

from ..errors import InputError
from ..integrations.tokenizers import Vocabulary
from ..integrations.transformers_processing import compile_template
from .messages import Conversation, Message
from .pieces import ImagePart, Piece, Text, Token, any_of

# Sets `chat.turns`. Each turn has a `role` and `parts`: a string for each text, and none for each picture.
READ_TURNS = """\
{%- set chat = namespace(turns=[], parts=[], system=none) -%}
{%- for message in messages -%}
  {%- if message['content'] is string -%}
    {%- set chat.parts = [message['content']] -%}
  {%- else -%}
    {%- set chat.parts = [] -%}
    {%- for part in message['content'] -%}
      {%- set chat.parts = chat.parts + [part['text'] if part['type'] == 'text' else none] -%}
    {%- endfor -%}
  {%- endif -%}
  {%- set chat.turns = chat.turns + [{'role': message['role'], 'parts': chat.parts}] -%}
{%- endfor -%}
"""
# As `messages.split_system`: moves an opening system turn to `chat.system`.
SPLIT_SYSTEM = """\
{%- if chat.turns[0].role == 'system' -%}
  {%- set chat.system = chat.turns[0].parts | join('\\n') -%}
  {%- set chat.turns = chat.turns[1:] -%}
{%- endif -%}
"""
# As `messages.fold_system`: puts `chat.system` before the first user text.
FOLD_SYSTEM = """\
{%- if chat.system -%}
  {%- set is_user = chat.turns[0].role == 'user' -%}
  {%- set chat.parts = [] -%}
  {%- for part in (chat.turns[0].parts if is_user else []) -%}
    {%- set chat.parts = chat.parts + [chat.system ~ '\\n\\n' ~ part if chat.system and part is string else part] -%}
    {%- set chat.system = none if part is string else chat.system -%}
  {%- endfor -%}
  {%- set opening = {'role': 'user', 'parts': chat.parts + ([chat.system] if chat.system else [])} -%}
  {%- set chat.turns = [opening] + (chat.turns[1:] if is_user else chat.turns) -%}
{%- endif -%}
"""

IF_TOOLS = (
    "{%- if tools or messages | selectattr('tool_calls') | list"
    " or messages | selectattr('role', 'in', ['tool', 'ipython']) | list -%}\n"
)
ELSE_BUILT_IN = "{%- else -%}{#- A conversation without tools -#}\n"
END_IF = "{%- endif -%}\n"


def fingerprint(template: str) -> str:
    """How a family names its published templates, which are others' work and so are not copied here."""
    return sha256(template.strip().replace("\r\n", "\n").encode()).hexdigest()[:16]


def with_tools(template: str, tool_template: str) -> str:
    """One template that hands conversations with tools to the second."""
    return IF_TOOLS + tool_template + ELSE_BUILT_IN + template + END_IF


def split_tools(template: str) -> tuple[str, str | None]:
    """The opposite of `with_tools`."""
    pattern = "(.*)".join(map(re.escape, (IF_TOOLS, ELSE_BUILT_IN, END_IF)))
    match = re.fullmatch(pattern, template, re.DOTALL)
    return (match[2], match[1]) if match else (template, None)


class TextContent(str):
    """One text, which also acts as a list of one part: given the wrong form, a template may silently write nothing."""

    def __iter__(self) -> Iterator[Any]:
        yield {"type": "text", "text": str(self)}

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return str(self)[index] if isinstance(index, slice) else list(iter(self))[index]


class MixedContent(list[dict[str, str]]):
    """Typed parts. Used as a string, they are their texts with `image_token` for each picture."""

    def __init__(self, parts: list[dict[str, str]], image_token: str) -> None:
        super().__init__(parts)
        self.spelled = "".join(part.get("text", image_token) for part in parts)

    def __str__(self) -> str:
        return self.spelled

    def __add__(self, other: Any) -> Any:
        return self.spelled + other if isinstance(other, str) else list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + (self.spelled if isinstance(other, str) else list(self))

    def __contains__(self, item: object) -> bool:
        return item in self.spelled if isinstance(item, str) else super().__contains__(item)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.spelled, name)  # strip, split and the like


GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(generation|endgeneration)\s*([-+]?)%\}")
# Marks are taken from the rarest ideographs, which survive `repr`, `trim` and changes of case.
MARK_CODES = range(0x20000, 0x110000)

Span = tuple[int, int]


class TemplatePrompt:
    """One conversation under one template. `is_control` names the special tokens that no text may spell."""

    def __init__(
        self,
        template: str,
        conversation: Conversation,
        variables: Mapping[str, Any],
        named_tokens: Mapping[str, Any],
        vocabulary: Vocabulary,
        image_token: str,
        is_control: Callable[[str], bool],
    ) -> None:
        self.template = template
        self.vocabulary = vocabulary
        self.image_token = image_token
        self.is_control = is_control
        used = set(template + repr(variables) + "".join("".join(m.texts) + repr(m.extras) for m in conversation))
        marks = (chr(code) for code in MARK_CODES if chr(code) not in used)
        self.guard, self.start_mark, self.stop_mark = (next(marks, "") for _ in range(3))
        if not self.stop_mark:
            raise InputError("The conversation uses nearly every Unicode character, which no template can be given.")
        self.variables = {**named_tokens, **self.guarded(variables)}
        self.conversation = [self.guarded_message(message) for message in conversation]

    def guarded_message(self, message: Message) -> Message:
        parts = tuple(map(self.guarded, message.parts))
        return replace(message, parts=parts, extras=self.guarded(message.extras))

    def guarded(self, value: Any) -> Any:
        """The value with the guard after the first character of each control token's name in it."""
        if isinstance(value, Mapping):
            return {self.guarded(key): self.guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guarded(item) for item in value]
        if not isinstance(value, str):
            return value
        # A template may join this text to the next, or change its case.
        if self.vocabulary.ends_unfinished(value.rstrip()):
            value = before_trailing_space(value, self.guard)
        names = filter(self.is_control, self.vocabulary.spelled_in_any_case(value))
        return re.sub(f"(?={any_of(names)})(.)", rf"\1{self.guard}", value, flags=re.IGNORECASE | re.DOTALL)

    def as_dict(self, message: Message) -> dict[str, Any]:
        parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in message.parts]
        is_one_text = len(parts) == len(message.texts) == 1
        content = TextContent(message.texts[0]) if is_one_text else MixedContent(parts, self.image_token)
        return {"role": message.role, "content": content, **message.extras}

    def render(self, conversation: Conversation, add_generation_prompt: bool, template: str | None = None) -> str:
        try:
            return compile_template(template or self.template).render(
                {"tools": None, "documents": None} | self.variables,
                messages=list(map(self.as_dict, conversation)),
                add_generation_prompt=add_generation_prompt,
                mm_marks={"generation": self.start_mark, "endgeneration": self.stop_mark},
            )
        except (TemplateError, TypeError, LookupError) as error:
            reason = self.unguarded(str(error))
            raise InputError(f"The chat template cannot write this conversation: {reason}") from error

    def pieces(self, add_generation_prompt: bool, continues: bool, labelled: bool) -> list[Piece]:
        """Each picture is a bare `ImagePart`. Answers are looked for only if `labelled`, since that takes longer."""
        prompt = self.render(self.conversation, add_generation_prompt)
        answers = self.answer_spans(prompt, add_generation_prompt) if labelled else []
        if continues:
            prompt = prompt[: self.end_of_last_text(prompt)]
        pieces: list[Piece] = []
        done = 0
        for start, stop in answers:
            pieces += [*self.parse(prompt[done:start], False), *self.parse(prompt[max(done, start) : stop], True)]
            done = max(done, stop)
        return pieces + list(self.parse(prompt[done:], False))

    def parse(self, text: str, is_answer: bool) -> Iterator[Piece]:
        names = any_of(self.vocabulary.spelled_in(text))
        for index, chunk in enumerate(re.split(f"({names})(?!{self.guard})", text)):
            if index % 2:
                yield ImagePart() if chunk == self.image_token else Token(chunk, is_answer)
            elif chunk:
                yield Text(self.unguarded(chunk), is_answer, literal=True)

    def unguarded(self, text: str) -> str:
        return text.replace(self.guard, "").replace(json.dumps(self.guard).strip('"'), "")

    def answer_spans(self, prompt: str, add_generation_prompt: bool) -> list[Span]:
        if GENERATION_TAG.search(self.template):
            # Block tags on both sides keep the template's rules for whitespace as they were.
            marking = GENERATION_TAG.sub(r"{%\1 if true %}{{ mm_marks.\2 }}{% endif \3%}", self.template)
            return self.spans_in(self.render(self.conversation, add_generation_prompt, marking), prompt)
        spans = []
        for index in (index for index, message in enumerate(self.conversation) if message.is_answer):
            found = self.added_by(index, prompt) or self.marked(index, prompt, add_generation_prompt)
            spans += [self.up_to_end_token(span, prompt) for span in found]
        return spans

    def added_by(self, index: int, prompt: str) -> list[Span]:
        """What an answer adds to the generation prompt before it, if the template writes turn after turn."""
        before = self.conversation[:index]
        try:
            asked, answered = self.render(before, True), self.render(self.conversation[: index + 1], False)
            has_cue = asked != self.render(before, False)
        except InputError:
            return []
        if not (prompt.startswith(answered) and answered.startswith(asked)):
            return []
        opening = "".join(self.conversation[index].texts[:1]).strip()
        holds_header = not has_cue and not answered[len(asked) :].lstrip().startswith(opening)
        return [] if holds_header else [(len(asked), len(answered))]

    def marked(self, index: int, prompt: str, add_generation_prompt: bool) -> list[Span]:
        """Where the template puts a message's texts, without their outer whitespace."""
        parts = list(self.conversation[index].parts)
        texts = {place: part for place, part in enumerate(parts) if isinstance(part, str) and part.strip()}
        if not texts:
            if self.conversation[index].extras.get("tool_calls"):
                raise cannot_find_answers()
            return []
        first, last = min(texts), max(texts)
        texts[first] = re.sub(r"(?=\S)", self.start_mark, texts[first], count=1)
        texts[last] = before_trailing_space(texts[last], self.stop_mark)
        conversation = list(self.conversation)
        conversation[index] = replace(conversation[index], parts=tuple(texts.get(i, p) for i, p in enumerate(parts)))
        return self.spans_in(self.render(conversation, add_generation_prompt), prompt)

    def spans_in(self, marked: str, prompt: str) -> list[Span]:
        """Where the marks would be in the prompt."""
        chunks = re.split(f"({self.start_mark}|{self.stop_mark})", marked)
        if "".join(chunks[::2]) != prompt:
            raise cannot_find_answers()
        spans = []
        start = position = 0
        for text, mark in zip(chunks[::2], chunks[1::2], strict=False):
            position += len(text)
            if mark == self.stop_mark:
                spans.append((start, position))
            start = position
        return spans

    def up_to_end_token(self, span: Span, prompt: str) -> Span:
        """An answer stops with the token that ends its turn: not before it, and not after the line break behind it."""
        start, stop = span
        names = any_of([name for name in self.vocabulary.spelled_in(prompt) if self.is_control(name)])
        if closed := re.search(rf"({names})\s*\Z", prompt[start:stop]):
            return start, start + closed.end(1)
        closing = re.compile(rf"\s*(?!{re.escape(self.image_token)})({names})").match(prompt, stop)
        return start, closing.end() if closing else stop

    def end_of_last_text(self, prompt: str) -> int:
        last = self.conversation[-1]
        if not "".join(last.texts).strip():
            marked = self.render([*self.conversation[:-1], replace(last, parts=(*last.parts, self.stop_mark))], False)
            return len(marked.partition(self.stop_mark)[0])
        if not (spans := self.marked(len(self.conversation) - 1, prompt, False)):
            raise InputError("continue_final_message needs a template that writes the last message.")
        stop = spans[-1][1]
        space = last.texts[-1][len(last.texts[-1].rstrip()) :]
        return stop + len(space) if prompt.startswith(space, stop) else stop


def before_trailing_space(text: str, mark: str) -> str:
    """The text with the mark where `trim` leaves it next to the last word."""
    words = text.rstrip()
    return words + mark + text[len(words) :]


def cannot_find_answers() -> InputError:
    return InputError(
        "Cannot tell where this chat template writes the answers. Put {% generation %} and {% endgeneration %} "
        "around what the model should learn."
    )
