"""What a prompt is made of, and how that becomes token ids.

A family writes a conversation as a list of pieces. Control tokens are placed by id and texts are tokenised with
special tokens switched off, so no text can turn into a control token and every label is exact.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from PIL import Image

from ..errors import InputError
from ..integrations.tokenizers import Vocabulary
from .image_batch import ImageGeometry, Purpose
from .images import ImageSource, read_picture


@dataclass(frozen=True)
class Text:
    text: str
    answer: bool = False  # labelled in training
    alone: bool = False  # tokenised by itself, not together with the texts beside it
    literal: bool = False  # no token's name in it is that token: a chat template has picked those out


@dataclass(frozen=True)
class Token:
    name: str
    answer: bool = False
    count: int = 1
    visible: bool = True  # its value in the attention mask
    implied: bool = False  # left out where the prompt is written as a string


@dataclass(frozen=True, eq=False)
class ImagePart:
    """A picture in a prompt, not read yet. Its source is None while only its place is known."""

    source: ImageSource = None
    purpose: Purpose = Purpose.LOOK
    geometry: ImageGeometry | None = None  # if it is not the one that `plan_image` gives, as for a video's frames

    def picture(self) -> Image.Image:
        """What shows it to a person or a metric."""
        return read_picture(self.source)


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

    def extend(self, pieces: Iterable[Text | Token], vocabulary: Vocabulary) -> None:
        for joinable, group in groupby(pieces, lambda piece: isinstance(piece, Text) and not piece.alone):
            if joinable:
                self.add_texts([piece for piece in group if isinstance(piece, Text)], vocabulary)
                continue
            for piece in group:
                if isinstance(piece, Text):
                    self.add_texts([piece], vocabulary)
                else:
                    self.add_token(piece, vocabulary)

    def add_token(self, token: Token, vocabulary: Vocabulary) -> None:
        token_id = vocabulary.token_id(token.name)
        if token_id is None:
            raise InputError(f"The tokenizer has no token {token.name!r}. Is it this checkpoint's own?")
        self.ids += [token_id] * token.count
        self.answer += [token.answer] * token.count
        self.visible += [token.visible] * token.count

    def add_texts(self, texts: Sequence[Text], vocabulary: Vocabulary) -> None:
        """Tokenise the texts as one string. A token is part of an answer when its last character is."""
        joined = "".join(piece.text for piece in texts)
        in_answer = b"".join(bytes([piece.answer]) * len(piece.text) for piece in texts)
        ids, offsets = vocabulary.encode(joined)
        last_characters = (min(max(start, stop - 1), len(joined) - 1) for start, stop in offsets)
        self.ids += ids
        self.answer += [bool(in_answer[character]) for character in last_characters]
        self.visible += [True] * len(ids)


def is_answer(piece: Piece) -> bool:
    return piece.purpose == Purpose.TARGET if isinstance(piece, ImagePart) else piece.answer


def any_of(names: Iterable[str]) -> str:
    """A pattern for these tokens' names. As in a tokenizer, the longest wins. With no names it matches nothing."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
