"""A reward of one's own: `--reward examples/draw_fashion/rewards.py:left_half`."""

import numpy as np
from PIL import Image


def left_half(image: Image.Image) -> float:
    """The share of the picture's light that lies left of its middle."""
    levels = np.asarray(image.convert("L"), dtype=float)
    return levels[:, : image.width // 2].sum() / max(levels.sum(), 1)
