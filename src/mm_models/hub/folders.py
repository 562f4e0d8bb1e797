"""Replacing a folder all at once, and only one that is ours to replace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..checkpoints.source import Source
from ..errors import InputError

MANIFEST = "mm_export.json"  # lists the files that the export wrote


def check_destination(folder: Path, overwrite: bool) -> None:
    """Without `overwrite`, a folder must be new, empty, or an export to which nothing was added."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Export to a folder.")
    if Path.cwd().is_relative_to(folder.resolve()) or folder.resolve().is_mount():
        raise InputError(f"An export replaces its folder, and {folder.resolve()} is in use. Name a folder inside it.")
    ours = Source.of(folder).json(MANIFEST).get("files", [])
    if not overwrite and (others := sorted(path.name for path in folder.iterdir() if path.name not in ours)):
        raise FileExistsError(
            f"{folder} holds {others[0]}, which no export wrote. Choose another folder, "
            "or delete all that is in it with --overwrite (in Python, overwrite=True)."
        )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill. It takes the place of `folder` only if the block ends well."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so on its file system, where renaming is atomic.
    with TemporaryDirectory(prefix=f".{folder.name}-unfinished-", dir=folder.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        yield new
        written = sorted([MANIFEST, *(path.name for path in new.iterdir())])
        (new / MANIFEST).write_text(json.dumps({"files": written}, indent=2) + "\n", encoding="utf-8")
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
