"""BAGEL's prompts and pictures. A conversation is a flat list of texts and picture blocks, without roles."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any

from PIL import Image
from torch import Tensor

from ..checkpoints.source import Source
from ..errors import InputError
from ..processing.chat_templates import READ_TURNS
from ..processing.image_batch import ImageGeometry, Purpose
from ..processing.messages import Conversation
from ..processing.pieces import ImagePart, Piece, Text, Token
from ..processing.pixels import to_tensor
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request, has_image_answer
from ..processing.settings import Settings
from .configuration import (
    BLOCK_END,
    BLOCK_START,
    LATENT_SLOT,
    PAD,
    PATCH_SLOT,
    TEXT_END,
    TEXT_START,
    MMBagelConfig,
    ResizeLimits,
)

THINK_BEFORE_TEXT = (
    "You should first think about the reasoning process in the mind and then provide the user with the answer. \n"
    "The reasoning process is enclosed within <think> </think> tags, i.e. <think> reasoning process here </think> "
    "answer here"
)
THINK_BEFORE_IMAGE = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. <think> planning process here </think> "
    "image here"
)
TEMPLATE = """\
{%- for turn in chat.turns -%}
  {%- for part in turn.parts -%}
    {%- if part is none -%}{{- '<|image_pad|>' -}}
    {%- elif turn.role == 'assistant' -%}
      {{- '<|im_start|>' -}}{%- generation -%}{{- part ~ '<|im_end|>' -}}{%- endgeneration -%}
    {%- else -%}{{- '<|im_start|>' ~ part ~ '<|im_end|>' -}}{%- endif -%}
  {%- endfor -%}
{%- endfor -%}
{{- '<|im_start|>' if add_generation_prompt else '' -}}
"""
MAX_PIXELS = 1_806_336
TEXT_DROP_RATE, BLOCK_DROP_RATE = 0.1, 0.3


@dataclass(frozen=True, kw_only=True)
class BagelSettings(Settings):
    own_fields = (*Settings.own_fields, "latent_limits", "vit_limits")

    # Each is (stride, longest edge at most, shortest edge at least).
    latent_limits: tuple[int, int, int] = (16, 1024, 512)
    vit_limits: tuple[int, int, int] = (14, 980, 224)


class MMBagelProcessor(MultimodalProcessor[BagelSettings]):
    family = "BAGEL"
    config_class = MMBagelConfig
    settings_class = BagelSettings
    needs_published_settings = False
    can_draw = can_edit = can_think = True
    pad_token = PAD
    image_token = PATCH_SLOT
    control_tokens = (TEXT_START, TEXT_END, BLOCK_START, BLOCK_END, LATENT_SLOT)
    reserved_tokens = r"<\|((object_ref|box|quad)_(start|end)|(vision|video)_pad)\|>"
    # Qwen's ChatML, which BAGEL-7B-MoT carries but never uses, and the conformance set's rewording of it.
    published_templates = ("55b2f4a26ac9ee71", "68c2a1e0d5d8dc16")

    @classmethod
    def model_settings(cls, source: Source) -> dict[str, Any]:
        config = MMBagelConfig.from_pretrained(source.name, **source.options)
        config.update(MMBagelConfig.read_tensors(source))
        limits = {"latent_limits": tuple(config.latent_limits), "vit_limits": tuple(config.vit_limits)}
        return {"context_length": config.context_length, **limits}

    def format_template(self) -> str:
        return READ_TURNS + TEMPLATE

    def completed(self, pieces: list[Piece], request: Request) -> list[Piece]:
        """A prompt that was written as a string before the mode was known opens a text answer."""
        return pieces[:-1] if request.draws and pieces[-1:] == [Token(TEXT_START)] else pieces

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        teaches = not request.add_generation_prompt and not request.draws
        request = replace(request, draws=request.draws or (teaches and has_image_answer(conversation)))
        pieces = segment(THINK_BEFORE_IMAGE if request.draws else THINK_BEFORE_TEXT) if request.think else []
        items = [(part, turn.is_answer) for turn in conversation for part in turn.parts]
        for index, (part, is_answer) in enumerate(items):
            if isinstance(part, str):
                pieces += segment(part, is_answer)
                continue
            is_target = teaches and is_answer
            if is_target:
                pieces.append(ImagePart(part.source, Purpose.TARGET))
            if not is_target or index < len(items) - 1:  # what follows a target sees a clean copy
                pieces += self.input_images(part, request)
        if not pieces:
            raise InputError("The conversation holds neither text nor pictures.")
        return [*pieces, Token(TEXT_START)] if request.add_generation_prompt and not request.draws else pieces

    def input_images(self, part: ImagePart, request: Request) -> list[ImagePart]:
        return [ImagePart(part.source, Purpose.CONDITION), part] if request.draws else [part]

    def drop_conditioning(self, pieces: list[Piece], chance: Random) -> list[Piece]:
        """A dropped text vanishes. A dropped block leaves a hidden marker, because it still takes a position."""
        targets = [
            i for i, piece in enumerate(pieces) if isinstance(piece, ImagePart) and piece.purpose == Purpose.TARGET
        ]
        if not targets:
            return pieces
        kept: list[Piece] = []
        conditioning = iter(pieces[: targets[-1]])
        for piece in conditioning:
            if isinstance(piece, ImagePart):
                drops = piece.purpose != Purpose.TARGET and chance.random() < BLOCK_DROP_RATE
                kept.append(Token(BLOCK_END, visible=False) if drops else piece)
                continue
            text: list[Piece] = [piece]
            while text[-1] not in (Token(TEXT_END), Token(TEXT_END, answer=True)):
                text.append(next(conditioning))
            if text[-1] == Token(TEXT_END, answer=True) or chance.random() >= TEXT_DROP_RATE:
                kept += text
        return kept + pieces[targets[-1] :]

    def shrink(self, image: Image.Image) -> Image.Image:
        return image  # it would only be enlarged again; `plan_image` applies longest_edge

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        """The ViT's picture is resized from the VAE's, even where the VAE does not see it."""
        size = fitted(size, ResizeLimits(*self.settings.latent_limits))
        if purpose == Purpose.LOOK:
            stride, longest, shortest = self.settings.vit_limits
            longest = max(stride, min(longest, self.settings.longest_edge or longest))
            size = fitted(size, ResizeLimits(stride, longest, shortest))
        return ImageGeometry(1, size[1], size[0], purpose)

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        looks = geometry.purpose == Purpose.LOOK
        stride = (self.settings.vit_limits if looks else self.settings.latent_limits)[0]
        count = (geometry.height // stride) * (geometry.width // stride)
        slots = Token(PATCH_SLOT if looks else LATENT_SLOT, geometry.purpose == Purpose.TARGET, count)
        return [Token(BLOCK_START), slots, Token(BLOCK_END)]

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        for size in (fitted(image.size, ResizeLimits(*self.settings.latent_limits)), (geometry.width, geometry.height)):
            image = image.resize(size, Image.Resampling.BICUBIC)
        return self.settings.normalise(to_tensor(image))[None]


def segment(text: str, is_answer: bool = False) -> list[Piece]:
    return [Token(TEXT_START), Text(text, is_answer), Token(TEXT_END, is_answer)]


def fitted(size: tuple[int, int], limits: ResizeLimits) -> tuple[int, int]:
    """The authors' rule. Where the two limits disagree, that of the longest edge wins."""

    def scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
        width, height = (max(1, round(round(edge * scale) / limits.stride)) * limits.stride for edge in size)
        return width, height

    size = scaled(size, max(min(limits.longest / max(size), 1), limits.shortest / min(size)))
    if size[0] * size[1] > MAX_PIXELS:
        size = scaled(size, MAX_PIXELS / (size[0] * size[1]))
    return scaled(size, limits.longest / max(size)) if max(size) > limits.longest else size
