"""How a picture is cut into overlapping crops, and how their pooled cells are stitched together again.

Crop 0 is the overview and the tiles follow row by row. A cell is a group of 2 x 2 patches.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Tiling(NamedTuple):
    """A picture's `ImageGeometry.details`."""

    rows: int
    columns: int
    height: int  # of the picture on the tiles' canvas, in pixels
    width: int
    patch: int  # in pixels
    side: int  # of a crop, in patches
    margin_before: int  # in patches; a crop shares them with its neighbours
    margin_after: int

    @classmethod
    def plan(cls, size: tuple[int, int], patch: int, side: int, margins: tuple[int, ...], max_crops: int) -> "Tiling":
        """The tightest grid that holds the picture, or the roomiest. The authors' float32 decides close calls."""
        margin, stride = sum(margins) * patch, (side - sum(margins)) * patch
        grids = [(rows, columns) for rows in range(1, max_crops + 1) for columns in range(1, max_crops // rows + 1)]
        grids.sort(key=lambda grid: (grid[0] * grid[1], grid[0]))
        with np.errstate(divide="ignore"):
            scales = (np.array(grids, np.float32) * stride / (np.array(size[::-1], np.float32) - margin)).min(1)
        rows, columns = grids[np.where(scales >= 1, scales, np.inf).argmin() if scales.max() >= 1 else scales.argmax()]
        height, width = fitted_size(size, (rows * stride + margin, columns * stride + margin))
        return cls(rows, columns, height, width, patch, side, *margins)

    @property
    def stride(self) -> int:  # in patches
        return self.side - self.margin_before - self.margin_after

    @property
    def canvas(self) -> tuple[int, int]:  # in pixels
        height, width = (((tiles - 1) * self.stride + self.side) * self.patch for tiles in (self.rows, self.columns))
        return height, width

    @property
    def stitched_shape(self) -> tuple[int, int]:  # in cells
        height, width = self.canvas
        return height // (2 * self.patch), width // (2 * self.patch)

    def cut(self, canvas: Tensor, unit: int) -> Tensor:
        """(channels, height, width) with `unit` values a patch, to (tiles, channels, crop height, crop width)."""
        size, step = self.side * unit, self.stride * unit
        return canvas.unfold(1, size, step).unfold(2, size, step).flatten(1, 2).transpose(0, 1)

    def image_shares(self) -> Tensor:
        """The authors' masks (crops, side, side): how much of each patch is picture.

        They list the tiles and then a row of -1, but pair that with the overview and then the tiles. So each crop
        gets the mask of the next one. The models were trained that way.
        """
        covered = centred(torch.ones(1, self.height, self.width), self.canvas)
        shares = self.cut(F.avg_pool2d(covered, self.patch), unit=1)[:, 0]
        return F.pad(shares, (0, 0, 0, 0, 0, 1), value=-1)

    def kept_cells(self) -> Tensor:
        """Indices into (crops, cells a side, cells a side): the overview's, then the stitched grid's, row by row."""
        cells, stride = self.side // 2, self.stride // 2

        def source(length: int, tiles: int) -> tuple[Tensor, Tensor]:
            place = torch.arange(length)
            tile = ((place - self.margin_before // 2) // stride).clamp(0, tiles - 1)
            return tile, place - tile * stride

        (row, y), (column, x) = map(source, self.stitched_shape, (self.rows, self.columns))
        crop = 1 + row[:, None] * self.columns + column
        return torch.cat([torch.arange(cells * cells), ((crop * cells + y[:, None]) * cells + x).flatten()])


def fitted_size(size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """The (height, width) that a picture of size (width, height) takes on a canvas of (height, width)."""
    edges = np.array(size[::-1], np.float32)
    height, width = (max(1, int(edge)) for edge in edges * (np.array(canvas, np.float32) / edges).min())
    return height, width


def centred(image: Tensor, canvas: tuple[int, int]) -> Tensor:
    spare_height, spare_width = canvas[0] - image.shape[-2], canvas[1] - image.shape[-1]
    top, left = spare_height // 2, spare_width // 2
    return F.pad(image, (left, spare_width - left, top, spare_height - top))
