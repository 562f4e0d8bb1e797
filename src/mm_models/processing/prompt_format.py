"""What a family says about its prompts and pictures. The processor does everything else."""

import re
from dataclasses import dataclass
from random import Random
from typing import ClassVar, Generic, TypeVar

from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..errors import InputError, cannot_draw, cannot_edit
from .image_batch import ImageGeometry, Purpose
from .images import read_picture
from .messages import Conversation
from .pieces import ImagePart, Piece, PlacedImage, Row, Text, Token
from .settings import Settings

FamilySettings = TypeVar("FamilySettings", bound=Settings)

# How often a picture answer is trained without its prompt, where the authors give no other rate.
UNCONDITIONAL_RATE = 0.1


@dataclass(frozen=True)
class Request:
    """What should follow a conversation."""

    add_generation_prompt: bool = False
    draws: bool = False
    think: bool = False


class PromptFormat(Generic[FamilySettings]):
    family: ClassVar[str]
    can_draw: ClassVar[bool] = False
    can_edit: ClassVar[bool] = False
    can_think: ClassVar[bool] = False
    start_token: ClassVar[str | None] = None  # opens every prompt
    pad_token: ClassVar[str]
    image_token: ClassVar[str]  # stands for one picture in a prompt that is written as a string
    # Control tokens give a prompt its structure: no text produces them, and no answer shows them.
    control_tokens: ClassVar[tuple[str, ...]] = ()
    reserved_tokens: ClassVar[str] = ""  # a pattern for the published tokenizer's other control tokens

    tokenizer: PreTrainedTokenizerFast
    settings: FamilySettings

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        """The prompt after `start_token`."""
        raise NotImplementedError

    def plan_image(self, size: tuple[int, int], purpose: Purpose) -> ImageGeometry:
        """The geometry for a picture of this (width, height). It touches no pixels."""
        raise NotImplementedError

    def image_tokens(self, geometry: ImageGeometry) -> list[Text | Token]:
        """What stands for the picture in the prompt. It starts and ends with a `Token`."""
        raise NotImplementedError

    def image_pixels(self, image: Image.Image, geometry: ImageGeometry) -> Tensor:
        """(views, 3, height, width), normalised."""
        raise NotImplementedError

    def input_images(self, part: ImagePart, request: Request) -> list[ImagePart]:
        """The forms in which a picture of the user's enters the prompt."""
        return [part]

    def drop_conditioning(self, pieces: list[Piece], chance: Random) -> list[Piece]:
        """Sometimes hide what leads to a picture answer, so that guidance keeps working after training."""
        return pieces

    def has_token(self, name: str) -> bool:
        return self.tokenizer.backend_tokenizer.token_to_id(name) is not None

    def shrink(self, image: Image.Image) -> Image.Image:
        """Apply `longest_edge`."""
        scale = (self.settings.longest_edge or max(image.size)) / max(image.size)
        if scale >= 1:
            return image
        width, height = (max(1, round(side * scale)) for side in image.size)
        return image.resize((width, height), Image.Resampling.LANCZOS)

    def write(self, conversation: Conversation, request: Request) -> list[Piece]:
        """The whole prompt, or the reason why this family cannot do what it asks."""
        draws = request.draws or has_image_answer(conversation)
        if draws and not self.can_draw:
            raise cannot_draw(self.family)
        if draws and not self.can_edit and any(turn.images for turn in conversation if not turn.is_answer):
            raise cannot_edit(self.family)
        if request.think and not self.can_think:
            raise InputError(f"{self.family} has no think mode. BAGEL has.")
        start: list[Piece] = [Token(self.start_token)] if self.start_token else []
        return start + self.render(conversation, request)

    def spell(self, pieces: list[Piece]) -> str:
        """The prompt as a string, with one `image_token` for each picture."""
        spelled = []
        for piece in pieces:
            if isinstance(piece, ImagePart):
                spelled.append("" if piece.purpose == Purpose.CONDITION else self.image_token)
            else:
                spelled.append(piece.text if isinstance(piece, Text) else piece.name * piece.count)
        return "".join(spelled)

    def parse(self, prompt: str) -> list[Piece]:
        """The opposite of `spell`. Here the spelling of a control token is that token."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        present = sorted((name for name in special | {self.image_token} if name in prompt), key=len, reverse=True)
        chunks = re.split(f"({'|'.join(map(re.escape, present))})", prompt) if present else [prompt]
        return [
            Text(chunk) if index % 2 == 0 else ImagePart() if chunk == self.image_token else Token(chunk)
            for index, chunk in enumerate(chunks)
            if chunk
        ]

    def encode(self, pieces: list[Piece]) -> Row:
        """Token ids and planned pictures. No picture is resized yet, so an overlong prompt is refused quickly."""
        row = Row()
        pending: list[Text | Token] = []
        opened: dict[int, Image.Image] = {}  # a family may use one picture several times
        for piece in pieces:
            if not isinstance(piece, ImagePart):
                pending.append(piece)
                continue
            row.extend(pending, self.tokenizer)
            pending, start = [], len(row.ids)
            if id(piece.source) not in opened:
                opened[id(piece.source)] = read_picture(piece.source)
            image = opened[id(piece.source)]
            image = self.shrink(image) if piece.purpose == Purpose.LOOK else image
            geometry = self.plan_image(image.size, piece.purpose)
            row.extend(self.image_tokens(geometry), self.tokenizer)
            row.images.append(PlacedImage(image, geometry, start, len(row.ids)))
        row.extend(pending, self.tokenizer)
        return row


def has_image_answer(conversation: Conversation) -> bool:
    return any(turn.images for turn in conversation if turn.is_answer)


def first_target(pieces: list[Piece]) -> int | None:
    """Where the first picture answer is, if nothing that is labelled comes before it."""
    for index, piece in enumerate(pieces):
        if isinstance(piece, ImagePart) and piece.purpose == Purpose.TARGET:
            return index
        if not isinstance(piece, ImagePart) and piece.answer:
            return None
    return None
