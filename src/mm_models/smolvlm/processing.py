"""SmolVLM's prompts, tiles and frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ..integrations.tokenizers import opening_tokens
from ..processing.chat_templates import READ_TURNS
from ..processing.image_batch import ImageGeometry, Purpose
from ..processing.messages import Conversation
from ..processing.pieces import ImagePart, Piece, Text, Token
from ..processing.pixels import to_tensor
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request
from ..processing.settings import ImageProcessor, Nested, Settings
from ..processing.video import Video
from .configuration import MMSmolVLMConfig
from .video_prompt import video_prompt

AROUND_TILE, OVERVIEW, END_OF_TURN = "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"
MAX_EDGE = 4096
FRAME = (0, 0)  # the rows and columns of a video's frame, which `fit_frame` has made one tile
TEMPLATE = """\
{{- '<|im_start|>' -}}
{%- for turn in chat.turns -%}
  {%- set written -%}
    {{- '' if turn.parts and turn.parts[0] is none else ' ' -}}
    {%- for part in turn.parts -%}{{- '<image>' if part is none else part -}}{%- endfor -%}
    {{- '<end_of_utterance>' -}}
  {%- endset -%}
  {{- turn.role | capitalize ~ ':' -}}
  {%- if turn.role == 'assistant' -%}{%- generation -%}{{- written -}}{%- endgeneration -%}
  {%- else -%}{{- written -}}{%- endif -%}
  {{- '\\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt else '' -}}
"""


@dataclass(frozen=True, kw_only=True)
class SmolVLMSettings(Settings):
    """Here `longest_edge` is the size that every picture is given, small ones too."""

    nested_keys = {
        "size": Nested("longest_edge", ("longest_edge",)),
        "max_image_size": Nested("tile_size", ("longest_edge",)),
    }
    prompt_keys = ("image_seq_len",)
    own_fields = (*Settings.own_fields, "tile_size", "video_prompt")

    tile_size: int = 364
    image_seq_len: int = 169  # tokens for one tile
    do_image_splitting: bool = True
    enlarge: bool = True  # False halves longest_edge for as long as the picture still fits, down to one tile
    resample: int = Image.Resampling.LANCZOS.value
    video_prompt: bool = False  # SmolVLM2's

    @classmethod
    def from_published(cls, keys: Mapping[str, Any]) -> Self:
        saved = keys.get("video_processor", {})  # by transformers 5
        if sampling := saved.get("video_sampling") or keys.get("video_sampling"):
            saved = {"num_frames": sampling["max_frames"], "fps": sampling["fps"]}
        video = {"video_prompt": bool(saved), "num_frames": saved.get("num_frames"), "fps": saved.get("fps")}
        return super().from_published({**keys, **video})

    def to_published(self) -> dict[str, Any]:
        sampling = {"fps": self.fps, "max_frames": self.num_frames, "video_size": {"longest_edge": self.tile_size}}
        return super().to_published() | ({"video_sampling": sampling} if self.video_prompt else {})


class MMSmolVLMProcessor(MultimodalProcessor[SmolVLMSettings]):
    family = "SmolVLM"
    config_class = MMSmolVLMConfig
    settings_class = SmolVLMSettings
    start_token = "<|im_start|>"
    pad_token = "<|im_end|>"
    image_token = "<image>"
    control_tokens = (AROUND_TILE, OVERVIEW, END_OF_TURN)
    reserved_tokens = r"<row_\d+_col_\d+>|<\|(endoftext|reserved_special_token_\d+)\|>"
    published_templates = ("af80b984f1e7c2df",)  # SmolVLM-256M-Instruct

    def format_template(self) -> str:
        return READ_TURNS + TEMPLATE

    def template_opening(self) -> list[str]:
        return opening_tokens(self.tokenizer)  # other Idefics3 models have other start tokens, or none

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        pieces: list[Piece] = []
        for turn in conversation:
            space = "" if turn.parts and isinstance(turn.parts[0], ImagePart) else " "
            pieces += [Text(f"{turn.role.capitalize()}:"), Text(space, turn.is_answer)]
            pieces += [Text(part, turn.is_answer) if isinstance(part, str) else part for part in turn.parts]
            pieces += [Token(END_OF_TURN, turn.is_answer), Text("\n")]
        return [*pieces, Text("Assistant:")] if request.add_generation_prompt else pieces

    @property
    def has_video_prompt(self) -> bool:
        return self.settings.video_prompt

    @property
    def video_processor(self) -> ImageProcessor:
        """Where transformers keeps `num_frames` and `fps`."""
        if not self.has_video_prompt:
            raise AttributeError("Only SmolVLM2 has a video_processor.")
        return self.image_processor

    def fit_frame(self, frame: Image.Image) -> Image.Image:
        if not self.has_video_prompt:
            return frame
        tile, resample = self.settings.tile_size, self.settings.resample
        return frame.resize(self.scaled(frame.size), resample).resize((tile, tile), resample)

    def video_parts(self, video: Video) -> list[str | ImagePart]:
        if not self.has_video_prompt:
            return super().video_parts(video)
        geometry = ImageGeometry(1, self.settings.tile_size, self.settings.tile_size, details=FRAME)
        return video_prompt(video, [ImagePart(frame, geometry=geometry) for frame in video.frames])

    def shrink(self, image: Image.Image) -> Image.Image:
        return image  # `image_pixels` applies longest_edge

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        """The details are the rows and columns of tiles. A picture of one tile is its own overview."""
        tile = self.settings.tile_size
        width, height = whole_tiles(self.scaled(size), tile) if self.settings.do_image_splitting else (tile, tile)
        rows, columns = height // tile, width // tile
        return ImageGeometry(rows * columns + (rows * columns > 1), tile, tile, purpose, (rows, columns))

    def scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size with its long side at `longest_edge`, and the other one even."""
        long = min(self.settings.longest_edge or max(size), MAX_EDGE)
        aspect = size[0] / size[1]
        while not self.settings.enlarge and long // 2 >= max(*size, self.settings.tile_size):
            long //= 2
        short = int(long / aspect if aspect >= 1 else long * aspect)
        short = max(1, short + short % 2)
        return (long, short) if aspect >= 1 else (short, long)

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        rows, columns = geometry.details if geometry.views > 1 else (0, 0)
        placeholders = Token(self.image_token, count=self.settings.image_seq_len)
        tokens: list[Text | Token] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                tokens += [Token(AROUND_TILE), self.tag(f"<row_{row}_col_{column}>"), placeholders]
            tokens.append(Text("\n" if row < rows else "\n\n"))
        return [*tokens, Token(AROUND_TILE), self.tag(OVERVIEW), placeholders, Token(AROUND_TILE)]

    def tag(self, name: str) -> Text | Token:
        """Tags are single tokens only up to six tiles a side, and in some checkpoints not at all."""
        return Token(name) if self.has_token(name) else Text(name)

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        rows, columns = geometry.details
        tile = geometry.height
        resample = self.settings.resample
        if geometry.details == FRAME:
            return self.settings.normalise(to_tensor(image.resize((tile, tile), resample))[None])
        canvas = image.resize(self.scaled(image.size), resample).resize((columns * tile, rows * tile), resample)
        views = rearrange(to_tensor(canvas), "c (row y) (column x) -> (row column) c y x", y=tile, x=tile)
        if geometry.views > 1:
            views = torch.cat([views, to_tensor(canvas.resize((tile, tile), resample))[None]])
        return self.settings.normalise(views)


def whole_tiles(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """The size stretched to multiples of `tile`, the long side first."""
    aspect = size[0] / size[1]
    long = math.ceil(max(size) / tile) * tile
    short = max(1, math.ceil(int(long / aspect if aspect >= 1 else long * aspect) / tile)) * tile
    return (long, short) if aspect >= 1 else (short, long)
