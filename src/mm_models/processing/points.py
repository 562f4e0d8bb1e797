"""Points on a picture, and the markup in which models write them: <point x="41.5" y="70.2" alt="dog">dog</point>.

The markup counts in percent of the picture's width and height. Everything else counts in pixels from the top left.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from ..errors import InputError
from .images import ImageSource, read_picture

NO_POINTS = "There are none."

NUMBER = r'"\s*([0-9]+(?:\.[0-9]+)?)"'
PAIR = re.compile(rf"x[0-9]*={NUMBER}\s+y[0-9]*={NUMBER}")
TAG_EDGE = re.compile(r"(?=<point)|</points?>")
ALT = re.compile(r'alt="([^"]*)"\s*(?:/?>|\Z)')

ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}
CHARACTERS = {entity: character for character, entity in ENTITIES.items()}
ENTITY = re.compile("|".join(CHARACTERS))
# Models learnt "salt & pepper" as it stands, so an ampersand is escaped only where it would be misread.
NEEDS_ENTITY = re.compile(rf'[<>"]|(?={ENTITY.pattern})&')


class Point(NamedTuple):
    """A place in pixels from the picture's top left, and what is there."""

    x: float
    y: float
    label: str


def parse_points(answer: str, size: tuple[int, int]) -> list[Point]:
    """Find the points in a model's answer.

    Args:
        answer: Any text that holds the markup. One that was cut short gives its whole pairs.
        size: The picture's width and height.

    Returns:
        The points in pixels, in the order written. A pair with a value above 100 percent is left out.

    Example:
        >>> parse_points('<point x="50" y="25" alt="cup">cup</point>', (640, 480))
    """
    width, height = size
    points = []
    for tag in TAG_EDGE.split(answer):
        label = label_of(tag)
        pairs = [(float(x), float(y)) for x, y in PAIR.findall(tag)]
        points += [Point(x / 100 * width, y / 100 * height, label) for x, y in pairs if max(x, y) <= 100]
    return points


def label_of(tag: str) -> str:
    alt = ALT.search(tag)
    written = alt[1] if alt else tag.partition(">")[2]
    return ENTITY.sub(lambda match: CHARACTERS[match[0]], written)


def format_points(points: Iterable[Sequence[Any]], label: str, size: tuple[int, int]) -> str:
    """Write points as a model answers them.

    Args:
        points: Each one's x and y in pixels.
        label: What they point at.
        size: The picture's width and height.

    Returns:
        Molmo's markup, or "There are none."

    Example:
        >>> format_points([(320, 120)], "cup", (640, 480))
    """
    percents = sorted(in_percent(float(x), float(y), size) for x, y, *_ in points)
    if not percents:
        return NO_POINTS
    tag = "point" if len(percents) == 1 else "points"
    numbers = [""] if len(percents) == 1 else [str(n + 1) for n in range(len(percents))]
    pairs = " ".join(f'x{n}="{x:.1f}" y{n}="{y:.1f}"' for n, (x, y) in zip(numbers, percents, strict=True))
    label = NEEDS_ENTITY.sub(lambda match: ENTITIES[match[0]], label)
    return f'<{tag} {pairs} alt="{label}">{label}</{tag}>'


def in_percent(x: float, y: float, size: tuple[int, int]) -> tuple[float, float]:
    width, height = size
    if width <= 0 or height <= 0:
        raise InputError(f"A picture cannot be {width}x{height} pixels.")
    if not (0 <= x <= width and 0 <= y <= height):
        raise InputError(f"The point ({x:g}, {y:g}) is outside the picture, which is {width}x{height} pixels.")
    return round(abs(x) / width * 100, 1), round(abs(y) / height * 100, 1)  # abs, or -0.0 is written with its sign


def draw_points(picture: ImageSource, points: Iterable[Sequence[Any]]) -> Image.Image:
    """Mark points on a picture.

    Args:
        picture: Whatever `read_picture` takes.
        points: Each one's x and y in pixels.

    Returns:
        An upright RGB copy with a marker on each point.

    Example:
        >>> draw_points("photo.jpg", [(32, 12)]).save("marked.png")
    """
    image = read_picture(picture)
    radius = max(3.0, (image.width * image.height) ** 0.5 / 50)
    centres = [(float(x), float(y)) for x, y, *_ in points]
    canvas = ImageDraw.Draw(image)
    # A dark and a light ring show on any background. The dots go on last, so no ring hides a neighbour.
    for colour, scale in (("black", 1.6), ("white", 1.35), ("deeppink", 1.0)):
        for centre in centres:
            canvas.circle(centre, radius * scale, fill=colour)
    return image
