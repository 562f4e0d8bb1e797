"""Rows of points or boxes, in whichever unit they count."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import InputError
from ..processing.points import format_points
from .fields import Fields
from .options import POINT_UNITS, Reading
from .records import blame
from .values import as_rows

SUSPICIOUS, IMPOSSIBLE = 0.05, 1e-6  # chances that points would crowd into the top left corner as they do


class Marks(NamedTuple):
    answer: str
    boxes: list[list[float]] | None  # left, top, right and bottom, in percent
    written: list[list[float]]  # the points, in the row's own unit
    frame: tuple[float, float] | None  # the picture's size in that unit; None if the file states it


def read_marks(fields: Fields, label: str, size: tuple[int, int]) -> Marks:
    unit = fields.reading.point_unit or "pixels"
    side = POINT_UNITS[unit]
    name = "points" if fields.has("points") or not fields.has("boxes") else "boxes"
    with blame(fields.column(name)):
        frame = stated_frame(fields, size) or ((side, side) if side else size)
    boxes = None
    if fields.has("boxes"):
        with blame(fields.column("boxes")):
            boxes = [checked_box(box, frame, unit) for box in as_numbers(fields.nested("boxes"), 4)]
    with blame(fields.column(name)):
        if name == "boxes":
            points = [[(left + right) / 2, (top + bottom) / 2] for left, top, right, bottom in boxes or []]
        else:
            points = [checked_point(point, frame, unit) for point in as_numbers(fields.nested("points"), 2)]
        answer = format_points(points, label, frame)  # type: ignore[arg-type]
    percents = boxes and [[100 * value / frame[index % 2] for index, value in enumerate(box)] for box in boxes]
    return Marks(answer, percents, points, None if fields.record.frame else frame)


def stated_frame(fields: Fields, size: tuple[int, int]) -> tuple[float, float] | None:
    """It still holds for a picture that was resized since, but not for one that was turned or cut."""
    frame = fields.record.frame
    if frame and fields.reading.point_unit not in (None, "pixels"):
        raise InputError("COCO's boxes count in pixels. Leave point_unit out.")
    if frame and not math.isclose(frame[0] * size[1], frame[1] * size[0], rel_tol=0.02):
        raise InputError(
            f"They were drawn on a picture of {frame[0]:g}x{frame[1]:g}, but upright it is {size[0]}x{size[1]}."
        )
    return frame


def as_numbers(written: Any, count: int) -> list[list[float]]:
    """Points (of two numbers) or boxes (of four), from a list of them or from just one."""
    written = as_rows(written)
    is_many = isinstance(written, list | tuple) and all(isinstance(item, list | tuple | Mapping) for item in written)
    return [numbers_of(item, count) for item in (written if is_many else [written])]


def numbers_of(item: Any, count: int) -> list[float]:
    values = (item.get("x"), item.get("y")) if isinstance(item, Mapping) else item
    if isinstance(values, list | tuple) and len(values) == count:
        with suppress(ValueError):
            return [float(str(value)) for value in values]  # through str, so that None and True are refused
    example = "points such as [[12, 34], [56, 78]]" if count == 2 else "boxes such as [[left, top, right, bottom]]"
    raise InputError(f"Expected {example}, but got {item!r:.60}.")


def checked_point(point: list[float], frame: tuple[float, float], unit: str) -> list[float]:
    (x, y), (width, height) = point, frame
    if not (0 <= x <= width and 0 <= y <= height):
        raise InputError(
            f"The point ({x:g}, {y:g}) is outside the picture, which is {width:g}x{height:g} in {unit}. "
            "If the points count in another unit, set point_unit."
        )
    return point


def checked_box(box: list[float], frame: tuple[float, float], unit: str) -> list[float]:
    left, top, right, bottom = box
    if not (left <= right and top <= bottom):
        raise InputError(f"A box is [left, top, right, bottom], not a corner and a size, but got {box}.")
    checked_point([(left + right) / 2, (top + bottom) / 2], frame, unit)  # the edges often reach over a little
    return box


class UnitCheck:
    """Points in a smaller unit than they are read in all fall into the top left corner of their pictures."""

    def __init__(self, reading: Reading):
        self.reading, self.count, self.largest = reading, 0, 0.0
        self.chances = {"fraction": 1.0, "percent": 1.0, "thousandths": 1.0}
        self.last: list[list[float]] = []

    def add(self, marks: Marks) -> None:
        if marks.frame is None or marks.written == self.last:  # a repeated point is no further evidence
            return
        self.last = marks.written
        for point in marks.written:
            self.count, self.largest = self.count + 1, max(self.largest, *point)
            for unit in self.chances:
                self.chances[unit] *= math.prod(min(1, (POINT_UNITS[unit] or 0) / side) for side in marks.frame)

    def conclude(self, name: str) -> None:
        unit = next((unit for unit in self.chances if self.largest <= (POINT_UNITS[unit] or 0)), None)
        if unit is None or self.chances[unit] > SUSPICIOUS:
            return
        read_as = self.reading.point_unit or "pixels"
        doubt = (
            f"None of the {self.count} point(s) of {name} has a value above {POINT_UNITS[unit]}, so in {read_as} they "
            f'all lie in the top left corner. If they count in {unit}, pass point_unit="{unit}".'
        )
        if self.reading.point_unit is None and self.chances[unit] < IMPOSSIBLE:
            raise InputError(f'{doubt} If not, pass point_unit="pixels".')
        if self.reading.point_unit != "pixels":
            self.reading.warn("unit", doubt)
