"""Conversations, written to one Arrow file that `datasets` maps into memory.

The file is named after a hash of its rows and of their pictures' pixels. It is written anew on every load, so it
is never stale, and the same data never takes room twice. The hash is also the fingerprint that keys `Dataset.map`.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import datasets
import pyarrow as pa
from datasets import Features, List, Value

from .chats import Turn, text_part
from .forms import Sample
from .pictures import ImageFile
from .preferences import as_seen, has_picture

# One schema for every form, so that any two results can be concatenated. A video's file is under "image" too.
PART = {"type": Value("string"), "text": Value("string"), "image": {"bytes": Value("binary"), "path": Value("string")}}
MESSAGES = List({"role": Value("string"), "content": List(PART)})
EXTRAS = {
    "rejected": MESSAGES,
    "boxes": List(List(Value("float64"))),
    "columns": Value("string"),
    "accepted": List(Value("string")),
    "option_lines": List(Value("string")),
}
FEATURES = Features({"messages": MESSAGES, **EXTRAS})
# Saved runs hold fingerprints, and these depend on where the batches end.
BATCH_ROWS = 1000
BATCH_BYTES = 2**24


class StoredData(NamedTuple):
    rows: datasets.Dataset  # "messages", and those of EXTRAS that some row fills
    fingerprint: str  # of the messages, with their pictures' paths and pixels
    content_fingerprint: str  # of all that is learnt, wherever the pictures lie
    subjects: list[tuple[int, ...]]  # for each row, what no held-out row may share with it


def store(samples: Iterable[Sample]) -> StoredData:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "mm_models").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    messages, extras, content = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    filled: set[str] = set()
    subjects: list[tuple[int, ...]] = []
    with TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "rows.arrow")
        for batch, rows in write(samples, draft):
            messages.update(rows.select(["messages"]).serialize())
            pictures = [(image.size, image.checksum) for row in batch for image in images(all_turns(row))]
            messages.update(repr(pictures).encode())
            extras.update(rows.select(list(EXTRAS)).serialize())
            content.update("".join(map(content_of, batch)).encode())
            subjects += map(subjects_of, batch)
            filled.update(name for name in EXTRAS if rows[name].null_count < len(rows))
        whole = hashlib.sha256(messages.digest() + extras.digest() + content.digest()) if filled else messages
        file = folder / f"{whole.hexdigest()[:32]}.arrow"
        if not file.exists() or file.stat().st_size != draft.stat().st_size:  # another process may have it mapped
            draft.replace(file)
    data = datasets.Dataset(datasets.table.MemoryMappedTable.from_file(str(file)), fingerprint=file.stem)
    data = data.remove_columns([name for name in EXTRAS if name not in filled], new_fingerprint=file.stem)
    return StoredData(data, messages.hexdigest()[:32], content.hexdigest()[:32], subjects)


def write(samples: Iterable[Sample], file: Path) -> Iterator[tuple[list[Sample], pa.RecordBatch]]:
    schema = FEATURES.arrow_schema
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches(samples):
            rows = pa.RecordBatch.from_pylist([as_row(sample) for sample in batch], schema)
            writer.write_batch(rows)
            yield batch, rows


def batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    size = 0
    for sample in samples:
        batch.append(sample)
        size += sum(len(image.content or image.path or "") for image in images(all_turns(sample)))
        size += len(sample.columns or "")
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def images(turns: list[Turn]) -> Iterator[ImageFile]:
    return (part for turn in turns for part in turn.parts if isinstance(part, ImageFile))


def all_turns(sample: Sample) -> list[Turn]:
    return [*sample.turns, sample.rejected] if sample.rejected else sample.turns


def content_of(sample: Sample) -> str:
    said = list(map(as_seen, all_turns(sample)))
    return ascii((said, sample.boxes, sample.columns, *(sample.accepted or ())))


def subjects_of(sample: Sample) -> tuple[int, ...]:
    """Its pictures, known by their pixels so that a copy counts too. Without any, its prompt.

    A pair of pictures has both, since one prompt often has many pairs. An edit's prompt includes its source.
    """
    pictures = tuple(hash((image.size, image.checksum)) for image in images(all_turns(sample)))
    if pictures and not (sample.rejected and has_picture(sample.rejected)):
        return pictures
    return (*pictures, hash(repr([as_seen(turn) for turn in sample.turns if turn.role != "assistant"])))


def as_row(sample: Sample) -> dict[str, Any]:
    return {
        "messages": [as_message(turn) for turn in sample.turns],
        "rejected": sample.rejected and [as_message(sample.rejected)],
        "boxes": sample.boxes,
        "columns": sample.columns,
        "accepted": sample.accepted,
        "option_lines": sample.option_lines,
    }


def as_message(turn: Turn) -> dict[str, Any]:
    return {"role": turn.role, "content": [as_part(part) for part in turn.parts]}


def as_part(part: str | ImageFile) -> dict[str, Any]:
    if isinstance(part, str):
        return text_part(part)
    return {"type": part.kind, "image": {"bytes": part.content, "path": part.path}}
