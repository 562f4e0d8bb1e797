"""Rows of Parquet files and of `datasets` objects. Pictures stay as they are stored: a path, or a file's bytes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ..errors import InputError
from .options import Reading
from .records import Record
from .values import JSON

BATCH_ROWS = 32
READ_BUFFER = 2**20
NARROW_FLOATS = {pa.float16(): np.float16, pa.float32(): np.float32}


def read_parquet(path: Path, reading: Reading) -> Iterator[Record]:
    try:
        # With a buffer, a row group is read page by page. One group may hold all the pictures.
        with parquet.ParquetFile(path, buffer_size=READ_BUFFER, pre_buffer=False) as file:
            features = features_of(file.schema_arrow)
            yield from numbered(plain_rows(file.iter_batches(BATCH_ROWS), features), str(path), path.parent)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def features_of(schema: pa.Schema) -> datasets.Features:
    """Of the columns whose type `datasets` has. The others, such as maps, are read as Arrow gives them."""
    known = []
    for column in schema:
        with suppress(ValueError, NotImplementedError):
            datasets.Features.from_arrow_schema(pa.schema([column]))
            known.append(column)
    return datasets.Features.from_arrow_schema(pa.schema(known, schema.metadata))


def read_dataset(dataset: datasets.Dataset, name: str, folder: Path) -> Iterator[Record]:
    if dataset.format["type"] == "custom":  # the rows are whatever the user's transform makes of them
        return numbered(dataset, name, folder)
    return numbered(plain_rows(dataset.with_format("arrow").iter(BATCH_ROWS), dataset.features), name, folder)


def read_objects(rows: Any, name: str) -> Iterator[Record]:
    if isinstance(rows, pd.DataFrame):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return numbered(rows, name, Path())


def numbered(rows: Iterable[dict[str, Any]], name: str, folder: Path) -> Iterator[Record]:
    return (Record(f"{name}, row {index + 1} (index {index})", row, folder) for index, row in enumerate(rows))


def plain_rows(batches: Iterable[pa.Table | pa.RecordBatch], features: datasets.Features) -> Iterator[dict[str, Any]]:
    for batch in batches:
        kind = pa.struct(batch.schema)
        yield from (plain(row, kind, features) for row in batch.to_pylist())


def plain(value: Any, kind: pa.DataType, feature: Any) -> Any:
    """The stored value, with class numbers as their names, JSON parsed, and floats as short as they were typed."""
    if value is None:
        return None
    if isinstance(feature, datasets.ClassLabel):
        return feature.names[value] if 0 <= value < len(feature.names) else None  # -1 stands for "no label"
    if isinstance(feature, getattr(datasets, "Json", ())):  # not in the first releases of datasets 4
        return JSON.decode(value)
    if isinstance(value, float) and kind in NARROW_FLOATS:
        return float(str(NARROW_FLOATS[kind](value)))  # as a double, 0.1 would be 0.10000000149011612
    if isinstance(kind, pa.StructType):
        features = feature if isinstance(feature, dict) else {}
        return {name: plain(item, kind[name].type, features.get(name)) for name, item in value.items()}
    if isinstance(kind, pa.MapType):
        return {str(key): plain(item, kind.item_type, None) for key, item in value}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [plain(item, kind.value_type, getattr(feature, "feature", None)) for item in value]
    return value
