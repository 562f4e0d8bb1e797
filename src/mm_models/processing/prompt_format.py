"""What a family says about its prompts and pictures. The processor does everything else."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, ClassVar, Generic, TypeVar

from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..errors import ContextLengthError, InputError
from ..integrations.tokenizers import Vocabulary
from .batching import BatchOptions, clipped, truncated
from .image_batch import ImageGeometry, Purpose
from .images import ImageSource, read_picture
from .messages import Conversation
from .pages import as_pictures
from .pieces import ImagePart, Piece, PlacedImage, Row, Text, Token, any_of, is_answer
from .settings import Settings
from .video import Video, VideoPart, is_video, read_video

FamilySettings = TypeVar("FamilySettings", bound=Settings)

# How often a picture answer is trained without its prompt, where the authors give no other rate.
UNCONDITIONAL_RATE = 0.1
# No tokenizer here comes near this mean, so longer texts are refused before they are tokenised.
MAX_CHARACTERS_PER_TOKEN = 64
# A long prompt is read this many tokens past its cut, so that the tokens before the cut are those of the whole.
TOKENS_PAST_CUT = 4096


@dataclass(frozen=True)
class Request:
    """What should follow a conversation."""

    add_generation_prompt: bool = False
    draws: bool = False
    think: bool = False
    continue_final_message: bool = False
    labelled: bool = False  # find the earlier answers too, where that takes a chat template extra work
    template: str | None = None  # for this prompt, instead of the processor's
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template: `tools`, for one


class PromptFormat(Generic[FamilySettings]):
    family: ClassVar[str]
    can_draw: ClassVar[bool] = False
    can_edit: ClassVar[bool] = False
    can_think: ClassVar[bool] = False
    can_point: ClassVar[bool] = False
    start_token: ClassVar[str | None] = None  # opens every prompt
    pad_token: ClassVar[str]
    image_token: ClassVar[str]  # stands for one picture in a prompt that is written as a string
    # Control tokens give a prompt its structure: no text produces them, and no answer shows them.
    control_tokens: ClassVar[tuple[str, ...]] = ()
    reserved_tokens: ClassVar[str] = ""  # a pattern for the published tokenizer's other control tokens
    drawing_token: ClassVar[str | None] = None  # ends a prompt that asks for a picture
    # The `fingerprint` of each chat template that the built-in format stands in for.
    published_templates: ClassVar[tuple[str, ...]] = ()
    publishes_tools: ClassVar[bool] = False  # whether the authors mean their template's `tools`

    tokenizer: PreTrainedTokenizerFast
    settings: FamilySettings

    def render(self, conversation: Conversation, request: Request) -> list[Piece]:
        """The prompt after `start_token`."""
        raise NotImplementedError

    def format_template(self) -> str:
        """What `render` writes, as a Jinja template for other libraries. We do not render it ourselves."""
        return "{{ raise_exception('The prompt format of this model is built into its processor.') }}"

    def is_format_template(self, template: str) -> bool:
        return template == self.format_template()

    def template_opening(self) -> list[str]:
        """The tokens that open a prompt whose template does not spell them."""
        return [self.start_token] if self.start_token else []

    def completed(self, pieces: list[Piece], request: Request) -> list[Piece]:
        """A low-level prompt with the special tokens that this family adds around it."""
        return self.with_drawing_token(pieces) if request.draws else pieces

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

    @property
    def has_video_prompt(self) -> bool:
        """Whether it was trained on video. Other models see the frames as so many pictures."""
        return False

    def fit_frame(self, frame: Image.Image) -> Image.Image:
        """A video's frame, no larger than the model needs it. It is called as each is decoded."""
        return self.shrink(frame)

    def video_parts(self, video: Video) -> list[str | ImagePart]:
        """What stands for the video in its message."""
        return list(map(ImagePart, video.frames))

    def drop_conditioning(self, pieces: list[Piece], chance: Random) -> list[Piece]:
        """Sometimes hide what leads to a picture answer, so that guidance keeps working after training."""
        return pieces

    def is_control_token(self, name: str) -> bool:
        named = (self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token, self.tokenizer.unk_token)
        own = (self.start_token, self.pad_token, self.image_token, *self.control_tokens)
        return name in own or name in named or re.fullmatch(self.reserved_tokens, name) is not None

    def is_structural(self, name: str) -> bool:
        """Whether this special token is a control token of the family or of the chat template."""
        stored = self.tokenizer.chat_template
        return self.is_control_token(name) or name in (
            "".join(stored.values()) if isinstance(stored, dict) else stored or ""
        )

    def with_tags(self, pieces: list[Piece], vocabulary: Vocabulary) -> Iterator[Piece]:
        """In any text, the name of a special token that an answer may show, such as <formula>, is that token."""
        for piece in pieces:
            if not isinstance(piece, Text) or piece.literal:
                yield piece
                continue
            names = [name for name in vocabulary.spelled_in(piece.text) if not self.is_structural(name)]
            for index, chunk in enumerate(re.split(f"({any_of(names)})", piece.text) if names else [piece.text]):
                yield Token(chunk, piece.answer) if index % 2 else replace(piece, text=chunk)

    def with_drawing_token(self, pieces: list[Piece]) -> list[Piece]:
        ending = [Token(self.drawing_token)] if self.drawing_token else []
        return pieces if pieces[-1:] == ending else [*pieces, *ending]

    def has_token(self, name: str) -> bool:
        return self.tokenizer.backend_tokenizer.token_to_id(name) is not None

    def shrink(self, image: Image.Image) -> Image.Image:
        """Apply `longest_edge`."""
        scale = (self.settings.longest_edge or max(image.size)) / max(image.size)
        if scale >= 1:
            return image
        width, height = (max(1, round(side * scale)) for side in image.size)
        return image.resize((width, height), Image.Resampling.LANCZOS)

    def spell(self, pieces: list[Piece]) -> str:
        """The prompt as a string, with one `image_token` for each picture."""
        spelled = []
        for piece in pieces:
            if isinstance(piece, ImagePart):
                spelled.append("" if piece.purpose == Purpose.CONDITION else self.image_token)
            elif isinstance(piece, Text):
                spelled.append(piece.text)
            elif not piece.implied:
                spelled.append(piece.name * piece.count)
        return "".join(spelled)

    def parse(self, prompt: str) -> list[Piece]:
        """The opposite of `spell`. Here the spelling of a control token is that token."""
        names = {*Vocabulary.of(self.tokenizer).spelled_in(prompt), self.image_token}
        chunks = re.split(f"({any_of(names)})", prompt)
        return [
            Text(chunk) if index % 2 == 0 else ImagePart() if chunk == self.image_token else Token(chunk)
            for index, chunk in enumerate(chunks)
            if chunk
        ]

    def read_images(self, sources: Sequence[ImageSource]) -> list[Image.Image | Video]:
        """A message's pictures and videos, for a caller that keeps them. Too many are refused before any is read."""
        sources = [picture for source in sources for picture in as_pictures(source)]
        if len(sources) > (limit := self.settings.max_images):
            raise InputError(f"The message has {len(sources)} pictures, but the limit is {limit} (max_images).")
        return [self.read_video(VideoPart(source)) if is_video(source) else read_picture(source) for source in sources]

    def read_video(self, part: VideoPart, other_images: int = 0, max_pixels: int | None = None) -> Video:
        """The frames that the model will see, in a prompt that has so many other pictures."""
        if part.source is None:
            raise InputError('A video part names no video. Write {"type": "video", "path": ...}.')
        part = replace(part, num_frames=part.num_frames or self.settings.num_frames, fps=part.fps or self.settings.fps)
        if part.num_frames is None and not isinstance(part.source, Video):
            raise InputError(
                f"This {self.family} model was not trained on video, as SmolVLM2 was. "
                "To show it some frames as pictures, say how many with `num_frames`."
            )
        return read_video(part, self.fit_frame, max(0, self.settings.max_images - other_images), max_pixels)

    def with_frames(self, parts: Sequence[Any], other_images: int = 0) -> list[Any]:
        """The parts with each video replaced by its frames, and by what the family writes around them."""
        result: list[Any] = []
        for part in parts:
            if isinstance(part, VideoPart):
                video = self.read_video(part, other_images)
                other_images += len(video.frames)
            result += self.video_parts(video) if isinstance(part, VideoPart) else [part]
        return result

    def fitted_row(self, pieces: list[Piece], index: int, options: BatchOptions) -> Row:
        """The encoded prompt, cut if the options say so, and within the model's limits."""
        limit = self.settings.context_length
        images = sum(isinstance(piece, ImagePart) and piece.purpose != Purpose.CONDITION for piece in pieces)
        if images > (max_images := self.settings.max_images):
            raise InputError(f"Row {index} has {images} pictures, but the limit is {max_images} (max_images).")
        if options.max_length is not None and options.cuts:
            side = options.truncation_side or self.tokenizer.truncation_side
            row, is_whole = self.encode_enough(pieces, min(options.max_length, limit or options.max_length), side)
            is_whole |= len(row.ids) >= options.max_length
            # Cutting from the left is meant to drop earlier turns, with their answers.
            needs_answer = any(map(is_answer, pieces)) and (side == "right" or options.return_assistant_tokens_mask)
            if is_whole:  # else it is past the context, whatever the cut
                row = truncated(row, options.max_length, side, f"Row {index}", needs_answer)
        elif limit:
            characters = sum(len(piece.text) for piece in pieces if isinstance(piece, Text))
            if characters > limit * MAX_CHARACTERS_PER_TOKEN:
                raise ContextLengthError(
                    f"Row {index} has {characters} characters, but the model's context is {limit} tokens."
                )
            row, is_whole = self.encode_enough(pieces, limit, "right")
        else:
            return self.encode(pieces)
        if limit and len(row.ids) > limit:
            count = len(row.ids) if is_whole else f"more than {len(row.ids)}"
            raise ContextLengthError(f"Row {index} has {count} tokens, but the model's context is {limit}.")
        return row

    def encode_enough(self, pieces: list[Piece], tokens: int, side: str) -> tuple[Row, bool]:
        """The prompt, cut from `side` if it is far longer than `tokens`, and whether it is whole."""
        opened: dict[int, Image.Image] = {}
        characters = 8 * (tokens + TOKENS_PAST_CUT)
        while (kept := clipped(pieces, characters, side)) is not None:
            row = self.encode(kept, opened)
            if len(row.ids) > tokens + TOKENS_PAST_CUT:
                return row, False
            characters *= 4
        return self.encode(pieces, opened), True

    def encode(self, pieces: list[Piece], opened: dict[int, Image.Image] | None = None) -> Row:
        """Token ids and planned pictures. `opened` keeps the pictures that were read: some are used twice."""
        row = Row()
        vocabulary = Vocabulary.of(self.tokenizer)
        pending: list[Text | Token] = []
        opened = {} if opened is None else opened
        for piece in self.with_tags(pieces, vocabulary):
            if not isinstance(piece, ImagePart):
                pending.append(piece)
                continue
            row.extend(pending, vocabulary)
            pending = []
            start = len(row.ids)
            if id(piece.source) not in opened:
                opened[id(piece.source)] = read_picture(piece.source)
            image = opened[id(piece.source)]
            image = self.shrink(image) if piece.purpose == Purpose.LOOK else image
            geometry = piece.geometry or self.plan_image(image.size, piece.purpose)
            row.extend(self.image_tokens(geometry), vocabulary)
            row.images.append(PlacedImage(image, geometry, start, len(row.ids)))
        row.extend(pending, vocabulary)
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
