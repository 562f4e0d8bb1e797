"""The metric for pointing: how many points hit a target, and how many targets are hit."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..processing.points import NO_POINTS, Point, parse_points
from .examples import Example
from .judgement import Judgement, Metric, Tally

PERCENT = (100, 100)  # the size of a picture, in the units of the markup and of boxes
RADIUS = 5.0  # in percent of the picture's longer side


class PointMetric(Metric):
    """A point hits a box that holds it. In a row without boxes, it hits an expected point within `radius`."""

    name = "points"
    needs = "a picture, and points or boxes as its answer"

    def __init__(self, radius: float = RADIUS) -> None:
        self.radius = radius

    def applies(self, example: Example) -> bool:
        expected = example.expected or ""
        has_targets = bool(example.boxes or parse_points(expected, PERCENT)) or expected == NO_POINTS
        return has_targets and example.has_image

    def judge(self, answer: str, example: Example) -> Judgement:
        hits = self.hits(answer, example)  # (points, targets)
        # Each point may take one target, and each target one point. Nearest first would not find the most pairs.
        pairs = int(hits[linear_sum_assignment(hits, maximize=True)].sum())
        points, targets = hits.shape
        f1 = 2 * pairs / (points + targets) if points + targets else 1.0
        return Judgement(f1, {"point_precision": Tally(pairs, points), "point_recall": Tally(pairs, targets)}, f1 == 1)

    def hits(self, answer: str, example: Example) -> np.ndarray:
        if example.boxes:
            points = parse_points(answer, PERCENT)
            hits = [is_inside(point, box) for point in points for box in example.boxes]
            return np.array(hits, dtype=int).reshape(len(points), len(example.boxes))
        size = example.images()[-1].size
        points, targets = parse_points(answer, size), parse_points(example.expected or "", size)
        reach = self.radius / 100 * max(size)
        hits = [math.dist(point[:2], target[:2]) <= reach for point in points for target in targets]
        return np.array(hits, dtype=int).reshape(len(points), len(targets))


def is_inside(point: Point, box: Sequence[float]) -> bool:
    left, top, right, bottom = box
    slack = 0.05 + 1e-9  # the markup rounds to a tenth of a percent
    return left - slack <= point.x <= right + slack and top - slack <= point.y <= bottom + slack
