"""Whether a run can go on: is it the same run, and which of its checkpoints is whole."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open

from ..errors import InputError

FORMAT = 2  # of the summary. The first release wrote no such number
# Arguments that begin like this leave the weights as they are, so a resumed run may change them.
HARMLESS = (
    *("save_", "eval_", "logging_", "report_to", "disable_tqdm"),
    *("dataloader_num_workers", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
)
FIRST_RELEASE_SETTINGS = {"objective": "sft", "pack": False, "rewards": [], "metrics": [], "max_new_tokens": None}


def check_same_run(earlier: Mapping[str, Any], now: Mapping[str, Any], first_fingerprint: str, folder: Path) -> None:
    """Compares two summaries. `first_fingerprint` is that of the data as the first release computed it."""
    then, present = deciding(earlier), deciding(json.loads(json.dumps(now)))
    if "format" not in earlier:
        then = FIRST_RELEASE_SETTINGS | then
        present["the data's fingerprint"] = first_fingerprint
        for values, summary in ((then, earlier), (present, now)):
            # It recorded neither of these. Of the held-out rows it knew only the name.
            del values["the starting adapter"], values["the held-out rows' fingerprint"]
            values["held-out rows from"] = Path(summary["data"]["held_out_source"] or "").resolve().name
    for name in then | present:
        if then.get(name) != present.get(name) and not name.startswith(HARMLESS):
            raise InputError(
                f"The run in {folder} had {name} {then.get(name)!r}, not {present.get(name)!r}. Resume it with "
                "the same data and options, or choose another --output."
            )


def deciding(summary: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the weights and the results. The data counts by its content, not by where it lies."""
    settings, data = dict(summary["settings"]), summary["data"]
    arguments = settings.pop("arguments")
    return {
        "base_model": summary["base_model"],
        "the starting adapter": summary.get("adapter"),
        **settings,
        "the data's rows": data["rows"],
        "the data's held_out_rows": data["held_out_rows"],
        "the data's fingerprint": data["fingerprint"],
        "the held-out rows' fingerprint": data.get("held_out_fingerprint"),
        **arguments,
    }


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
