"""The entry to the data set readers. It alone can be imported without `datasets`."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..errors import require_extra

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


def load_conversations(
    source: "str | os.PathLike[str] | Dataset | DatasetDict",
    task: str | None = None,
    *,
    split: str | None = None,
    image_root: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
) -> "Dataset":
    """Read and check a data set, and return it as rows of `{"messages": [...]}` with typed parts.

    Args:
        source: A JSON, JSON Lines, CSV, TSV or Parquet file, a folder, a Hub name, or a `datasets` object.
        task: What captions teach: "caption" (describing) or "draw". Rows of other forms do not need it.
        split: The split to read. By default "train", or the only one.
        image_root: Where relative picture paths start. By default the data file's folder.
        columns: Our column names mapped to yours, such as `{"image": "photo", "text": "caption"}`.

    Raises:
        ValueError: Naming the file, row and field of each bad row. Every picture is opened once to check it.
    """
    require_extra("train", "Reading a data set", "datasets")
    from .checking import RowChecker
    from .sources import read_source
    from .store import store

    checker = RowChecker(task, image_root, columns or {})
    name = str(source) if isinstance(source, str | os.PathLike) else "The data set"
    # read_picture sets warning filters for a moment, and its threads may put them back in the wrong order.
    with warnings.catch_warnings():
        return store(checker.conversations(read_source(source, split), name))
