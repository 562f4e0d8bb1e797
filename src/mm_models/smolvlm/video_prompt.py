"""The words that SmolVLM2 was trained to find around a video's frames."""

from datetime import timedelta

from ..processing.pieces import ImagePart
from ..processing.video import Video

OPENING = "You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def video_prompt(video: Video, frames: list[ImagePart]) -> list[str | ImagePart]:
    duration = timedelta(seconds=int(video.duration))
    parts: list[str | ImagePart] = [OPENING.format(count=in_words(len(frames)), duration=duration)]
    for time, frame in zip(video.times, frames, strict=True):
        minutes, seconds = divmod(int(time), 60)
        parts += [f"\nFrame from {minutes:02}:{seconds:02}:", frame]
    return [*parts, "\n\n"]


def in_words(number: int) -> str:
    """As the package num2words writes it, which the authors use."""
    if number < 20:
        return BELOW_TWENTY[number]
    if number < 100:
        return TENS[number // 10 - 2] + (f"-{in_words(number % 10)}" if number % 10 else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    joint = " and " if rest < 100 else ", "
    return f"{in_words(count)} {name}" + (joint + in_words(rest) if rest else "")
