"""Metrics for free text."""

import unicodedata

from rapidfuzz.distance import Levenshtein

from .examples import Example
from .judgement import Judgement, Metric, Tally, plain

ANLS_THRESHOLD = 0.5  # from this distance on, an answer is another one, not a misreading of the right one


class ExactMatch(Metric):
    name = "exact_match"

    def judge(self, answer: str, example: Example) -> Judgement:
        matches = plain(answer) == plain(example.expected or "")
        return Judgement(float(matches), {self.name: Tally(int(matches))}, matches)


class Anls(Metric):
    """Average normalised Levenshtein similarity, as in ST-VQA and DocVQA."""

    name = "anls"

    def judge(self, answer: str, example: Example) -> Judgement:
        texts = (" ".join(composed(text).lower().split()) for text in (answer, example.expected or ""))
        distance = Levenshtein.normalized_distance(*texts)
        similarity = 1 - distance if distance < ANLS_THRESHOLD else 0.0
        return Judgement(similarity, {self.name: Tally(similarity)}, distance == 0)


class CharacterErrorRate(Metric):
    """Edits for each expected character. Case and inner spacing count."""

    name = "cer"

    def judge(self, answer: str, example: Example) -> Judgement:
        expected = composed(example.expected or "").strip()
        edits = Levenshtein.distance(composed(answer).strip(), expected)
        return Judgement(1 - edits / max(len(expected), 1), {self.name: Tally(edits, len(expected))}, edits == 0)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
