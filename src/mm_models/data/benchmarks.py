"""Benchmarks' files as they are published: their own column names, their pictures, and their accepted answers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from ..errors import InputError, printable
from .options import ANSWERS, PROMPTS, Reading, field_named, folded
from .pictures import is_image_name
from .values import BadRow, FieldError, Record, is_blank

Records = Iterable[Record | BadRow]

MAX_INDEX_LENGTH = 64  # VLMEvalKit takes a longer cell for the picture itself


class Layout(NamedTuple):
    marks: set[str]  # the columns that give it away
    names: dict[str, str]  # its column for each of our fields
    folders: tuple[str, ...] = ()  # where its pictures may lie, beside the file
    suffix: str = ""  # what its pictures' names lack


LAYOUTS = {
    "POPE": Layout({"question_id", "text", "label"}, {"question": "text", "answer": "label"}),
    "ChartQA": Layout({"imgname", "query", "label"}, {"image": "imgname", "answer": "label"}, ("png",)),
    "ChartQA on the Hub": Layout({"human_or_machine", "query", "label"}, {"answer": "label"}),
    "InfographicVQA": Layout({"image_local_name", "question"}, {"image": "image_local_name"}),
    "TextVQA": Layout(
        {"image_id", "image_classes", "question"}, {"image": "image_id"}, ("train_images", "test_images"), ".jpg"
    ),
}
RIVALS = {"question": {*PROMPTS, "messages", "conversations"}, "answer": set(ANSWERS), "image": {"image"}}

PICK_A_PIC = {"jpg_0", "jpg_1", "label_0"}
VERL_OMNI = {"img_win", "img_lose"}
LABEL_WORDS = {"true": "1", "false": "0", **dict.fromkeys(("", "none", "null", "na", "n/a", "-1", "-1.0"), "nan")}


def as_published(records: Records, read_again: Callable[[], Records]) -> Iterator[Record | BadRow]:
    """`read_again` gives all the rows of the same file, those of other splits too."""
    with SharedPictures(read_again) as shared:
        for record in records:
            yield with_layout(shared.filled_in(record)) if isinstance(record, Record) else record


def with_pairs(records: Records, reading: Reading, name: str) -> Iterator[Record | BadRow]:
    """Published pairs of pictures with the better one named, and without the rows in which neither is."""
    left_out: Counter[str] = Counter()
    found = False
    for record in records:
        try:
            pair = as_pair(record, reading) if isinstance(record, Record) else record
        except FieldError as error:
            pair = BadRow(record.where, error.cause, error.field)
        if isinstance(pair, str):
            left_out[pair] += 1
        else:
            found = True
            yield pair
    if left_out:
        counts = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
        if not found:
            cause = (
                f"{name} has no pair to learn from: {counts}. 'label_0' is 1 where 'jpg_0' won, and 0 where it lost."
            )
            raise InputError(printable(cause))
        reading.tell(f"Left out {left_out.total()} pair(s) of {name}: {counts}.")


def as_pair(record: Record, reading: Reading) -> Record | str:
    """The record with its `chosen` and `rejected` named, or why it is left out. Other records stay as they are."""
    columns = by_folded_name(record.cells)
    if not (columns.keys() >= PICK_A_PIC or columns.keys() >= VERL_OMNI):
        return record
    # The user may have picked one picture to learn, by a mapping or in a column of their own.
    own = {field_named(column) for column in columns if column not in reading.unread}
    is_mapped = not (PICK_A_PIC | VERL_OMNI).isdisjoint(map(folded, reading.mapped.values()))
    is_captioned = "text" in own and ("image" in own or "image" in reading.mapped)
    if is_mapped or is_captioned or "label_0" in reading.unread or own & {"chosen", "rejected"}:
        return record

    def named(chosen: str, rejected: str) -> Record:
        return record._replace(names=(("chosen", columns[chosen]), ("rejected", columns[rejected])))

    def label(name: str, allowed: tuple[float, ...] = (0, 1)) -> float:
        is_read = name in columns and name not in reading.unread
        return read_label(record, columns[name], allowed) if is_read else math.nan

    if columns.keys() >= VERL_OMNI:
        return named("img_win", "img_lose")
    if reading.answers == "ignored" or reading.unread >= {"jpg_0", "jpg_1"}:  # only the prompts are wanted
        return named("jpg_0", "jpg_1")
    if label("has_label") == 0 or math.isnan(first_won := label("label_0", (0, 0.5, 1))):
        return "without a label"
    if label("are_different") == 0:
        return "of one picture twice"
    if first_won == 0.5:
        return "tied"
    if "caption" in columns and own.isdisjoint(PROMPTS) and is_blank(record.cells[columns["caption"]]):
        return "without a caption"
    return named("jpg_0", "jpg_1") if first_won else named("jpg_1", "jpg_0")


def read_label(record: Record, column: str, allowed: tuple[float, ...]) -> float:
    """NaN if there is none. Tables spell 1 as "1", "1.0", "1,0" or "TRUE"."""
    written = str(record.cells[column]).strip()
    with suppress(ValueError):
        number = float(LABEL_WORDS.get(written.lower(), written.replace(",", ".")))
        if number in allowed or math.isnan(number):
            return number
    raise FieldError(column, f"Expected one of {', '.join(map(str, allowed))}, but got {written!r:.60}.")


def by_folded_name(columns: Iterable[str]) -> dict[str, str]:
    return {folded(column): column for column in columns}


def with_layout(record: Record) -> Record:
    columns = by_folded_name(record.cells)
    layout = next((layout for layout in LAYOUTS.values() if layout.marks <= columns.keys()), None)
    if layout is None:
        return record
    # Copies on the Hub add columns of the usual names, and those count. InfographicVQA's URLs are only its sources.
    own = {field_named(column) for column in columns if column != "image_url"}
    names = {name: columns[column] for name, column in layout.names.items() if own.isdisjoint(RIVALS[name])}
    record = record._replace(names=tuple(names.items()))
    if "image" not in names or is_blank(written := record.cells[names["image"]]):
        return record
    file = f"{written}{layout.suffix}"
    folder = next((record.folder / name for name in layout.folders if (record.folder / name / file).is_file()), None)
    return record._replace(folder=folder or record.folder, meant={names["image"]: file})


class TableRow(NamedTuple):
    """The two cells by which VLMEvalKit's rows share pictures."""

    number: str  # its `index`
    image: str

    @classmethod
    def of(cls, record: Record) -> "TableRow":
        cells = {folded(column): cell for column, cell in record.cells.items()}
        pair = (cells.get(name) for name in ("index", "image"))
        # pandas may have turned 7 into 7.0.
        return cls(*(str(cell).removesuffix(".0") if isinstance(cell, str | int | float) else "" for cell in pair))

    @property
    def pictures_index(self) -> str | None:
        """Of the row that has its picture, if that is another."""
        is_index = self.number and 0 < len(self.image) <= MAX_INDEX_LENGTH and not is_image_name(self.image)
        return self.image if is_index else None


class SharedPictures:
    """VLMEvalKit's tables hold a picture once. Other rows about it, earlier or later, have that row's `index` instead.

    Such pictures wait in a temporary file, since a table may have gigabytes of them.
    """

    def __init__(self, read: Callable[[], Records]) -> None:
        self.read = read
        self.file: IO[bytes] | None = None
        self.places: dict[str, tuple[int, int]] = {}  # by index: where the cell starts in the file, and its length

    def __enter__(self) -> "SharedPictures":
        return self

    def __exit__(self, *_: object) -> None:
        if self.file:
            self.file.close()

    def filled_in(self, record: Record) -> Record:
        if (index := TableRow.of(record).pictures_index) is None:
            return record
        self.file = self.file or self.gather()
        if index not in self.places:
            return record
        start, length = self.places[index]
        self.file.seek(start)
        return record._replace(meant={by_folded_name(record.cells)["image"]: self.file.read(length).decode()})

    def gather(self) -> IO[bytes]:
        def rows() -> Iterator[TableRow]:
            return (TableRow.of(record) for record in self.read() if isinstance(record, Record))

        file = TemporaryFile()  # noqa: SIM115
        wanted = {row.pictures_index for row in rows()}
        for row in rows():
            if row.number in wanted and row.pictures_index is None:
                self.places[row.number] = (file.tell(), file.write(row.image.encode(errors="replace")))
        return file
