"""Chameleon's prompts and pictures."""

from dataclasses import dataclass
from random import Random

from PIL import Image
from torch import Tensor

from ..processing.chat_templates import FOLD_SYSTEM, READ_TURNS, SPLIT_SYSTEM
from ..processing.image_batch import ImageGeometry, Purpose
from ..processing.messages import Conversation, fold_system
from ..processing.pieces import ImagePart, Piece, Text, Token
from ..processing.pixels import cover_square, resize_and_crop, to_tensor
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import UNCONDITIONAL_RATE, Request, first_target
from ..processing.settings import Nested, Settings
from .configuration import BOI, BOS, END_OF_TURN, EOI, EOS, PAD, PLACEHOLDER, MMChameleonConfig

TEMPLATE = """\
{{- '<s>' -}}
{%- for turn in chat.turns -%}
  {%- set written -%}
    {%- for part in turn.parts -%}{{- '<image>' if part is none else part -}}{%- endfor -%}
  {%- endset -%}
  {%- if turn.role == 'assistant' -%}{%- generation -%}{{- written ~ '</s>' -}}{%- endgeneration -%}
  {%- else -%}{{- written ~ '<reserved08706>' -}}{%- endif -%}
{%- endfor -%}
"""


@dataclass(frozen=True, kw_only=True)
class ChameleonSettings(Settings):
    nested_keys = {"crop_size": Nested("image_size", ("height", "width"))}
    prompt_keys = ("image_seq_length",)
    own_fields = (*Settings.own_fields, "image_size", "return_for_text_completion")

    return_for_text_completion: bool = False  # the low-level call leaves the turn open
    image_size: int = 512
    image_seq_length: int = 1024
    resample: int = Image.Resampling.LANCZOS.value
    rescale_factor: float = 0.0078
    image_mean: tuple[float, ...] = (1.0, 1.0, 1.0)
    image_std: tuple[float, ...] = (1.0, 1.0, 1.0)


class MMChameleonProcessor(MultimodalProcessor[ChameleonSettings]):
    family = "Chameleon"
    config_class = MMChameleonConfig
    settings_class = ChameleonSettings
    can_draw = can_edit = True
    start_token = BOS
    pad_token = PAD
    image_token = PLACEHOLDER
    control_tokens = (EOS, BOI, EOI, END_OF_TURN)
    reserved_tokens = r"<unk>|IMGIMG[A-J]+Z|<sentinel:\d+>|<reserved\d+>"
    drawing_token = BOI

    def format_template(self) -> str:
        return READ_TURNS + SPLIT_SYSTEM + FOLD_SYSTEM + TEMPLATE

    def completed(self, pieces: list[Piece], request: Request) -> list[Piece]:
        """The user's turn is ended, as by transformers' processor, but never twice."""
        is_ended = bool(pieces) and pieces[-1] in (Token(END_OF_TURN), Token(EOS), Token(BOI))
        if not is_ended and not self.settings.return_for_text_completion:
            pieces = [*pieces, Token(END_OF_TURN)]
        return super().completed(pieces, request)

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        pieces: list[Piece] = []
        for turn in fold_system(conversation):
            purpose = Purpose.TARGET if turn.is_answer else Purpose.LOOK
            for part in turn.parts:
                pieces.append(Text(part, turn.is_answer) if isinstance(part, str) else ImagePart(part.source, purpose))
            pieces.append(Token(EOS, answer=True) if turn.is_answer else Token(END_OF_TURN))
        return [*pieces, Token(BOI)] if request.draws and request.add_generation_prompt else pieces

    def drop_conditioning(self, pieces: list[Piece], chance: Random) -> list[Piece]:
        """One of the two reduced inputs that guidance uses: the prompt's pictures alone, or nothing."""
        target = first_target(pieces)
        if target is None or chance.random() >= UNCONDITIONAL_RATE:
            return pieces
        images = [piece for piece in pieces[:target] if isinstance(piece, ImagePart)] if chance.random() < 0.5 else []
        return [pieces[0], *images, *pieces[target:]]

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        return ImageGeometry(1, self.settings.image_size, self.settings.image_size, purpose)

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        answer = geometry.purpose == Purpose.TARGET
        return [Token(BOI, answer), Token(PLACEHOLDER, answer, self.settings.image_seq_length), Token(EOI, answer)]

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        side = geometry.height
        width, height = cover_square(image.size, side)
        corner = ((width - side) // 2, (height - side) // 2)
        square = resize_and_crop(image, (width, height), corner, side, self.settings.resample)
        return self.settings.normalise(to_tensor(square))[None]
