"""Text from a user's files, made fit to quote in a message."""

import re

# Control characters, which a terminal obeys, and the halves of surrogate pairs, which it cannot print.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LONG_WORD = re.compile(r"(\S{120})\S{100,}(\S{80})")


def printable(text: str) -> str:
    """With control characters spelt out, and the middle of any very long word, such as base64, left out."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], LONG_WORD.sub(r"\1...\2", text))
