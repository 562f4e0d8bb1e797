"""The folder of a fine-tuning run: never overwritten unasked, and resumable after a kill at any moment."""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open

from ..errors import InputError

SUMMARY, DRAFT, FEATURES, PLOT = "finetune.json", "finetune.json.part", "feature-cache", "loss.png"
# What an earlier run may have left that the next one would not replace, but a loader would still read.
RUN_FILES = (
    *(PLOT, "adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "chat_template.j*"),
    *("tokenizer.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json"),
)
# Arguments that begin like this leave the weights as they are, so a resumed run may change them.
HARMLESS = ("save_", "eval_", "logging_", "report_to", "disable_tqdm", "dataloader_num_workers")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def check(self, model: str, resume: bool, overwrite: bool) -> None:
        """Raises unless the run may write here. It changes nothing."""
        if resume and overwrite:
            raise InputError("Pass either --resume or --overwrite.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. --output names a folder.")
        if Path(model).resolve() in (path.resolve() for path in (self.path, *self.checkpoints()) if path.exists()):
            raise InputError(f"{self.path} holds the model to start from. Choose another --output.")
        occupied = any(entry.name != DRAFT for entry in self.path.glob("*"))
        if occupied and not overwrite and not (resume and self.summary()):
            advice = "--resume to go on, or --overwrite" if self.summary() else "--overwrite"
            raise InputError(f"{self.path} exists and is not empty. Choose another --output, or pass {advice}.")

    def summary(self) -> dict[str, Any]:
        file = self.path / SUMMARY
        return json.loads(file.read_bytes()) if file.exists() else {}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / DRAFT).write_text(json.dumps(summary, indent=2) + "\n")
        (self.path / DRAFT).replace(self.path / SUMMARY)

    def check_same_run(self, summary: Mapping[str, Any]) -> None:
        earlier, now = (dict(flattened(run)) for run in (self.summary(), json.loads(json.dumps(summary))))
        for name in sorted(earlier.keys() | now.keys()):
            if earlier.get(name) != now.get(name) and not name.startswith(HARMLESS):
                raise InputError(
                    f"The run in {self.path} had {name} {earlier.get(name)!r}, not {now.get(name)!r}. Resume it with "
                    "the same data and options, or choose another --output."
                )

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        steps = {path: path.name.removeprefix("checkpoint-") for path in self.path.glob("checkpoint-*/")}
        return sorted((path for path, step in steps.items() if step.isdecimal()), key=lambda path: int(steps[path]))

    def last_whole_checkpoint(self) -> Path | None:
        return next(filter(is_whole, reversed(self.checkpoints())), None)

    def remove_broken_checkpoints(self) -> None:
        """`Trainer` would count them among the newest, and delete whole ones in their place."""
        for checkpoint in self.checkpoints():
            if not is_whole(checkpoint):
                shutil.rmtree(checkpoint)

    def remove_features(self) -> None:
        shutil.rmtree(self.path / FEATURES, ignore_errors=True)

    def clear(self) -> None:
        """Remove an earlier run, and nothing else that the folder holds."""
        (self.path / SUMMARY).unlink(missing_ok=True)  # first, so that a half-removed run cannot be resumed
        for checkpoint in self.checkpoints():
            shutil.rmtree(checkpoint)
        for file in [file for pattern in RUN_FILES for file in self.path.glob(pattern)]:
            file.unlink()


def flattened(summary: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What decides the weights. The data counts by its content, not by the name that it was given."""
    settings = dict(summary["settings"])
    yield from settings.pop("arguments").items()
    yield from settings.items()
    yield "base_model", summary["base_model"]
    yield from ((f"the data's {name}", summary["data"][name]) for name in ("fingerprint", "rows", "held_out_rows"))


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
