"""The lines of a text file, in whichever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from ..errors import InputError, require_extra
from .options import Reading
from .records import BadRow, Record

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
# What Excel and Notepad write where they do not write Unicode.
CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950"]
CODE_PAGES += ["cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "utf_16_le", "utf_16_be"]
SAMPLE_LINES, SAMPLE_BYTES, LONGEST_SAMPLE = 200, 4096, 2**14
UNDECODED = re.compile("[\udc80-\udcff]")
NOT_TEXT = "It has bytes that do not fit the file's encoding. Save the file as UTF-8, or set `encoding`."


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    """Bytes that cannot be decoded spoil only their own row, which `is_damaged` then tells."""
    encoding = encoding_of(path, reading)
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            yield file
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text: {error}.") from None


def read_lines(path: Path, reading: Reading) -> Iterator[str]:
    with open_text(path, reading) as file:
        for line in file:
            yield line.removeprefix("\ufeff")  # files that were joined keep each one's mark


def is_damaged(text: str) -> bool:
    return not text.isascii() and UNDECODED.search(text) is not None


def encoding_of(path: Path, reading: Reading) -> str:
    with path.open("rb") as file:
        head = file.read(SAMPLE_BYTES)
        if marked := [encoding for mark, encoding in BYTE_ORDER_MARKS.items() if head.startswith(mark)]:
            return marked[0]
        file.seek(0)
        lines = iter(lambda: file.readline(LONGEST_SAMPLE), b"")
        telling = list(islice((line for line in lines if not line.isascii()), SAMPLE_LINES))
    is_wide = 4 * head.count(0) > len(head)
    foreign = [line for line in telling if is_damaged(inner_text(line))]
    if not is_wide and 2 * len(foreign) <= len(telling):  # text in a code page is hardly ever valid UTF-8
        return "utf-8"
    return reading.encoding or guessed_encoding(head if is_wide else b"".join(foreign), path, reading)


def inner_text(line: bytes) -> str:
    """A very long line comes in pieces, whose ends may cut a character in two."""
    if len(line) == LONGEST_SAMPLE:
        line = line.rstrip(bytes(range(128, 256)))
    return line.lstrip(bytes(range(128, 192))).decode(errors="surrogateescape")


def guessed_encoding(sample: bytes, path: Path, reading: Reading) -> str:
    require_extra("train", f"Reading {path}, which is not UTF-8,", "charset_normalizer")
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=CODE_PAGES)
    if (best := matches.best()) is None:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or set `encoding`.")
    # A few accents fit several code pages equally well. The most widely used one wins.
    fitting = {name for match in matches if match.chaos <= best.chaos for name in match.could_be_from_charset}
    encoding = "cp1252" if "cp1252" in fitting else best.encoding
    words = [word for word in re.split(r"[\s,;]+", sample.decode(encoding, "replace")) if not word.isascii()]
    if words:
        reading.warn(
            f"encoding {encoding}",
            f"{path} is not UTF-8, and is read as {encoding}: {' '.join(words[:4])[:80]!r}. "
            "If that looks wrong, set `encoding`.",
        )
    return encoding


def read_prompt_lines(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    lines = ((line, text.strip()) for line, text in enumerate(read_lines(path, reading), 1) if text.strip())
    for number, (line, text) in enumerate(lines, 1):
        where = f"{path}, row {number} (line {line})"
        yield BadRow(where, NOT_TEXT) if is_damaged(text) else Record(where, {"prompt": text}, path.parent)
