"""What a prompt is made of, and how that becomes token ids.

A family writes a conversation as a list of pieces. Control tokens are placed by id and texts are tokenised with
special tokens switched off, so no text can turn into a control token and every label is exact.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from PIL import Image
from transformers import PreTrainedTokenizerFast

from ..errors import InputError
from .image_batch import ImageGeometry, Purpose
from .images import ImageSource


@dataclass(frozen=True)
class Text:
    text: str
    answer: bool = False  # labelled in training
    alone: bool = False  # tokenised by itself, not together with the texts beside it


@dataclass(frozen=True)
class Token:
    name: str
    answer: bool = False
    count: int = 1
    visible: bool = True  # its value in the attention mask


@dataclass(frozen=True, eq=False)
class ImagePart:
    """A picture in a prompt, not read yet. Its source is None while only its place is known."""

    source: ImageSource = None
    purpose: Purpose = Purpose.LOOK


Piece = Text | Token | ImagePart


class PlacedImage(NamedTuple):
    image: Image.Image
    geometry: ImageGeometry
    start: int  # of its tokens in the row, markers included
    stop: int


@dataclass
class Row:
    """One encoded prompt. The three lists have an entry for each token."""

    ids: list[int] = field(default_factory=list)
    answer: list[bool] = field(default_factory=list)
    visible: list[bool] = field(default_factory=list)
    images: list[PlacedImage] = field(default_factory=list)

    def extend(self, pieces: Iterable[Text | Token], tokenizer: PreTrainedTokenizerFast) -> None:
        for joinable, group in groupby(pieces, lambda piece: isinstance(piece, Text) and not piece.alone):
            if joinable:
                self.add_texts([piece for piece in group if isinstance(piece, Text)], tokenizer)
                continue
            for piece in group:
                if isinstance(piece, Text):
                    self.add_texts([piece], tokenizer)
                else:
                    self.add_token(piece, tokenizer)

    def add_token(self, token: Token, tokenizer: PreTrainedTokenizerFast) -> None:
        token_id = tokenizer.backend_tokenizer.token_to_id(token.name)
        if token_id is None:
            raise InputError(f"The tokenizer has no token {token.name!r}. Is it this checkpoint's own?")
        self.ids += [token_id] * token.count
        self.answer += [token.answer] * token.count
        self.visible += [token.visible] * token.count

    def add_texts(self, texts: Sequence[Text], tokenizer: PreTrainedTokenizerFast) -> None:
        """Tokenise the texts as one string. A token is part of an answer when its last character is."""
        joined = "".join(piece.text for piece in texts)
        in_answer = b"".join(bytes([piece.answer]) * len(piece.text) for piece in texts)
        encoded = tokenizer(
            joined, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
        last_characters = (min(max(start, stop - 1), len(joined) - 1) for start, stop in encoded["offset_mapping"])
        self.ids += encoded["input_ids"]
        self.answer += [bool(in_answer[character]) for character in last_characters]
        self.visible += [True] * len(encoded["input_ids"])

    def truncated(self, length: int, index: int) -> "Row":
        """The first `length` tokens. `index` names the row in errors."""
        for image in self.images:
            if image.start < length < image.stop:
                raise InputError(
                    f"Row {index}: max_length={length} falls inside a picture (tokens {image.start} to "
                    f"{image.stop}). The whole row has {len(self.ids)} tokens."
                )
        if any(self.answer) and not any(self.answer[:length]):
            raise InputError(
                f"Row {index}: max_length={length} leaves no answer token; the first is token "
                f"{self.answer.index(True) + 1} of {len(self.ids)}."
            )
        images = [image for image in self.images if image.stop <= length]
        return Row(self.ids[:length], self.answer[:length], self.visible[:length], images)
