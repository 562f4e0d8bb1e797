"""Where a run's results go: a table, a text file beside each picture, or a folder of drawings."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from ..data.options import folded
from ..data.pictures import is_image_name, is_media_name
from ..data.sources import ledger_of
from ..errors import InputError
from .json_answers import answers_for
from .ledger import Entry
from .rows import BatchRow, file_of

Cells = Mapping[str, Any]  # values of the types that JSON has
Columns = Mapping[str, pa.DataType]  # in order

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001 (Asian spreadsheets obey the wide signs too)
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
GROUP_ROWS = 1000
ARROW_TYPES = [({"bool"}, pa.bool_()), ({"int", "long"}, pa.int64()), ({"int", "float"}, pa.float64())]


class Table:
    """A row for each of the input's. The other outputs build on it."""

    own_columns: tuple[str, ...] = ("answer", "finish_reason", "error")

    def __init__(self, path: Path, json_schema: dict[str, Any] | None = None, has_choices: bool = False) -> None:
        self.path = path
        self.json_schema = json_schema
        self.has_choices = has_choices
        self.place = path  # as the user knows the output
        self.ledger = ledger_of(path)

    def name_for(self, source: str | os.PathLike[str]) -> str:
        """A name that stays the same from any working directory, and when the source and the output move together."""
        path = Path(source).expanduser()
        return os.path.relpath(path.resolve(), self.ledger.parent.resolve()) if path.exists() else str(source)

    def exists(self) -> bool:
        return self.path.exists()

    def file_for(self, row: BatchRow) -> Path | None:
        return None

    def own_cells(self, entry: Entry) -> Cells:
        return {column: entry[column] for column in self.own_columns}

    def write(self, draft: Path, planned: Iterable[Entry], finished: Iterable[Entry]) -> None:
        """Both are the same rows. The first pass finds the columns, and the second waits for each answer."""
        kinds: dict[str, set[str]] = {}
        leading = {"image": pa.string()}
        for entry in planned:
            if entry["page"]:
                leading["page"] = pa.int64()
            for column, value in json.loads(entry["cells"]).items():
                kinds.setdefault(column, set()).add(kind_of(value))
        del kinds["image"]
        chosen = {"answer": pa.string(), "probability": pa.float64()} if self.has_choices else {}
        names = free_names(kinds, taken=[*leading, *self.own_columns, *chosen])
        columns = leading | {names[column]: arrow_type(kinds[column]) for column in kinds}
        own = dict.fromkeys(self.own_columns, pa.string())
        suffix = self.path.suffix.lower()
        answers = None if self.json_schema is None else answers_for(suffix, self.json_schema, [*columns, *own])
        typed = answers.columns if answers else chosen

        def cells(entry: Entry) -> Cells:
            given = {names.get(column, column): value for column, value in json.loads(entry["cells"]).items()}
            row = {"page": entry["page"], **given, **self.own_cells(entry)}
            if chosen and entry["answer"] is not None:
                row |= json.loads(entry["answer"])
            if answers and entry["answer"] is not None:
                try:
                    row |= answers.cells(entry["answer"])
                except (ValueError, OverflowError):
                    row |= {"answer": None, "error": f"This answer does not fit the table's types: {entry['answer']}"}
            return row

        WRITERS[suffix](draft, columns | typed | own | typed, map(cells, finished))


class Drawings(Table):
    """Numbered PNG files, and a table that lists them."""

    def __init__(self, folder: Path, is_judged: bool) -> None:
        super().__init__(folder / "drawings.jsonl")
        self.place = folder
        self.own_columns = ("drawing", "seed", "score", "error") if is_judged else ("drawing", "error")

    def exists(self) -> bool:
        return any(not entry.name.startswith(".") for entry in self.place.iterdir())

    def file_for(self, row: BatchRow) -> Path:
        return self.place / f"{row.number:06}.png"

    def own_cells(self, entry: Entry) -> Cells:
        file = self.place / f"{entry['number']:06}.png"
        if entry["answer"] is None or not file.exists():
            return {"error": entry["error"]}
        return {"drawing": file.name, **json.loads(entry["answer"] or "{}"), "error": entry["error"]}


class Captions(Table):
    """pear.txt beside pear.jpg, as the data readers pair them. There is no table."""

    def __init__(self, source: Path) -> None:
        self.place = source if source.is_dir() else source.parent
        self.ledger = ledger_of(self.place / f"{'captions' if source.is_dir() else source.name}.txt")
        self.path = self.ledger.with_suffix("")  # never written
        self.stems = lru_cache(16)(picture_stems)

    def exists(self) -> bool:
        return True

    def file_for(self, row: BatchRow) -> Path:
        (source,) = row.pictures
        picture = Path(os.fsdecode(file_of(source)))
        if row.page:
            return picture.with_name(f"{picture.name}.page-{row.page}.txt")
        # A phone's clip does not take the plain name from the photo beside it.
        if self.stems(picture.parent, row.has_video)[picture.stem.casefold()] > 1:
            return picture.with_name(f"{picture.name}.txt")
        return picture.with_suffix(".txt")


def output_for(output: str, data: Any, json_schema: dict[str, Any] | None, has_choices: bool, is_judged: bool) -> Table:
    path = Path(output).expanduser()
    source = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if output in (".txt", "*.txt"):
        if source and (source.is_dir() or (source.is_file() and is_media_name(source.name))):
            return Captions(source)
        raise InputError(f"`output` .txt writes beside pictures, but {source or 'the data'} is no picture or folder.")
    if source and path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"{output} is the input. Choose another `output`.")
    if not output:
        raise InputError("`output` is empty.")
    if path.is_dir() or output.endswith(("/", os.sep)) or not (path.suffix or path.name.startswith(".")):
        if path.is_file():
            raise InputError(f"{output} is a file, and not a folder to draw into.")
        return Drawings(path, is_judged)
    if path.suffix.lower() not in WRITERS:
        raise InputError(
            f"Cannot write {output}. `output` takes a file that ends in {', '.join(WRITERS)}; just .txt, for a text "
            "file beside each picture; or a folder to draw into."
        )
    return Table(path, json_schema, has_choices)


def free_names(columns: Iterable[str], taken: list[str]) -> dict[str, str]:
    """Each column's name in the output. The input's own `answer` becomes `input_answer`."""
    used = {*taken, *map(folded, columns)}
    names = {}
    for column in columns:
        name = column
        while folded(column) in taken and folded(name) in used:
            name = f"input_{name}"
        names[column] = name
        used.add(folded(name))
    return names


def picture_stems(folder: Path, with_videos: bool) -> Counter[str]:
    counts = is_media_name if with_videos else is_image_name
    return Counter(file.stem.casefold() for file in folder.iterdir() if counts(file.name))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft, which takes the file's name once it is whole."""
    draft = path.with_name(f"{path.name}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def kind_of(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:  # which a float would round
        return "long" if abs(value) < 2**63 else "str"
    return type(value).__name__


def write_json_lines(path: Path, columns: Columns, rows: Iterable[Cells]) -> None:
    with path.open("w", encoding="utf-8", buffering=1) as file:
        for row in rows:
            file.write(json.dumps({column: row.get(column) for column in columns}, ensure_ascii=False) + "\n")


def write_csv(path: Path, columns: Columns, rows: Iterable[Cells]) -> None:
    # Without the byte-order mark, Excel would read it in the system's code page.
    with path.open("w", encoding="utf-8-sig", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(map(harmless, columns))
        writer.writerows([harmless(as_cell(row.get(column)) or "") for column in columns] for row in rows)


def harmless(cell: str) -> str:
    """Spreadsheets take what follows an apostrophe for text. Our reader takes one off, so the cell's own gets one."""
    return f"'{cell}" if FORMULA.match(cell.lstrip("'")) and not NUMBER.fullmatch(cell) else cell


def as_cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def write_parquet(path: Path, columns: Columns, rows: Iterable[Cells]) -> None:
    schema = pa.schema(columns)
    texts = {column.name for column in schema if column.type == pa.string()}
    typed = ({name: as_cell(value) if name in texts else value for name, value in row.items()} for row in rows)
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(typed, GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def arrow_type(kinds: set[str]) -> pa.DataType:
    """Text, unless all values are numbers or all are truth values."""
    kinds = kinds - {"NoneType"}
    return next((found for fitting, found in ARROW_TYPES if kinds and kinds <= fitting), pa.string())


WRITERS: dict[str, Callable[[Path, Columns, Iterable[Cells]], None]] = {
    ".jsonl": write_json_lines,
    ".csv": write_csv,
    ".parquet": write_parquet,
}
