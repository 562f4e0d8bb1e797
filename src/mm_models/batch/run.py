"""One run from its first row to its last, resuming wherever an earlier one ended."""

import json
import logging
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from ..errors import InputError, printable
from ..generation.answers import unwrapped
from ..generation.png_record import save_png
from ..hub.loading import Checkpoint, ModelSource
from .ledger import Entry, Ledger
from .outputs import Captions, Drawings, Table, replacing
from .rows import BatchRow, Outcome

logger = logging.getLogger(__name__)
Work = Callable[[Iterable[BatchRow], int], Generator[tuple[int, Outcome], None, None]]  # given the rows and their count

MAX_ERRORS_LOGGED = 10  # where a table has them all
SAMPLED_VALUES = 4096  # of each of a loaded model's tensors
V1_WARNING = (
    "An earlier release's answers are kept, and have no finish_reason. On a CPU it did not enlarge small pictures "
    "for SmolVLM. `overwrite` answers them again."
)


@dataclass
class BatchResult:
    """What `run_batch` did. Each of the output's rows is `new`, `kept` or `failed`.

    Attributes:
        output: The table, or the folder of the drawings or captions.
        new: Rows that this run answered.
        kept: Rows that were answered before.
        failed: Rows that have an `error`.
        cut: Answers whose `finish_reason` is `"length"`. A rerun with a higher `max_new_tokens` redoes them.
        removed: Kept rows that the input no longer has. They are the table's last.
    """

    output: Path
    new: int = 0
    kept: int = 0
    failed: int = 0
    cut: int = 0
    removed: int = 0


class Run:
    def __init__(self, output: Table, ledger: Ledger, overwrite: bool, token_limit: int) -> None:
        self.output = output
        self.ledger = ledger
        self.overwrite = overwrite
        self.token_limit = token_limit
        self.result = BatchResult(output.place)
        self.first_error = ""

    def begin(self, settings: dict[str, Any], model: ModelSource, revision: str | None) -> Checkpoint:
        """`settings` are all that decides an answer, besides its row and the model's commit, which this pins."""
        earlier = self.ledger.settings
        pins = earlier.pop("pins", {})
        resumes = bool(earlier) and self.resumes(earlier, settings)
        is_pinned = resumes and pins and revision in (None, pins["asked"])
        checkpoint = Checkpoint.find(model, pins["found"]["revision"] if is_pinned else revision)
        found = {"revision": checkpoint.commit}
        if checkpoint.is_adapter:
            base = checkpoint.base()
            found["base_model"] = base.commit or model_identity(base.name)
        if resumes and pins:
            resumes = self.resumes(pins["found"], found)
        if isinstance(self.output, Drawings) and not (resumes or self.overwrite) and self.output.exists():
            raise InputError(f"{self.output.place} exists. Choose another `output`, or pass `overwrite`.")
        pins = {"asked": pins["asked"] if is_pinned else revision, "found": found}
        self.ledger.begin(settings | {"pins": pins}, afresh=not resumes)
        self.refuse_to_replace()
        return checkpoint

    def resumes(self, earlier: dict[str, Any], now: dict[str, Any]) -> bool:
        if self.ledger.is_finished and self.overwrite:
            return False
        now = json.loads(json.dumps(now))
        changed = [name for name in now | earlier if unless_off(now.get(name)) != unless_off(earlier.get(name))]
        was_deleted = self.ledger.is_finished and not self.output.exists()
        if changed and self.ledger.has_answers() and not (self.overwrite or was_deleted):
            name = changed[0]
            raise InputError(
                f"The run that wrote {self.output.place} had `{name}` {earlier.get(name)!r:.200}, not "
                f"{now.get(name)!r:.200}. Repeat its options to resume, or pass `overwrite` to start again."
            )
        return not changed

    def refuse_to_replace(self) -> None:
        """Someone else's file, or our table with their edits."""
        if self.output.path.exists() and not self.overwrite and not self.ledger.wrote(self.output.path):
            raise InputError(f"{self.output.path} exists. Choose another `output`, or pass `overwrite`.")

    def plan(self, rows: Iterable[BatchRow], home: Path) -> int:
        """Enters every row in the ledger, and returns how many need work."""
        ledger, output = self.ledger, self.output
        position = pending = faulty = 0
        for position, row in enumerate(tqdm(rows, "Reading", unit=" rows", delay=2, leave=False, disable=None), 1):
            if (entry := ledger.claim(row, position, home)) is None:
                continue
            row = replace(row, number=entry["number"])
            if row.error:
                faulty += 1
                self.record(row, Outcome(error=row.error))
                continue
            row = replace(row, file=output.file_for(row))
            if entry["answer"] is None and ledger.has_v1_answers():
                entry = ledger.adopt_v1_answer(row)
            if self.needs_work(row, entry) and self.may_save(row):
                pending += 1
                ledger.add_pending(row)
        if faulty == position:  # no picture has been opened yet, so the mistake is in the call
            how = f"drawn into the folder {output.place}" if isinstance(output, Drawings) else "answered"
            raise InputError(f"No row can be {how}. {self.first_error}" if position else "The input has no rows.")
        if ledger.was_v1 and ledger.has_v1_answers() and output.path.exists():
            raise InputError(
                f"An earlier release wrote {output.path}, and some of its answers are to rows or pictures that are now "
                "absent or edited. Bring them back, or rename that table to keep it: the run then resumes without them."
            )
        was_deleted = ledger.is_finished and not output.path.exists()
        self.result.removed = ledger.choose_listed(keep_removed=not (was_deleted or isinstance(output, Captions)))
        return pending

    def needs_work(self, row: BatchRow, entry: Entry) -> bool:
        if entry["answer"] is None or (row.file and not row.file.exists()):
            return True
        if row.stamp is None:  # the pictures are absent, which is no reason to give up their answer
            return False
        may_be_cut = entry["finish_reason"] != "stop"  # version 1 did not record it
        return row.stamp != entry["stamp"] or (may_be_cut and entry["token_limit"] < self.token_limit)

    def may_save(self, row: BatchRow) -> bool:
        if self.overwrite or not (row.file and row.file.exists()):
            return True
        if isinstance(self.output, Drawings):
            self.record(row, Outcome(error=f"The row has changed since {row.file.name} was made. Move that file."))
        return False  # a caption that is there already is the answer

    def perform(self, rows: Iterable[BatchRow], home: Path, work: Work) -> BatchResult:
        ledger, result = self.ledger, self.result
        pending = self.plan(rows, home)
        total = ledger.count("is_listed")
        if ledger.has_answers():
            logger.info("Resuming: %d of %d rows are left.", pending, total)
        if ledger.was_v1 and ledger.has_answers() and not isinstance(self.output, Drawings):
            logger.warning(V1_WARNING)
        with closing(work(ledger.pending_rows(), pending)) as outcomes:
            finished = self.finished(outcomes, total, pending)
            if isinstance(self.output, Captions):
                deque(finished, maxlen=0)  # each is saved on the way
            else:
                with replacing(self.output.path) as draft:
                    self.output.write(draft, ledger.listed(), finished)
                    if self.overwrite and self.output.path.exists() and not ledger.has_answers():
                        raise InputError(f"No row could be answered, so {self.output.path} stays. {self.first_error}")
                    self.refuse_to_replace()  # it may have been edited meanwhile
                    ledger.record_table(draft)
        ledger.finish()
        if result.failed == total:
            raise InputError(f"None of the {total} row(s) could be answered. {self.first_error}")
        result.kept = total - result.new - result.failed
        result.cut = ledger.count("is_listed AND finish_reason = 'length' AND answer NOT NULL")
        return result

    def finished(self, outcomes: Iterator[tuple[int, Outcome]], total: int, pending: int) -> Iterator[Entry]:
        """The table's rows in order, each once it has its outcome."""
        pause = 0.1 if sys.stderr.isatty() else 10  # a log needs few lines
        done = total - pending
        with tqdm(total=total, initial=done, unit=" rows", mininterval=pause, smoothing=0, disable=not pending) as bar:
            for entry in self.ledger.listed():
                while self.ledger.is_pending(entry["number"]):
                    number, outcome = next(outcomes)
                    self.save(self.ledger.take_pending(number), outcome)
                    if bar.n == done:
                        bar.unpause()  # so that loading does not count in the time left
                    bar.update()
                yield self.ledger.entry(entry["number"])

    def save(self, row: BatchRow, outcome: Outcome) -> None:
        if outcome.error:
            self.record(row, outcome)
        elif self.may_save(row):  # someone may have written its file meanwhile
            if row.file and self.overwrite:
                row.file.unlink(missing_ok=True)  # or after a kill, the old file would pass for the new answer
            self.record(row, outcome)
            self.ledger.database.commit()
            if row.file:
                with replacing(row.file) as draft:
                    if outcome.drawing:
                        image, record = outcome.drawing
                        save_png(image, draft, record)
                    else:
                        draft.write_bytes(f"{outcome.answer}\n".encode())
            self.result.new += 1

    def record(self, row: BatchRow, outcome: Outcome) -> None:
        if outcome.error:
            outcome = outcome._replace(error=printable(" ".join(outcome.error.split())))
            line = f"{printable(row.where)}: {outcome.error}"
            self.first_error = self.first_error or line
            self.result.failed += 1
            if self.result.failed <= MAX_ERRORS_LOGGED or isinstance(self.output, Captions):
                logger.warning("%s", line)
        self.ledger.record(row, outcome)


def unless_off(setting: Any) -> Any:
    return None if setting is False else setting


def model_identity(model: ModelSource) -> str:
    """A model that is trained again keeps its name, but not the date of its files or a sample of its weights."""
    if isinstance(model, str | os.PathLike):
        times = [file.stat().st_mtime for file in Path(model).glob("*") if file.suffix in (".safetensors", ".bin")]
        saved = f", saved {datetime.fromtimestamp(max(times), UTC):%Y-%m-%d %H:%M:%S} UTC" if times else ""
        return f"{model}{saved}"
    processor = Checkpoint.find(model).processor()
    inner = unwrapped(model[0])
    lora_layers = [layer for layer in inner.modules() if hasattr(layer, "adapter_layer_names")]
    adapters = [(layer.active_adapters, layer.disable_adapters) for layer in lora_layers]
    checksum = zlib.crc32(repr((processor.settings, inner.generation_config, adapters)).encode())
    for tensor in inner.state_dict().values():
        if not tensor.is_meta:  # offloaded
            sample = tensor.flatten()[:: tensor.numel() // SAMPLED_VALUES + 1]
            checksum = zlib.crc32(sample.to("cpu", torch.float32).numpy().tobytes(), checksum)
    return f"loaded, with the checksum {checksum:08x}"
