"""Conversations to prompts: in the family's built-in format, or by a chat template that is not the published one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..errors import InputError, cannot_draw, cannot_edit
from ..integrations.tokenizers import Vocabulary, is_special
from ..integrations.transformers_processing import template_variables
from .chat_templates import TemplatePrompt, fingerprint, split_tools, with_tools
from .image_batch import Purpose
from .messages import Conversation, alternating
from .pieces import ImagePart, Piece, Token
from .prompt_format import FamilySettings, PromptFormat, Request, has_image_answer
from .tools import CallFormat, described, for_template, in_plain_words, tool_schemas

ChatTemplate = str | dict[str, str]  # one, or several by name


class PromptWriter(PromptFormat[FamilySettings]):
    published_template: str | None = None  # the checkpoint's, where the built-in format stands in for it

    @property
    def chat_template(self) -> ChatTemplate:
        """The checkpoint's own template or an assigned one. Otherwise the built-in format, spelt in Jinja."""
        template = self.tokenizer.chat_template
        if not self.is_built_in(template):
            return template
        return with_tools(self.format_template(), self.tool_template) if self.tool_template else self.format_template()

    @chat_template.setter
    def chat_template(self, template: ChatTemplate | None) -> None:
        self.tokenizer.chat_template = template
        if isinstance(template, str) and self.is_built_in(template):
            is_published = fingerprint(template) in self.published_templates
            self.published_template = template if is_published else split_tools(template)[1]
        self.tokenizer.chat_template = self.chat_template  # some libraries read the tokenizer's

    @property
    def tool_template(self) -> str | None:
        """The published template, if the authors use it for conversations with tools."""
        template = self.published_template
        return template if self.publishes_tools and template and "tools" in template else None

    def template_to_save(self) -> ChatTemplate:
        return self.chat_template

    def is_built_in(self, template: ChatTemplate | None) -> bool:
        if not isinstance(template, str):
            return template is None
        return self.is_format_template(split_tools(template)[0]) or fingerprint(template) in self.published_templates

    def own_template(self, choice: str | None, has_tools: bool) -> str | None:
        """The template to render, or None for the built-in format. `choice` is a template or the name of one."""
        template = self.tokenizer.chat_template
        if isinstance(template, dict):
            choice = choice or ("tool_use" if has_tools and "tool_use" in template else "default")
            if choice == "default" and choice not in template:
                raise InputError(f"There is no default chat template. Pass chat_template= one of {sorted(template)}.")
            choice = template.get(choice, choice)
        template = template if choice in (None, "default") else choice
        return None if self.is_built_in(template) else template

    def template_variables(self, choice: str | None, has_tools: bool) -> frozenset[str]:
        template = self.own_template(choice, has_tools) or self.tool_template
        return template_variables(template) if template else frozenset()

    @property
    def knows_tools(self) -> bool:
        """Whether the model can be left to choose between text and a call."""
        return self.settings.auto_tool_choice or "tools" in self.template_variables(None, has_tools=True)

    def call_format(self, template: str | None = None) -> CallFormat:
        """How the model's calls are written."""
        template = template or self.own_template(None, has_tools=True) or self.tool_template
        if template is None or "tool_calls" not in template:
            return CallFormat()

        def render(conversation: Conversation, add_generation_prompt: bool) -> str:
            return self.template_prompt(template, [], {}).render(conversation, add_generation_prompt)

        return CallFormat.of_template(render) or CallFormat(joint=None)

    def write(self, conversation: Conversation, request: Request) -> list[Piece]:
        """The whole prompt, or the reason why this family cannot do what it asks."""
        self.check(conversation, request)
        conversation = self.with_videos_read(conversation)
        has_tools = "tools" in request.variables or any(message.uses_tools for message in conversation)
        template = self.own_template(request.template, has_tools)
        if template is None and (has_tools or request.variables):
            template = self.tool_template
        if has_tools:
            conversation, request = self.with_tool_use(template, conversation, request)
        if template is not None:
            try:
                return self.write_by_template(template, conversation, request)
            except InputError:  # many refuse a system message, or two turns of one role
                if (turns := alternating(conversation, request.add_generation_prompt)) == conversation:
                    raise
            return self.write_by_template(template, turns, request)
        if unknown := next(iter(request.variables), None):
            raise InputError(f"{self.family}'s prompt format has no {unknown}. Set a chat_template that has.")
        start: list[Piece] = [Token(self.start_token)] if self.start_token else []
        pieces = start + self.render(conversation, request)
        return left_open(pieces) if request.continue_final_message else pieces

    def with_videos_read(self, conversation: Conversation) -> Conversation:
        images = sum(type(part) is ImagePart for message in conversation for part in message.parts)
        read = []
        for message in conversation:
            read.append(replace(message, parts=tuple(self.with_frames(message.parts, images))))
            images += len(read[-1].images) - sum(type(part) is ImagePart for part in message.parts)
        return read

    def with_tool_use(
        self, template: str | None, conversation: Conversation, request: Request
    ) -> tuple[Conversation, Request]:
        """Of the tools, the calls and their results, whatever the template cannot print is put into the texts."""
        variables = dict(request.variables)
        own = [tool for message in conversation for tool in tool_schemas(message.extras.get("tools", []))]
        tools = variables.pop("tools", own)
        has_calls = any("tool_calls" in message.extras for message in conversation)
        if template is None or (has_calls and "tool_calls" not in template):
            conversation = in_plain_words(conversation)
        else:
            conversation = list(for_template(conversation, has_calls and self.call_format(template).joint is None))
        if tools and template and "tools" in template_variables(template):
            variables["tools"] = tools
            if next((turn.is_answer for turn in conversation if turn.role != "system"), False):
                conversation = alternating(conversation, False)  # Llama's takes the first turn for the user's
        elif tools:
            conversation = described(conversation, tools)
        return conversation, replace(request, variables=variables)

    def check(self, conversation: Conversation, request: Request) -> None:
        draws = request.draws or has_image_answer(conversation)
        if draws and not self.can_draw:
            raise cannot_draw(self.family)
        if draws and not self.can_edit and any(turn.images for turn in conversation if not turn.is_answer):
            raise cannot_edit(self.family)
        if request.think and not self.can_think:
            raise InputError(f"{self.family} has no think mode. BAGEL has.")
        if request.continue_final_message and request.add_generation_prompt:
            raise InputError("Pass either add_generation_prompt or continue_final_message.")
        if request.continue_final_message and not conversation[-1].is_answer:
            raise InputError("continue_final_message needs an assistant message at the end.")

    def write_by_template(self, template: str, conversation: Conversation, request: Request) -> list[Piece]:
        variables = dict(request.variables) | ({"think": True} if request.think else {})
        if unread := sorted(variables.keys() - template_variables(template)):
            raise InputError(f"The chat template has no {unread[0]}, so it would be left out of the prompt.")
        if (request.draws or has_image_answer(conversation)) and self.drawing_token is None:
            raise InputError(f"{self.family} draws only from its built-in format. Set processor.chat_template = None.")
        variables["generation_mode"] = "image" if request.draws else "text"
        prompt = self.template_prompt(template, conversation, variables)
        labelled = request.labelled or not (request.add_generation_prompt or request.continue_final_message)
        pieces = prompt.pieces(request.add_generation_prompt, request.continue_final_message, labelled)
        pieces = self.with_opening(self.with_images(pieces, conversation))
        return self.with_drawing_token(pieces) if request.draws and request.add_generation_prompt else pieces

    def template_prompt(self, template: str, turns: Conversation, variables: Mapping[str, Any]) -> TemplatePrompt:
        return TemplatePrompt(
            template,
            turns,
            variables,
            self.tokenizer.special_tokens_map,
            Vocabulary.of(self.tokenizer),
            self.image_token,
            is_control=lambda name: self.is_structural(name) or name in template,
        )

    def with_opening(self, pieces: list[Piece]) -> list[Piece]:
        """As in transformers, a prompt that does not spell the tokenizer's start token gets it when it is tokenised."""
        opening = self.template_opening()
        if pieces[: len(opening)] == list(map(Token, opening)):
            return pieces
        return [*(Token(name, implied=True) for name in opening), *pieces]

    def with_start(self, pieces: list[Piece]) -> list[Piece]:
        """The same for a low-level prompt, which in the built-in format always opens with `start_token`."""
        if not self.start_token or not self.is_built_in(self.tokenizer.chat_template):
            return self.with_opening(pieces)
        return pieces if pieces[:1] == [Token(self.start_token)] else [Token(self.start_token), *pieces]

    def with_images(self, pieces: list[Piece], conversation: Conversation) -> list[Piece]:
        """Put the conversation's pictures, in order, into the places that a template made."""
        images = [
            ImagePart(part.source, Purpose.TARGET) if turn.is_answer else part
            for turn in conversation
            for part in turn.images
        ]
        if (places := sum(isinstance(piece, ImagePart) for piece in pieces)) != len(images):
            raise InputError(
                f"The chat template wrote {self.image_token} {places} times for {len(images)} pictures. "
                "It must write it once for each."
            )
        remaining = iter(images)
        return [next(remaining) if isinstance(piece, ImagePart) else piece for piece in pieces]

    def decode_answer(self, ids: Sequence[int] | Tensor, keep: Sequence[str] = ()) -> str:
        """Generated ids as text, not stripped. Control tokens are left out, but for `keep`. Tags stay."""
        backend = self.tokenizer.backend_tokenizer

        def is_shown(token_id: int) -> bool:
            name = backend.id_to_token(token_id)
            if name is None or self.is_control_token(name):
                return name in keep
            return name in keep or not (is_special(self.tokenizer, token_id) and self.is_structural(name))

        listed = ids.tolist() if isinstance(ids, Tensor) else list(map(int, ids))
        shown = set(filter(is_shown, set(listed)))
        return backend.decode([token_id for token_id in listed if token_id in shown], skip_special_tokens=False)


def left_open(pieces: list[Piece]) -> list[Piece]:
    """The prompt without the tokens that close its last answer."""
    closing = max(index for index, piece in enumerate(pieces) if isinstance(piece, Token) and piece.answer)
    return pieces[:closing]
