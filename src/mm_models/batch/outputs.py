"""Where a run's results go: a table, a text file beside each picture, or a folder of drawings."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..data.folders import ledger_of
from ..data.options import folded
from ..data.pictures import is_image_name
from ..errors import InputError
from ..processing.pdf import Page
from .ledger_v1 import Ledger
from .plan import Plan
from .rows_v1 import Row
from .writers import WRITERS


class Table:
    """A row for each of the input's. The other outputs build on it."""

    def __init__(self, path: Path) -> None:
        self.path, self.ledger = path, ledger_of(path)
        self.place, self.name = path, str(path)  # what the readers must not take for input, and what messages call it

    def name_for(self, source: str) -> str:
        """A name that stays the same from any working directory, and when the source and the output move together."""
        path = Path(source).expanduser()
        return os.path.relpath(path.resolve(), self.ledger.parent.resolve()) if path.exists() else source

    def exists(self) -> bool:
        return self.path.exists()

    def holds_others_work(self, earlier: Ledger | None) -> bool:
        return self.path.exists() and not (earlier and earlier.wrote(self.path))

    def placed(self, row: Row) -> Row:
        """The row with its own file, where this output has such."""
        return row

    def own_cells(self, row: Row) -> dict[str, Any]:
        return {"answer": row.answer, "error": row.error}

    def write(self, plan: Plan, rows: Iterable[Row], ledger: Ledger) -> None:
        leading = {"image": {"str"}} | ({"page": {"int"}} if plan.has_pages else {})
        trailing = {name: {"str"} for name in self.own_cells(Row("", {}, None, []))}
        names = free_names(plan.columns, taken=[*leading, *trailing])
        columns = leading | {names[column]: kinds for column, kinds in plan.columns.items()} | trailing
        cells = (
            {"image": row.image, "page": row.page}
            | {names[column]: value for column, value in row.cells.items()}
            | self.own_cells(row)
            for row in rows
        )
        with replacing(self.path) as draft:
            WRITERS[self.path.suffix.lower()](draft, columns, cells)
            ledger.record_table(draft)


class Drawings(Table):
    """Numbered PNG files, and a table that lists them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "drawings.jsonl")
        self.place, self.name = folder, str(folder)

    def exists(self) -> bool:
        return any(not entry.name.startswith(".") for entry in self.place.iterdir())

    def holds_others_work(self, earlier: Ledger | None) -> bool:
        return super().holds_others_work(earlier) if earlier else self.exists()

    def placed(self, row: Row) -> Row:
        return replace(row, file=self.place / f"{row.number:06}.png")

    def own_cells(self, row: Row) -> dict[str, Any]:
        return {"drawing": None if row.error or not row.file else row.file.name, "error": row.error}


class Captions(Table):
    """pear.txt beside pear.jpg, as the data readers pair them. There is no table."""

    def __init__(self, source: Path, overwrite: bool) -> None:
        folder = source if source.is_dir() else source.parent
        super().__init__(folder / f"{'captions' if source.is_dir() else source.name}.txt")  # only its ledger is written
        self.overwrite, self.name = overwrite, f"text files in {folder}"
        self.stems = lru_cache(16)(picture_stems)

    def exists(self) -> bool:
        return True

    def holds_others_work(self, earlier: Ledger | None) -> bool:
        return False  # `placed` keeps it

    def placed(self, row: Row) -> Row:
        if row.error:
            return row
        (source,) = row.pictures
        picture = Path(os.fsdecode(source.pdf if isinstance(source, Page) else source))
        if row.page:
            file = picture.with_name(f"{picture.name}.page-{row.page}.txt")
        elif self.stems(picture.parent)[picture.stem.casefold()] > 1:
            file = picture.with_name(f"{picture.name}.txt")
        else:
            file = picture.with_suffix(".txt")
        return replace(row, file=file, answer="" if file.exists() and not self.overwrite else None)

    def write(self, plan: Plan, rows: Iterable[Row], ledger: Ledger) -> None:
        for _ in rows:  # each saves its own file on the way
            pass


def output_for(output: str, source: str, overwrite: bool) -> Table:
    path, origin = Path(output).expanduser(), Path(source).expanduser()
    if output in (".txt", "*.txt"):
        if not (origin.is_dir() or (origin.is_file() and (is_image_name(source) or source.lower().endswith(".pdf")))):
            raise InputError(f"--output .txt writes beside pictures, but {source} is not a picture or a folder.")
        return Captions(origin, overwrite)
    if path.exists() and origin.exists() and path.samefile(origin):
        raise InputError(f"{output} is the input. Choose another --output.")
    if not output:
        raise InputError("--output is empty.")
    if path.is_dir() or output.endswith(("/", os.sep)) or not (path.suffix or path.name.startswith(".")):
        if path.is_file():
            raise InputError(f"{output} is a file, and not a folder to draw into.")
        return Drawings(path)
    if path.suffix.lower() not in WRITERS:
        raise InputError(
            f"Cannot write {output}. --output takes a file that ends in {', '.join(WRITERS)}; just .txt, for a text "
            "file beside each picture; or a folder to draw into."
        )
    return Table(path)


def free_names(columns: Iterable[str], taken: list[str]) -> dict[str, str]:
    """Each column's name in the output. The input's own `answer` becomes `input_answer`."""
    used, names = {*taken, *map(folded, columns)}, {}
    for column in columns:
        name = column
        while folded(column) in taken and folded(name) in used:
            name = f"input_{name}"
        names[column] = name
        used.add(folded(name))
    return names


def picture_stems(folder: Path) -> Counter[str]:
    return Counter(file.stem.casefold() for file in folder.iterdir() if is_image_name(file.name))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft, which takes the file's name once it is whole."""
    draft = path.with_name(f"{path.name}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
