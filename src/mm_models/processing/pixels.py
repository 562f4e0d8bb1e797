"""Between 8-bit pictures and the float tensors that models read and write."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def to_tensor(image: Image.Image) -> Tensor:
    """(3, height, width) float32 values in 0..255."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def to_image(pixels: Tensor) -> Image.Image:
    """(3, height, width) in -1..1 to 8 bits. All three authors truncate instead of rounding."""
    levels = ((pixels.float() + 1) / 2 * 255).clamp(0, 255)
    return Image.fromarray(levels.permute(1, 2, 0).to("cpu", torch.uint8).numpy())


def cover_square(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The (width, height) whose short edge is `side`, with the long one rounded down."""
    width, height = size
    return (side, side * height // width) if width <= height else (side * width // height, side)


def resize_and_crop(
    image: Image.Image, size: tuple[int, int], corner: tuple[int, int], side: int, resample: int
) -> Image.Image:
    """The square at `corner` of the picture resized to `size`."""
    left, top = corner
    if max(size) <= 64 * side:
        return image.resize(size, resample).crop((left, top, left + side, top + side))
    # Enlarging all of a thin strip would take gibibytes. Resizing only the square differs by rounding at most.
    x, y = image.width / size[0], image.height / size[1]
    box = (left * x, top * y, min((left + side) * x, image.width), min((top + side) * y, image.height))
    return image.resize((side, side), resample, box)
