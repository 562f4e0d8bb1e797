"""What `best_of` should keep, found without it."""

from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from mm_models.generation.judge import Question, yes_probabilities
from tests.checkpoints import DRAWING, EDITING
from tests.conversations import user

CASES = [*((name, False) for name in DRAWING), *((name, True) for name in EDITING)]  # a family, and whether it edits


class Candidate(NamedTuple):
    score: float
    seed: int
    image: Image.Image

    def assert_is(self, image, seed=None, score=None):
        assert np.abs(np.asarray(image, int) - np.asarray(self.image, int)).max() <= 1  # a batch adds in another order
        assert seed in (None, self.seed) and score in (None, pytest.approx(self.score, abs=1e-3))


def ranked(pair, parts, pictures, first_seed):
    """The pictures of successive seeds, the judge's favourite first. `parts` are those of their prompt."""
    question = Question.of([user(*parts)])
    scores = yes_probabilities(*pair, [question.about(picture) for picture in pictures])
    candidates = map(Candidate, scores, range(first_seed, first_seed + len(pictures)), pictures)
    return sorted(candidates, key=lambda candidate: -candidate.score)
