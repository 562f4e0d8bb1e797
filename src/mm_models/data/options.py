"""How to read a data set, and the names by which its columns are known."""

import codecs
import io
import json
import logging
import os
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, TextIO, TypeAlias

from ..errors import InputError, printable
from ..processing.messages import as_list

ImageRoots: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

TASKS = ("caption", "draw")
POINT_UNITS = {"pixels": None, "fraction": 1, "percent": 100, "thousandths": 1000}  # a side's length in each

PROMPTS = ("question", "prompt", "query", "instruction")
ANSWERS = ("answer", "completion", "response", "output", "answers")
FIELDS = (
    *("messages", "conversations", "texts", "system", "image", *PROMPTS, "input", "history", "choices", *ANSWERS),
    *("video", "chosen", "rejected", "text", "source", "target", "instruction_list", "label", "points", "boxes"),
    "tools",
)
# These give way to a column that has the field's own name. Beside pictures, `file_name` only says where they came from.
STAND_INS = {
    **dict.fromkeys(("file_name", "filename", "image_path", "image_url", "image_list"), "image"),
    **dict.fromkeys(("video_path", "video_url"), "video"),
    **dict.fromkeys(("caption", "captions"), "text"),
    "rejected_response": "rejected",
    "options": "choices",
}
SYNONYMS = {"images": "image", "videos": "video", **STAND_INS}

logger = logging.getLogger("mm_models.data")


@lru_cache(1024)
def folded(column: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", column).casefold().replace("-", " ").split())


def field_named(column: str) -> str:
    return SYNONYMS.get(folded(column), folded(column))


@dataclass
class Reading:
    """The options of one reading. `load_conversations` describes the first six."""

    task: str | None = None
    split: str | None = None
    image_root: ImageRoots | None = None
    columns: Mapping[str, str | None] | None = None
    point_unit: str | None = None
    encoding: str | None = None
    answers: Literal["required", "optional", "ignored"] = "required"
    evaluating: bool = False  # whether to prefer a split that is not trained on
    ignore: Collection[str | os.PathLike[str]] = ()  # files and folders that are not data
    only_pictures: bool = False  # whether to pass over a folder's data files
    takes_videos: Callable[[], bool] = lambda: False  # asked if a folder to answer holds one
    told: set[str] = field(default_factory=set, init=False)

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
        if absent := [root for root in self.roots if not root.is_dir()]:
            raise FileNotFoundError(f"The image_root {absent[0]} is not a folder.")

    @cached_property
    def roots(self) -> list[Path]:
        return [Path(root).expanduser() for root in as_list(self.image_root)]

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

    def tell(self, line: str, level: int = logging.INFO, kind: str | None = None) -> None:
        """Each line, or the first of each kind, is logged once."""
        if (kind or line) not in self.told:
            self.told.add(kind or line)
            logger.log(level, printable(line))

    def open_text(self, path: Path) -> TextIO:
        """The file is tried whole, so that a wrong encoding shows before any row is used."""
        with path.open("rb") as start:
            unicode = json.detect_encoding(start.read(4))
        for encoding in filter(None, (unicode, self.encoding)):
            with suppress(UnicodeError), path.open(encoding=encoding) as file:
                while file.read(io.DEFAULT_BUFFER_SIZE):
                    pass
                return path.open(encoding=encoding)
        raise InputError(
            f"{path} is not {self.encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding: "
            'encoding="cp1252" is what Excel writes in Western Europe and the Americas.'
        )
