"""Benchmarks' files as they are published: their own column names, their pictures, and their accepted answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from .options import ANSWERS, PROMPTS, field_named
from .pictures import is_image_name
from .values import BadRow, Record, is_blank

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


def as_published(records: Records, read_again: Callable[[], Records]) -> Iterator[Record | BadRow]:
    """`read_again` gives all the rows of the same file, those of other splits too."""
    with SharedPictures(read_again) as shared:
        for record in records:
            yield with_layout(shared.filled_in(record)) if isinstance(record, Record) else record


def with_layout(record: Record) -> Record:
    layout = next((layout for layout in LAYOUTS.values() if layout.marks <= record.cells.keys()), None)
    if layout is None:
        return record
    # Copies on the Hub add columns of the usual names, and those count. InfographicVQA's URLs are only its sources.
    own = {field_named(column) for column in record.cells if column != "image_url"}
    names = {name: column for name, column in layout.names.items() if own.isdisjoint(RIVALS[name])}
    record = record._replace(names=tuple(names.items()))
    if "image" not in names or is_blank(written := record.cells[names["image"]]):
        return record
    file = f"{written}{layout.suffix}"
    folder = next((record.folder / name for name in layout.folders if (record.folder / name / file).is_file()), None)
    return record._replace(folder=folder or record.folder, meant={names["image"]: file})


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
        if (index := index_for_picture(record.cells)) is None:
            return record
        self.file = self.file or self.gather()
        if index not in self.places:
            return record
        start, length = self.places[index]
        self.file.seek(start)
        return record._replace(meant={"image": self.file.read(length).decode()})

    def gather(self) -> IO[bytes]:
        def rows() -> Iterator[dict[str, Any]]:
            return (record.cells for record in self.read() if isinstance(record, Record))

        file = TemporaryFile()  # noqa: SIM115
        wanted = set(map(index_for_picture, rows()))
        for cells in rows():
            index, picture = str(cells.get("index")), cells.get("image")
            if index in wanted and isinstance(picture, str) and index_for_picture(cells) is None:
                self.places[index] = (file.tell(), file.write(picture.encode(errors="replace")))
        return file


def index_for_picture(cells: Mapping[str, Any]) -> str | None:
    cell = cells.get("image")
    if "index" not in cells or not isinstance(cell, str | int):
        return None
    return None if len(index := str(cell)) > MAX_INDEX_LENGTH or not index or is_image_name(index) else index
