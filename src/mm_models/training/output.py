"""The folder of a fine-tuning run. One run uses it at a time, and removes only what a run wrote there."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, filterfalse
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ..errors import InputError

SUMMARY = "finetune.json"
FEATURES = "feature-cache"
PLOT = "loss.png"
REPORT = "evaluation.html"
SAMPLES = "samples.png"
STATE = ".finetune"  # the lock, the list of our files, and what a resumed run needs besides its checkpoint

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors*", "model-*-of-*.safetensors")
SHARED_FILES = (
    *("README.md", PLOT, "training_args.bin", "chat_template.j*", "tokenizer.json", "tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json"),
)
# All that a run may write, or that a loader would take for a part of its result.
RUN_FILES = (*ADAPTER_FILES, *MODEL_FILES, *SHARED_FILES, REPORT, "evaluation.scores.json", SAMPLES)

Manifest = dict[str, str | None]  # for each name or pattern, the hash of its content, or None for any content


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def state(self) -> Path:
        return self.path / STATE

    @property
    def progress(self) -> Path:
        """For the answers before training, and the samples so far."""
        return self.state / "progress"

    def check(self, resume: bool, overwrite: bool) -> None:
        """Raises unless the run may write here. It changes nothing."""
        if resume and overwrite:
            raise InputError("Pass either `resume` or `overwrite`.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. `output` names a folder.")
        summary = self.summary()
        occupied = any(entry.name not in (STATE, f"{SUMMARY}.part") for entry in self.path.glob("*"))
        if occupied and not overwrite and not (resume and summary):
            advice = "`resume` to go on, or `overwrite`" if summary else "`overwrite`"
            raise InputError(f"{self.path} exists and is not empty. Choose another `output`, or pass {advice}.")
        if not (resume and is_finished(summary)) and (others := self.in_the_way()):
            raise InputError(
                f"{self.path} holds {', '.join(path.name for path in others)}, which no run wrote or which you have "
                "changed. The run needs such names for its own files. Move them, or choose another `output`."
            )

    def check_apart_from(self, model: str, data: object) -> None:
        if model and Path(model).resolve() in (path.resolve() for path in (self.path, *self.checkpoints())):
            raise InputError(f"{self.path} holds the model to start from. Choose another `output`.")
        if isinstance(data, str | Path) and Path(data).expanduser().resolve() == self.path.resolve():
            raise InputError(f"{self.path} is the data set. Choose another `output`, such as a folder inside it.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however that happens."""
        self.state.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.state / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another `output`.") from None
        try:
            yield
        finally:
            lock.release()

    def summary(self) -> dict[str, Any]:
        """Empty if there is no run here. A file of the same name may be the user's."""
        with suppress(OSError, ValueError):
            summary = json.loads((self.path / SUMMARY).read_bytes())
            if isinstance(summary, dict) and summary.keys() >= {"base_model", "data", "settings", "results"}:
                return summary
        return {}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write_json(self.path / SUMMARY, summary)

    def write_json(self, path: Path, value: object) -> None:
        """The file appears whole or not at all."""
        draft = self.state / "draft.json"
        draft.write_text(json.dumps(value, indent=2, default=str) + "\n")
        draft.replace(path)

    def manifest(self) -> Manifest | None:
        """The files that runs wrote here. None if there was no run."""
        if (file := self.state / "files.json").exists():
            return json.loads(file.read_bytes())
        if summary := self.summary():  # the first release kept no list
            weights = MODEL_FILES if summary["settings"]["method"] == "full" else ADAPTER_FILES
            return dict.fromkeys((*weights, *SHARED_FILES))
        return None

    def run_files(self) -> list[Path]:
        return sorted({file for pattern in RUN_FILES for file in self.path.glob(pattern)})

    def own_files(self) -> list[Path]:
        listed = [(file, known) for name, known in (self.manifest() or {}).items() for file in self.path.glob(name)]
        return [file for file, known in listed if file.is_file() and known in (None, content_hash(file))]

    def in_the_way(self) -> list[Path]:
        """What is not ours, but has a name that a run would replace or remove."""
        others = set(self.run_files()) - set(self.own_files())
        if self.manifest() is None:
            others |= set(self.checkpoints())
        if (self.path / SUMMARY).exists() and not self.summary():
            others.add(self.path / SUMMARY)
        return sorted(others)

    @contextmanager
    def writing_files(self) -> Iterator[None]:
        """Records the `RUN_FILES` that the block writes. After a kill inside it, all of them count as ours."""
        for file in self.in_the_way():  # put there while the run trained
            names = (file.with_name(f"{file.name}.kept-{number}") for number in count(1))
            file.rename(next(name for name in names if not name.exists()))
        self.write_json(self.state / "files.json", dict.fromkeys(RUN_FILES))
        yield
        self.write_json(self.state / "files.json", {file.name: content_hash(file) for file in self.run_files()})

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        steps = {path: path.name.removeprefix("checkpoint-") for path in self.path.glob("checkpoint-*/")}
        return sorted((path for path, step in steps.items() if step.isdecimal()), key=lambda path: int(steps[path]))

    def last_whole_checkpoint(self) -> Path | None:
        return next(filter(is_whole, reversed(self.checkpoints())), None)

    def remove_features(self) -> None:
        """A folder of that name may hold other things too, so only the cache's own files and subfolders go."""
        for folder in (self.path / FEATURES).glob("[0-9a-f][0-9a-f]/"):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            (self.path / FEATURES).rmdir()

    def clear(self) -> None:
        """Remove an earlier run, and nothing else that the folder holds."""
        with self.writing_files():
            (self.path / SUMMARY).unlink(missing_ok=True)  # first, so that a half-removed run cannot be resumed
            for folder in (*self.checkpoints(), self.progress):
                shutil.rmtree(folder, ignore_errors=True)
            for file in self.run_files():
                file.unlink()

    def begin(self, summary: Mapping[str, Any], resumes: bool) -> None:
        if resumes:
            with self.writing_files():  # a run of the first release gets its list here
                # `Trainer` would count broken checkpoints among the newest, and delete whole ones in their place.
                for checkpoint in filterfalse(is_whole, self.checkpoints()):
                    shutil.rmtree(checkpoint)
        else:
            self.clear()
        self.progress.mkdir(exist_ok=True)
        self.write_summary(summary)


def is_finished(summary: Mapping[str, Any]) -> bool:
    return "steps" in summary.get("results", {})


def content_hash(file: Path) -> str | None:
    """None for weights, which are large and which nobody edits in place."""
    return None if file.suffix == ".safetensors" else hashlib.sha256(file.read_bytes()).hexdigest()


def is_whole(checkpoint: Path) -> bool:
    """`Trainer` writes its state last. Other ranks may still have been writing theirs, so each file is tried."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
        for file in checkpoint.glob("*.safetensors"):
            with safe_open(file, "pt"):
                pass
    except (OSError, ValueError, SafetensorError):
        return False
    sharded = (checkpoint / "latest").exists()  # DeepSpeed keeps weights and optimizer in files of its own
    present = any(checkpoint.glob("optimizer*")) and any(checkpoint.glob("*model*"))
    return (sharded or present) and all(map(is_zipfile, [*checkpoint.rglob("*.pt"), *checkpoint.glob("*.pth")]))
