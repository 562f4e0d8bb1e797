"""How to read a data set, and the names by which its columns are known."""

import codecs
import os
import sys
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from ..errors import InputError, printable

TASKS = ("caption", "draw")
POINT_UNITS = {"pixels": None, "fraction": 1, "percent": 100, "thousandths": 1000}  # a side's length in each

PROMPTS = ("question", "prompt", "query", "instruction")
ANSWERS = ("answer", "completion", "response", "output")
FIELDS = (
    *("messages", "conversations", "texts", "system", "image", *PROMPTS, "input", "history", *ANSWERS),
    *("chosen", "rejected", "text", "source", "target", "instruction_list", "label", "points", "boxes"),
)
# These give way to a column that has the field's own name. Beside pictures, `file_name` only says where they came from.
STAND_INS = {
    **dict.fromkeys(("file_name", "filename", "image_path", "image_url", "image_list"), "image"),
    **dict.fromkeys(("caption", "captions"), "text"),
    "rejected_response": "rejected",
}
SYNONYMS = {"images": "image", **STAND_INS}


@lru_cache(1024)
def folded(column: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", column).casefold().replace("-", " ").split())


def field_named(column: str) -> str:
    return SYNONYMS.get(folded(column), folded(column))


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@dataclass
class Reading:
    """The options of one reading, and the user to whom it speaks. `load_conversations` describes the first six."""

    task: str | None = None
    split: str | None = None
    image_root: str | os.PathLike[str] | None = None
    columns: Mapping[str, str | None] | None = None
    point_unit: str | None = None
    encoding: str | None = None
    answers: Literal["required", "optional", "ignored"] = "required"
    ignore: Collection[str | os.PathLike[str]] = ()  # files and folders that are not data
    documents: Collection[str] = ()  # suffixes of files that count as pictures, but that the caller opens
    only_pictures: bool = False  # whether to pass over a folder's data files
    say: Callable[[str], None] = to_stderr
    sheet_split: str | None = field(default=None, init=False)  # `split`, once a workbook's sheet has answered to it
    doubts: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            raise InputError(f"Unknown task {self.task!r}. Use one of {', '.join(TASKS)}.")
        if self.point_unit is not None and self.point_unit not in POINT_UNITS:
            raise InputError(f"Unknown point_unit {self.point_unit!r}. Use one of {', '.join(POINT_UNITS)}.")
        try:
            b"\n\0\0\0".decode(codecs.lookup(self.encoding or "utf-8").name, "replace")
        except LookupError:
            raise InputError(f"Unknown encoding {self.encoding!r}. Use a name such as cp1252 or shift_jis.") from None
        if unknown := [name for name in self.mapped if name not in FIELDS]:
            raise InputError(
                f"Unknown name {unknown[0]!r} in `columns`, which maps our names to yours, as in "
                f'columns={{"image": "photo"}}. Ours are {", ".join(FIELDS)}.'
            )
        if self.root and not self.root.is_dir():
            raise FileNotFoundError(f"The image_root {self.root} is not a folder.")

    @cached_property
    def root(self) -> Path | None:
        return None if self.image_root is None else Path(self.image_root).expanduser()

    @cached_property
    def mapped(self) -> dict[str, str]:
        """The user's column for each of our fields that was given one."""
        return {field_named(ours): theirs for ours, theirs in (self.columns or {}).items() if theirs}

    @cached_property
    def unread(self) -> set[str]:
        """The columns that the user told us to pass over."""
        return {folded(column) for column, theirs in (self.columns or {}).items() if not theirs}

    def knows(self, column: str) -> bool:
        return field_named(column) in FIELDS or folded(column) in map(folded, self.mapped.values())

    def tell(self, line: str) -> None:
        self.say(printable(line))

    def warn(self, kind: str, message: str) -> None:
        """Only the first doubt of each kind is voiced."""
        if kind not in self.doubts:
            self.doubts.add(kind)
            warnings.warn(printable(message), stacklevel=2)
