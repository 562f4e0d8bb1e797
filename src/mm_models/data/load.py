"""The entry to the data set readers. It can be imported without `datasets`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ..errors import require_extra
from .options import ImageRoots, Reading

if TYPE_CHECKING:
    from datasets import Dataset

    from .store import StoredData

# A file, a folder, a Hub name, a list of dicts, a DataFrame, a Dataset or a DatasetDict.
DataSource: TypeAlias = Any


def load_conversations(
    source: DataSource,
    task: str | None = None,
    *,
    split: str | None = None,
    image_root: ImageRoots | None = None,
    columns: Mapping[str, str | None] | None = None,
    point_unit: str | None = None,
    encoding: str | None = None,
) -> "Dataset":
    """Read a data set as conversations, and check every row and picture.

    Args:
        source: A JSON, JSON Lines, CSV, TSV, Excel or Parquet file, a folder, a Hub name, a list of dicts, a
            DataFrame or a `datasets` object. Pictures are paths, URLs, bytes or PIL images.
        task: What captions teach: "caption" (describing) or "draw". Pairs of pictures in "chosen" and "rejected" need
            "draw". Rows of other forms do not need it.
        split: The split, or the sheet of a workbook, to read. By default the rows to train on.
        image_root: Where relative picture paths start, by default the data file's folder. Pictures outside the
            data's folder must lie in it. Of a list of folders, paths start at the first.
        columns: Our column names mapped to yours, such as `{"image": "photo"}`. A column mapped to None is not read.
        point_unit: What points and boxes count in: "pixels", "percent", "fraction" or "thousandths".
        encoding: Of text files that are not Unicode, such as "cp1252".

    Returns:
        Rows of `{"messages": [...]}` with typed parts. Preferences also have "rejected". For scoring, boxes are kept in
        "boxes", several right answers in "accepted", and a question's options in "option_lines".

    Raises:
        InputError: Naming the file, row and field of each bad row.

    Example:
        >>> load_conversations([{"image": "pear.jpg", "question": "What is this?", "answer": "A pear."}])
    """
    return read_data(
        source, task=task, split=split, image_root=image_root, columns=columns, point_unit=point_unit, encoding=encoding
    ).rows


def read_data(source: DataSource, **options: Any) -> "StoredData":
    """The rows with their fingerprints. The options are the fields of `Reading`."""
    require_extra("train", "Reading a data set", "datasets")
    from transformers.utils.logging import tqdm

    from .pictures import Pictures
    from .rows import RowChecker
    from .sources import home_of, name_of, read_source
    from .store import store

    reading = Reading(**options)
    records = tqdm(read_source(source, reading), "Reading", unit=" rows", delay=2, leave=False, disable=None)
    return store(RowChecker(reading, Pictures(reading, source, home_of(source))).samples(records, name_of(source)))
