"""Llama 3.2 Vision's prompts and tiles, as Meta's own formatter makes them."""

import math
from dataclasses import dataclass

from einops import rearrange
from PIL import Image
from torch import Tensor

from ..processing.chat_templates import READ_TURNS
from ..processing.image_batch import ImageGeometry, Purpose
from ..processing.messages import Conversation
from ..processing.pieces import Piece, Text, Token
from ..processing.pixels import to_tensor
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request
from ..processing.settings import Nested, Settings
from .configuration import IMAGE, MMMllamaConfig, tile_grids

HEADER_START, HEADER_END, END_OF_TURN = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"
TEMPLATE = """\
{{- '<|begin_of_text|>' -}}
{%- for turn in chat.turns -%}
  {%- set written -%}
    {%- for part in turn.parts -%}{{- '<|image|>' if part is none else part -}}{%- endfor -%}
    {{- '<|eot_id|>' -}}
  {%- endset -%}
  {{- '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\\n\\n' -}}
  {%- if turn.role == 'assistant' -%}{%- generation -%}{{- written -}}{%- endgeneration -%}
  {%- else -%}{{- written -}}{%- endif -%}
{%- endfor -%}
{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt else '' -}}
"""


@dataclass(frozen=True, kw_only=True)
class MllamaSettings(Settings):
    nested_keys = {"size": Nested("tile_size", ("height", "width"))}
    own_fields = (*Settings.own_fields, "tile_size")

    tile_size: int = 560
    max_image_tiles: int = 4


class MMMllamaProcessor(MultimodalProcessor[MllamaSettings]):
    family = "Mllama"
    config_class = MMMllamaConfig
    settings_class = MllamaSettings
    start_token = "<|begin_of_text|>"
    pad_token = "<|finetune_right_pad_id|>"
    image_token = IMAGE
    control_tokens = (HEADER_START, HEADER_END, END_OF_TURN)
    reserved_tokens = r"<\|(end_of_text|eom_id|step_id|python_tag|reserved_special_token_\d+)\|>"
    # Llama-3.2-11B-Vision-Instruct, and the conformance set's rewording of it.
    published_templates = ("67f060b303ef2719", "f98e2c1716e12a7c")
    publishes_tools = True

    def format_template(self) -> str:
        return READ_TURNS + TEMPLATE

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        pieces: list[Piece] = []
        for turn in conversation:
            parts = [Text(part, turn.is_answer, alone=True) if isinstance(part, str) else part for part in turn.parts]
            pieces += [*header(turn.role), *parts, Token(END_OF_TURN, turn.is_answer)]
        return pieces + header("assistant") if request.add_generation_prompt else pieces

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        """The details are the rows and columns of tiles: the tightest grid that holds the picture, or the roomiest."""
        width, height = size
        tile = self.settings.tile_size
        grids = tile_grids(self.settings.max_image_tiles)
        scales = {(rows, columns): min(columns * tile / width, rows * tile / height) for rows, columns in grids}
        best = min((scale for scale in scales.values() if scale >= 1), default=max(scales.values()))
        grid = min((grid for grid in grids if scales[grid] == best), key=math.prod)
        return ImageGeometry(math.prod(grid), tile, tile, purpose, grid)

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        return [Token(IMAGE)]

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        rows, columns = geometry.details
        tile = geometry.height
        canvas = Image.new("RGB", (columns * tile, rows * tile))
        canvas.paste(image.resize(size_on_canvas(image.size, canvas.size, tile), Image.Resampling.BILINEAR))
        tiles = rearrange(to_tensor(canvas), "c (row y) (column x) -> (row column) c y x", y=tile, x=tile)
        return self.settings.normalise(tiles)


def header(role: str) -> list[Piece]:
    return [Token(HEADER_START), Text(role), Token(HEADER_END), Text("\n\n", alone=True)]


def size_on_canvas(size: tuple[int, int], canvas: tuple[int, int], tile: int) -> tuple[int, int]:
    """A picture is enlarged only up to one tile, never to fill a larger canvas."""
    width, height = size
    box_width, box_height = (min(max(edge, tile), room) for edge, room in zip(size, canvas, strict=True))
    if box_width / width < box_height / height:
        return box_width, max(1, min(math.floor(height * (box_width / width)), box_height))
    return max(1, min(math.floor(width * (box_height / height)), box_width)), box_height
