"""The entry to the data set readers. It can be imported without `datasets`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import require_extra
from .options import Reading

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

    from .store import StoredData


def load_conversations(
    source: "str | os.PathLike[str] | Dataset | DatasetDict",
    task: str | None = None,
    *,
    split: str | None = None,
    image_root: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
    point_unit: str | None = None,
    encoding: str | None = None,
) -> "Dataset":
    """Read and check a data set, and return it as rows of `{"messages": [...]}` with typed parts.

    Preference rows also have "rejected", and pointing rows that came with boxes have "boxes".

    Args:
        source: A JSON, JSON Lines, CSV, TSV, Excel or Parquet file, a folder, a Hub name, or a `datasets` object.
        task: What captions teach: "caption" (describing) or "draw". Rows of other forms do not need it.
        split: The split, or the sheet of a workbook, to read. By default "train", or the only one.
        image_root: Where relative picture paths start. By default the data file's folder.
        columns: Our column names mapped to yours, such as `{"image": "photo"}`. A column mapped to None is not read.
        point_unit: What points and boxes count in: "pixels" (the default), "percent", "fraction" or "thousandths".
        encoding: Of text files that are not Unicode, such as "cp1252". By default it is guessed, with a warning.

    Raises:
        ValueError: Naming the file, row and field of each bad row. Every picture is opened once to check it.
    """
    return read_data(
        source, task=task, split=split, image_root=image_root, columns=columns, point_unit=point_unit, encoding=encoding
    ).rows


def read_data(source: "str | os.PathLike[str] | Dataset | DatasetDict", **options: Any) -> "StoredData":
    """The rows with their fingerprints. The options are the fields of `Reading`."""
    require_extra("train", "Reading a data set", "datasets")
    from transformers.utils.logging import tqdm

    from .checking import RowChecker
    from .pictures import Pictures
    from .sources import home_of, name_of, read_source
    from .store import store

    reading = Reading(**options)
    records = tqdm(read_source(source, reading), "Reading", unit=" rows", delay=2, leave=False, disable=None)
    return store(RowChecker(reading, Pictures(reading, home_of(source))).examples(records, name_of(source)))
