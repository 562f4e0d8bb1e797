"""Molmo's prompts and crops."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..processing.batching import BatchOptions
from ..processing.chat_templates import FOLD_SYSTEM, READ_TURNS, SPLIT_SYSTEM
from ..processing.image_batch import ImageGeometry, Purpose
from ..processing.messages import Conversation, alternating, as_list, checked_text
from ..processing.pieces import ImagePart, Piece, Text, Token
from ..processing.pixels import to_tensor
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request
from ..processing.settings import Settings
from .configuration import END_OF_TEXT, PATCH, MMMolmoConfig
from .tiling import Tiling, centred, fitted_size

GRID_START, GRID_END, ROW_END = "<im_start>", "<im_end>", "<im_col>"
TEMPLATE = """\
{{- '<|endoftext|>' -}}
{%- for turn in chat.turns -%}
  {%- for part in turn.parts -%}{{- '<|image|>' if part is none else '' -}}{%- endfor -%}
{%- endfor -%}
{%- for turn in chat.turns -%}
  {%- set text = turn.parts | select('string') | join(' ') -%}
  {%- if turn.role == 'assistant' -%}{%- generation -%}{{- ' ' ~ text ~ '<|endoftext|>' -}}{%- endgeneration -%}
  {%- else -%}{{- ' User: ' ~ text ~ ' Assistant:' -}}{%- endif -%}
{%- endfor -%}
"""


@dataclass(frozen=True, kw_only=True)
class MolmoSettings(Settings):
    base_image_input_size: tuple[int, ...] = (336, 336)
    image_patch_size: int = 14
    overlap_margins: tuple[int, ...] = (4, 4)
    max_crops: int = 12  # the overview not counted

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_crops < 1:
            raise InputError(f"max_crops must be at least 1, not {self.max_crops}.")
        margins = self.overlap_margins
        if any(margin % 2 or margin < 0 for margin in margins) or sum(margins) >= self.patches_a_side:
            raise InputError(f"overlap_margins must be even and sum to less than {self.patches_a_side}, not {margins}.")

    @property
    def patches_a_side(self) -> int:
        return self.base_image_input_size[0] // self.image_patch_size


class MMMolmoProcessor(MultimodalProcessor[MolmoSettings]):
    family = "Molmo"
    can_point = True
    config_class = MMMolmoConfig
    settings_class = MolmoSettings
    start_token = pad_token = END_OF_TEXT
    image_token = "<|image|>"
    control_tokens = (GRID_START, GRID_END, ROW_END, PATCH)
    reserved_tokens = (
        r"\|<EXTRA_TOKENS_\d+>\||<\|(im_start|im_end|fim_(prefix|middle|suffix)|endofprompt|pad|padding)\|>"
    )
    published_templates = (
        *("af9c0233881b083b", "da43ec0f87487574"),  # Molmo-7B-D-0924: first Qwen's ChatML, later Ai2's own
        *("2772d8d55e23f05a", "7f888322a43db33c"),  # the conformance sets' rewordings of these
    )

    def format_template(self) -> str:
        return READ_TURNS + SPLIT_SYSTEM + FOLD_SYSTEM + TEMPLATE

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        """All pictures come first. A user's turn ends in the answer's cue, so there is no generation prompt."""
        turns = alternating(conversation, request.add_generation_prompt)
        pieces: list[Piece] = [part for turn in turns for part in turn.images]
        for turn in turns:
            text = " ".join(turn.texts)
            if turn.is_answer:
                pieces += [Text(f" {text}", answer=True, alone=True), Token(END_OF_TEXT, answer=True)]
            else:
                pieces.append(Text(f" User: {text} Assistant:", alone=True))
        return pieces

    def process(
        self,
        text: str = "",
        images: Any = None,
        *,
        message_format: str | None = "role",
        always_start_with_space: bool = True,
        **settings: Any,
    ) -> dict[str, Tensor]:
        """The model card's call: one question, as tensors without a batch dimension, for `generate_from_batch`."""
        if message_format not in ("role", "none", None):
            raise InputError(f"message_format must be 'role' or 'none', not {message_format!r}.")
        text = checked_text(text, "the prompt")
        prompt = " " * always_start_with_space + (f"User: {text} Assistant:" if message_format == "role" else text)
        pieces: list[Piece] = [Token(END_OF_TEXT), *map(ImagePart, as_list(images)), Text(prompt)]
        inputs = self.read_keywords(settings)[0].collate([pieces], BatchOptions(return_tensors="pt"))
        names = {"input_ids": "input_ids", "pixel_values": "images", "image_sizes": "image_sizes"}
        return {theirs: inputs[ours][0] for ours, theirs in names.items() if ours in inputs}

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        settings = self.settings
        patch, side = settings.image_patch_size, settings.patches_a_side
        tiling = Tiling.plan(size, patch, side, settings.overlap_margins, settings.max_crops)
        tiles = tiling.rows * tiling.columns
        views = tiles + (tiles > 1)  # one tile is its own overview
        return ImageGeometry(views, patch * side, patch * side, purpose, tiling)

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        tiling = Tiling(*geometry.details)
        tokens: list[Text | Token] = []
        for rows, columns in ((tiling.side // 2, tiling.side // 2), tiling.stitched_shape):
            tokens += [Token(GRID_START), *[Token(PATCH, count=columns), Token(ROW_END)] * rows, Token(GRID_END)]
        return tokens

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        tiling = Tiling(*geometry.details)
        levels = to_tensor(image)[None]

        def on_canvas(canvas: tuple[int, int]) -> Tensor:
            # In floats: rounding to 8 bits, as Pillow would, already moves the logits.
            resized = F.interpolate(levels, fitted_size(image.size, canvas), mode="bilinear", antialias=True)
            return self.settings.normalise(centred(resized[0].clamp(0, 255), canvas))

        overview = on_canvas((geometry.height, geometry.width))[None]
        if geometry.views == 1:
            return overview
        return torch.cat([overview, tiling.cut(on_canvas(tiling.canvas), tiling.patch)])
