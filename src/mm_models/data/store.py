"""Conversations, written to one Arrow file that `datasets` maps into memory.

The file is named after a hash of its rows and of their pictures' pixels. It is written anew on every load, so it
is never stale, and the same data never takes room twice. The hash is also the fingerprint that keys `Dataset.map`.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import pyarrow as pa
from datasets import Features, List, Value

from .chats import Turn
from .fields import ImageFile

# One schema for every form, so that any two results can be concatenated.
PART = {"type": Value("string"), "text": Value("string"), "image": {"bytes": Value("binary"), "path": Value("string")}}
FEATURES = Features({"messages": List({"role": Value("string"), "content": List(PART)})})
BATCH_ROWS = 1000
BATCH_BYTES = 2**24


def store(conversations: Iterable[list[Turn]]) -> datasets.Dataset:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "mm_models").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "rows.arrow")
        fingerprint = write(conversations, draft)
        file = folder / f"{fingerprint}.arrow"
        if not file.exists() or file.stat().st_size != draft.stat().st_size:  # another process may have it mapped
            draft.replace(file)
    return datasets.Dataset(datasets.table.MemoryMappedTable.from_file(str(file)), fingerprint=fingerprint)


def write(conversations: Iterable[list[Turn]], file: Path) -> str:
    digest, schema = hashlib.sha256(), FEATURES.arrow_schema
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches(conversations):
            rows = pa.RecordBatch.from_pylist([as_row(turns) for turns in batch], schema)
            writer.write_batch(rows)
            digest.update(rows.serialize())
            digest.update(repr([(part.size, part.checksum) for turns in batch for part in images(turns)]).encode())
    return digest.hexdigest()[:32]


def batches(conversations: Iterable[list[Turn]]) -> Iterator[list[list[Turn]]]:
    batch, size = [], 0
    for turns in conversations:
        batch.append(turns)
        size += sum(len(image.content or image.path or "") for image in images(turns))
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def images(turns: list[Turn]) -> Iterator[ImageFile]:
    return (part for turn in turns for part in turn.parts if isinstance(part, ImageFile))


def as_row(turns: list[Turn]) -> dict[str, Any]:
    return {"messages": [{"role": turn.role, "content": [as_part(part) for part in turn.parts]} for turn in turns]}


def as_part(part: str | ImageFile) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "image": {"bytes": part.content, "path": part.path}}
