"""How prepared pictures travel from a processor to a model, the same way in every family.

`pixel_values` is (batch, views, 3, height, width): the views (tiles, crops) of each row's pictures, one after another.
`image_sizes` is (batch, pictures, fields): each picture's `ImageGeometry`. Both are padded with zeros.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError


class Purpose(IntEnum):
    LOOK = 0  # to be understood
    CONDITION = 1  # to be edited, where a family encodes such pictures in another way
    TARGET = 2  # an answer, which training teaches the model to draw


class ImageGeometry(NamedTuple):
    views: int
    height: int  # of each view
    width: int
    purpose: Purpose = Purpose.LOOK
    details: tuple[int, ...] = ()  # the family's own, such as rows and columns of tiles


class PreparedImage(NamedTuple):
    row: int
    pixels: Tensor  # (views, 3, height, width)
    geometry: ImageGeometry


class EncodedImage(NamedTuple):
    row: int
    features: Tensor  # from the vision tower or the autoencoder
    geometry: ImageGeometry


Encode = Callable[[Sequence[PreparedImage]], list[Tensor]]


def pack_images(images: Sequence[PreparedImage], batch: int) -> dict[str, Tensor]:
    if not images:
        return {}
    rows = [[image for image in images if image.row == row] for row in range(batch)]
    views = max(sum(image.geometry.views for image in row) for row in rows)
    height, width = max(p.geometry.height for p in images), max(p.geometry.width for p in images)
    pixel_values = torch.zeros(batch, views, 3, height, width)
    image_sizes = torch.zeros(batch, max(map(len, rows)), 4 + len(images[0].geometry.details), dtype=torch.long)
    for row, in_row in enumerate(rows):
        first = 0
        for index, (_, pixels, geometry) in enumerate(in_row):
            pixel_values[row, first : first + geometry.views, :, : geometry.height, : geometry.width] = pixels
            image_sizes[row, index] = torch.tensor([*geometry[:4], *geometry.details])
            first += geometry.views
    return {"pixel_values": pixel_values, "image_sizes": image_sizes}


def unpack_images(pixel_values: Tensor | None, image_sizes: Tensor | None) -> list[PreparedImage]:
    if pixel_values is None:
        return []
    if image_sizes is None or pixel_values.ndim != 5 or image_sizes.ndim != 3 or len(image_sizes) != len(pixel_values):
        raise InputError("Pass pixel_values and image_sizes together, as this model's processor returns them.")
    images = []
    for row, geometries in enumerate(image_sizes.tolist()):
        first = 0
        for views, height, width, purpose, *details in geometries:
            if views:
                pixels = pixel_values[row, first : first + views, :, :height, :width]
                geometry = ImageGeometry(views, height, width, Purpose(purpose), tuple(details))
                images.append(PreparedImage(row, pixels, geometry))
                first += views
    return images


def encode_distinct(images: Sequence[PreparedImage], encode: Encode) -> list[Tensor]:
    """Beams, samples and preference pairs repeat their pictures; each is encoded once."""
    distinct: list[PreparedImage] = []
    indices = []
    for image in images:
        twins = (
            index
            for index, seen in enumerate(distinct)
            if seen.geometry == image.geometry and torch.equal(seen.pixels, image.pixels)
        )
        indices.append(next(twins, len(distinct)))
        if indices[-1] == len(distinct):
            distinct.append(image)
    encoded = encode(distinct)
    return [encoded[index] for index in indices]


def encode_by_purpose(images: Sequence[PreparedImage], encoders: Mapping[Purpose, Encode]) -> list[Tensor]:
    """Give each encoder all of its pictures in one call, and return the results in the pictures' order."""
    groups = {purpose: [p for p in images if p.geometry.purpose == purpose] for purpose in encoders}
    results = {purpose: iter(encoders[purpose](group)) for purpose, group in groups.items() if group}
    return [next(results[image.geometry.purpose]) for image in images]


def slots_of(image_index: Tensor, images: Sequence[EncodedImage], *purposes: Purpose) -> Tensor:
    """Which tokens (batch, length) belong to a picture with one of these purposes."""
    chosen = [image.geometry.purpose in purposes for image in images]
    return torch.tensor([*chosen, False], device=image_index.device)[image_index]  # an index of -1 selects the False


def of_purpose(images: Sequence[EncodedImage], purpose: Purpose) -> list[EncodedImage]:
    return [image for image in images if image.geometry.purpose == purpose]


def fill_slots(embeds: Tensor, slots: Tensor, features: Sequence[Tensor]) -> Tensor:
    """Write features (tokens, width), in order, into the True slots (batch, length) of embeds."""
    # Out of place: under LoRA with checkpointing, embeds is a leaf that requires grad.
    joined = torch.cat([feature.to(embeds) for feature in features])
    return embeds.masked_scatter(slots[..., None].to(embeds.device), joined)
