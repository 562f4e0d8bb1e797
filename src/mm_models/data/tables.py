"""Rows of Parquet files and of `datasets` objects. Pictures stay as they are stored: a path, or a file's bytes."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from pyarrow import parquet

from ..errors import InputError
from .records import Record

BATCH_ROWS = 32
READ_BUFFER = 2**20


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        # With a buffer, a row group is read page by page. One group may hold all the pictures.
        with parquet.ParquetFile(path, buffer_size=READ_BUFFER, pre_buffer=False) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            yield from numbered(plain_rows(file.iter_batches(BATCH_ROWS), features), str(path), path.parent)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def read_dataset(dataset: datasets.Dataset, name: str, folder: Path) -> Iterator[Record]:
    if dataset.format["type"] == "custom":  # the rows are whatever the user's transform makes of them
        return numbered(dataset, name, folder)
    return numbered(plain_rows(dataset.with_format("arrow").iter(BATCH_ROWS), dataset.features), name, folder)


def numbered(rows: Iterable[dict[str, Any]], name: str, folder: Path) -> Iterator[Record]:
    return (Record(f"{name}, row {index + 1} (index {index})", row, folder) for index, row in enumerate(rows))


def plain_rows(batches: Iterable[pa.Table | pa.RecordBatch], features: datasets.Features) -> Iterator[dict[str, Any]]:
    return (plain(row, features) for batch in batches for row in batch.to_pylist())


def plain(value: Any, feature: Any) -> Any:
    """The stored value, with class numbers as their names and JSON parsed."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {name: plain(item, feature.get(name)) for name, item in value.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return [plain(item, feature.feature) for item in value]
    if isinstance(feature, datasets.ClassLabel):
        return feature.names[value] if 0 <= value < len(feature.names) else None  # -1 stands for "no label"
    if isinstance(feature, getattr(datasets, "Json", ())):  # not in the first releases of datasets 4
        return json.loads(value)
    return value
