"""A prompt as it waits for the engine: ids, and pictures at the size that the model needs."""

from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..generation.tool_calls import ToolOffer
from ..processing.batching import BatchOptions
from ..processing.image_batch import ImageGeometry, PreparedImage
from ..processing.messages import read_conversation
from ..processing.pieces import PlacedImage, Row
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request

HASHED_AT_ONCE = 256  # rows of pixels
CONTEXT_TOKENS = 4  # the most that the next token's text can depend on: a character's bytes


class PromptImage(NamedTuple):
    key: bytes  # equal for equal pictures
    geometry: ImageGeometry
    pixels: Tensor  # (views, 3, height, width); with a palette, as 8-bit levels
    palette: Tensor | None  # (3, 256)

    def prepared(self, views: slice, device: torch.device) -> PreparedImage:
        pixels = self.pixels[views].to(device)
        if self.palette is not None:
            pixels = looked_up(pixels, self.palette.to(device))
        return PreparedImage(0, pixels, self.geometry._replace(views=len(pixels)))


class Prompt(NamedTuple):
    ids: list[int]
    images: list[tuple[int, int, PromptImage]]  # with the start and the stop of their tokens
    continued: list[int] | None = None  # its last tokens, if it ends inside an answer
    offer: ToolOffer | None = None  # the tools that the answer may call


def read_prompt(
    processor: MultimodalProcessor[Any],
    messages: Any,
    think: bool = False,
    known: Any = None,
    continues: bool = False,
    offer: ToolOffer | None = None,
) -> Prompt:
    """The prompt for an answer to these messages, or for more of their last one. It needs no model."""
    variables = {"tools": offer.tools} if offer else {}
    request = Request(not continues, think=think, continue_final_message=continues, variables=variables)
    pieces = processor.write(read_conversation(messages), request)
    row = processor.fitted_row(pieces, 0, BatchOptions())
    if row.images and row.images[-1].stop == len(row.ids):
        raise InputError("The engine needs a token of text after a prompt's last picture. Use model.generate.")
    return Prompt(
        row.ids, prompt_images(processor, row, known), row.ids[-CONTEXT_TOKENS:] if continues else None, offer
    )


def prompt_images(
    processor: MultimodalProcessor[Any], row: Row, known: Prompt | None = None
) -> list[tuple[int, int, PromptImage]]:
    """Those of a `known` prompt are not prepared again."""
    prepared = {image.key: image for *_, image in known.images} if known else {}
    images = []
    for placed in row.images:
        if (key := image_key(placed)) not in prepared:
            prepared[key] = prepare(processor, placed, key)
        images.append((placed.start, placed.stop, prepared[key]))
    return images


def image_key(placed: PlacedImage) -> bytes:
    width, height = placed.image.size
    digest = sha256(repr((width, height, placed.geometry)).encode())
    for top in range(0, height, HASHED_AT_ONCE):
        digest.update(placed.image.crop((0, top, width, min(top + HASHED_AT_ONCE, height))).tobytes())
    return digest.digest()


def prepare(processor: MultimodalProcessor[Any], placed: PlacedImage, key: bytes) -> PromptImage:
    """Most families resize in 8 bits. Then a picture can wait in a quarter of the memory, and loses nothing."""
    pixels = processor.image_pixels(placed.image, placed.geometry)
    palette = processor.settings.normalise(torch.arange(256.0).expand(3, 1, 256))[:, 0]
    black, white = palette[:, :1, None], palette[:, -1:, None]
    levels = torch.empty(pixels.shape, dtype=torch.uint8)
    for view, own in zip(pixels.split(1), levels.split(1), strict=True):
        own.copy_(((view - black) * (255 / (white - black))).round_().clamp_(0, 255))
        if not torch.equal(looked_up(own, palette), view):
            return PromptImage(key, placed.geometry, pixels, None)
    return PromptImage(key, placed.geometry, levels, palette)


def looked_up(levels: Tensor, palette: Tensor) -> Tensor:
    channels = [
        values.index_select(0, own.flatten().int()) for values, own in zip(palette, levels.unbind(1), strict=True)
    ]
    return torch.stack([channel.view(len(levels), *levels.shape[2:]) for channel in channels], dim=1)
