"""The scores that benchmarks define, each by the rules of its own scorer: TextVQA's, ChartQA's and POPE's."""

import re
from collections.abc import Sequence

from ..errors import InputError
from ..processing.messages import as_list

ENOUGH_AGREEMENT = 3  # so many people who gave an answer make it fully right
TOLERANCE = 0.05  # of ChartQA's numbers, relative to the expected one

MARKS = ';/[]"{}()=+\\_-><@`!'
ARTICLES = ("a", "an", "the")
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# Words that are the same with one apostrophe missing, as their stems for each ending.
CONTRACTIONS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "": "ma'am o'clock 'twas y'all",
}
SPELLINGS = {"none": "0"} | {word: str(number) for number, word in enumerate(NUMBER_WORDS)}
SPELLINGS |= {
    word[:at] + word[at + 1 :]: word
    for ending, stems in CONTRACTIONS.items()
    for word in (stem + ending for stem in stems.split())
    for at in range(len(word))
    if word[at] == "'"
}


def vqa_accuracy(answer: str, expected: Sequence[str]) -> float:
    """The accuracy of VQAv2, TextVQA and VizWiz: an answer is right as far as people gave it too.

    Case, most punctuation and articles do not count, and number words up to ten equal their digits.

    Args:
        answer: The model's answer.
        expected: Each person's answer, repeats included. The benchmarks have ten.

    Returns:
        min(1, matches / 3), averaged over all ways to leave one person out. Of ten, 1, 2, 3 and 4 matches give 0.3,
        0.6, 0.9 and 1.

    Example:
        >>> vqa_accuracy("Two.", ["2"] * 3 + ["3"] * 7)
    """
    if isinstance(expected, str) or len(expected) <= ENOUGH_AGREEMENT:
        raise InputError(f"vqa_accuracy needs the answers of at least 4 people, but got {expected!r:.60}.")
    given = vqa_words(answer)
    agrees = [vqa_words(text) == given for text in expected]
    capped = [min(sum(agrees) - left_out, ENOUGH_AGREEMENT) for left_out in agrees]
    return sum(capped) / (ENOUGH_AGREEMENT * len(capped))


def vqa_words(text: str) -> list[str]:
    text = re.sub("[,?]", "", text.lower()).replace("'s", " 's")
    text = re.sub("[\n\t]", " ", text).strip()
    # A mark parts words, as in "x-ray". But if it stands beside a space anywhere, it vanishes everywhere.
    text = text.translate({ord(mark): "" if f"{mark} " in text or f" {mark}" in text else " " for mark in MARKS})
    words = re.sub(r"\.(?!\d)", "", text).split()
    return [SPELLINGS.get(word, word) for word in words if word not in ARTICLES]


def relaxed_accuracy(answer: str, expected: str | Sequence[str]) -> float:
    """ChartQA's accuracy: a number may be off by 5%, and any other answer must be equal but for case.

    Args:
        answer: The model's answer. "12%" is the number 0.12.
        expected: The right answer, or several that are accepted.

    Returns:
        1 or 0.

    Example:
        >>> relaxed_accuracy("104", "100")
    """

    def is_right(text: str) -> bool:
        given, wanted = number_in(answer.strip()), number_in(text)
        if given is None or not wanted:  # 0 has no relative error
            return answer.strip().lower() == text.lower()
        return abs(given - wanted) / abs(wanted) <= TOLERANCE

    return float(any(is_right(text.strip()) for text in as_list(expected)))


def number_in(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def says_yes(answer: str) -> bool:
    """As POPE reads an answer: whatever its first sentence does not deny."""
    sentence = answer.partition(".")[0].replace(",", "")
    return {"No", "no", "not"}.isdisjoint(sentence.split(" "))
