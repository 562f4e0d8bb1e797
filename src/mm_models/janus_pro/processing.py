"""Janus-Pro's prompts and pictures."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from random import Random

from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from ..errors import InputError
from ..processing.chat_templates import READ_TURNS, SPLIT_SYSTEM
from ..processing.image_batch import ImageGeometry, Purpose
from ..processing.messages import Conversation, Message, split_system
from ..processing.pieces import ImagePart, Piece, Text, Token
from ..processing.pixels import cover_square, resize_and_crop, to_image, to_tensor
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import UNCONDITIONAL_RATE, Request, first_target, has_image_answer
from ..processing.prompt_writer import ChatTemplate
from ..processing.settings import Nested, Settings
from .configuration import BOI, BOS, EOI, EOS, PAD, PLACEHOLDER, MMJanusProConfig

ROLES = {"user": "<|User|>", "assistant": "<|Assistant|>"}
SYSTEM_PROMPT = (
    "You are a helpful language and vision assistant. You are able to understand the visual content that the user "
    "provides, and assist the user with a variety of tasks using natural language."
)
DEFAULT_SYSTEM = "{%- if chat.system is none -%}{%- set chat.system = '" + SYSTEM_PROMPT + "' -%}{%- endif -%}\n"
TEMPLATE = """\
{{- bos_token -}}
{{- chat.system ~ '\\n\\n' if chat.system else '' -}}
{%- for turn in chat.turns -%}
  {%- set written -%}
    {%- for part in turn.parts -%}
      {{- '' if loop.first else '\\n' -}}{{- '<image_placeholder>' if part is none else part -}}
    {%- endfor -%}
  {%- endset -%}
  {%- if turn.role == 'assistant' -%}
    {{- '<|Assistant|>:' -}}
    {%- generation -%}{{- ' ' ~ written | trim ~ eos_token -}}{%- endgeneration -%}
  {%- else -%}{{- '<|User|>: ' ~ written | trim ~ '\\n\\n' -}}{%- endif -%}
{%- endfor -%}
{{- '<|Assistant|>:' if add_generation_prompt else '' -}}
"""


@dataclass(frozen=True, kw_only=True)
class JanusSettings(Settings):
    nested_keys = {"size": Nested("image_size", ("height", "width"))}
    prompt_keys = ("num_image_tokens", "use_default_system_prompt")
    own_fields = (*Settings.own_fields, "plain_role_names")

    image_size: int = 384
    min_size: int = 14
    num_image_tokens: int = 576
    use_default_system_prompt: bool = True
    plain_role_names: bool = False  # Janus-1.3B writes "User" for "<|User|>"


class MMJanusProProcessor(MultimodalProcessor[JanusSettings]):
    family = "Janus-Pro"
    config_class = MMJanusProConfig
    settings_class = JanusSettings
    can_draw = True
    start_token = BOS
    pad_token = PAD
    image_token = PLACEHOLDER
    control_tokens = (EOS, BOI, EOI, *ROLES.values())
    reserved_tokens = r"<patch_placeholder>|<\|(/?ref|/?det|grounding)\|>"
    drawing_token = BOI
    # What transformers' converter writes, and the conformance set's rewording of it.
    published_templates = ("ca86eba863fa87fe", "c1bbd239b990c56c")

    def format_template(self) -> str:
        plain_roles = self.settings.plain_role_names or not self.has_token(ROLES["user"])
        return jinja_format(self.settings.use_default_system_prompt, plain_roles)

    def is_format_template(self, template: str) -> bool:
        """It may have been saved under other settings."""
        return any(template == jinja_format(*choices) for choices in product((True, False), repeat=2))

    def template_to_save(self) -> ChatTemplate:
        """transformers' processor writes the system prompt itself, so with our template there would be two."""
        if self.published_template and self.is_built_in(self.chat_template):
            return self.published_template
        return self.chat_template

    def completed(self, pieces: list[Piece], request: Request) -> list[Piece]:
        """A prompt that was written as a string before the mode was known has the system prompt for understanding."""
        if request.draws:
            system = f"{SYSTEM_PROMPT}\n\n"
            opening = [Text(p.text.removeprefix(system)) if isinstance(p, Text) else p for p in pieces[:2]]
            pieces = [*opening, *pieces[2:]]
        return super().completed(pieces, request)

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        system, turns = split_system(conversation)
        draws = request.draws or has_image_answer(turns)
        if system is None and self.settings.use_default_system_prompt and not draws:
            system = SYSTEM_PROMPT
        pieces: list[Piece] = [Text(f"{system}\n\n")] if system else []
        for turn in turns:
            pieces += self.header(turn.role)
            if turn.is_answer and turn.images:
                pieces += [image_answer(turn), Token(EOS)]
            else:
                pieces += [*content(turn), Token(EOS, answer=True) if turn.is_answer else Text("\n\n")]
        if request.add_generation_prompt:
            pieces += [*self.header("assistant"), *([Token(BOI)] if request.draws else [])]
        return pieces

    def header(self, role: str) -> list[Piece]:
        if self.settings.plain_role_names or not self.has_token(ROLES[role]):
            return [Text(f"{role.capitalize()}:")]
        return [Token(ROLES[role]), Text(":")]

    def drop_conditioning(self, pieces: list[Piece], chance: Random) -> list[Piece]:
        """The same row of pads that guidance uses."""
        target = first_target(pieces)
        if target is None or chance.random() >= UNCONDITIONAL_RATE:
            return pieces
        prompt = self.encode(pieces[1:target])
        return [pieces[0], Token(PAD, count=len(prompt.ids)), *pieces[target:]]

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        return ImageGeometry(1, self.settings.image_size, self.settings.image_size, purpose)

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        placeholders = Token(PLACEHOLDER, geometry.purpose == Purpose.TARGET, self.settings.num_image_tokens)
        return [Token(BOI), placeholders, Token(EOI)]

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        side = geometry.height
        bicubic = Image.Resampling.BICUBIC
        if geometry.purpose == Purpose.TARGET:  # cropped, or the model would learn to draw the padding
            width, height = cover_square(image.size, side)
            corner = (round((width - side) / 2), round((height - side) / 2))
            return to_tensor(resize_and_crop(image, (width, height), corner, side, bicubic))[None] * 2 / 255 - 1
        width, height = (max(int(edge / max(image.size) * side), self.settings.min_size) for edge in image.size)
        canvas = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in self.settings.image_mean))
        canvas.paste(image.resize((width, height), bicubic), ((side - width) // 2, (side - height) // 2))
        return self.settings.normalise(to_tensor(canvas))[None]

    def postprocess(self, images: Iterable[Tensor], return_tensors: str = "PIL.Image.Image") -> BatchFeature:
        """The last step of transformers' way to draw, after `decode_image_tokens`: each (height, width, 3)."""
        if return_tensors != "PIL.Image.Image":
            raise InputError('postprocess gives PIL images. Pass return_tensors="PIL.Image.Image".')
        return BatchFeature({"pixel_values": [to_image(pixels.movedim(-1, 0)) for pixels in images]})


def jinja_format(default_system: bool, plain_roles: bool) -> str:
    turns = TEMPLATE.replace("<|User|>", "User").replace("<|Assistant|>", "Assistant") if plain_roles else TEMPLATE
    turns = turns.replace("bos_token", repr(BOS)).replace("eos_token", repr(EOS))  # whatever a tokenizer calls them
    return READ_TURNS + SPLIT_SYSTEM + DEFAULT_SYSTEM * default_system + turns


def content(turn: Message) -> list[Piece]:
    """The parts joined by line breaks and stripped as one string, after a space."""
    runs = [""]  # the texts before, between and after the pictures
    for index, part in enumerate(turn.parts):
        runs[-1] += "\n" * (index > 0)
        if isinstance(part, str):
            runs[-1] += part
        else:
            runs.append("")
    runs[0] = runs[0].lstrip()
    runs[-1] = runs[-1].rstrip()
    pieces: list[Piece] = [Text(" " + runs[0], turn.is_answer)]
    for image, run in zip(turn.images, runs[1:], strict=True):
        pieces += [image, Text(run, turn.is_answer)]
    return pieces


def image_answer(turn: Message) -> ImagePart:
    if len(turn.images) > 1 or "".join(turn.texts).strip():
        raise InputError("An answer of Janus-Pro is text or one picture. Chameleon and BAGEL can mix them.")
    return ImagePart(turn.images[0].source, Purpose.TARGET)
