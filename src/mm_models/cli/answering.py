"""What the commands that answer about pictures share. Unlike them, this module imports torch."""

import sys
from pathlib import Path
from typing import Any

from ..checkpoints.source import Source
from ..core.ranks import is_main_rank
from ..generation.structured import read_schema
from ..hub.loading import Checkpoint, best_device
from ..processing.processor import MultimodalProcessor
from ..processing.settings import OWN_FILE


def answering_processor(
    checkpoint: Checkpoint, longest_edge: int | None, device: str | None
) -> MultimodalProcessor[Any]:
    """On a CPU it does not enlarge pictures, unless a size was asked for, or saved with a fine-tuned model."""
    processor = checkpoint.processor(longest_edge=longest_edge)
    is_chosen = longest_edge is not None or Source.of(checkpoint.name).json(OWN_FILE)
    if is_chosen or "enlarge" not in processor.settings.names() or (device or best_device()) != "cpu":
        return processor
    if is_main_rank():
        edge = processor.settings.longest_edge
        print(f"To save time on a CPU, small pictures are not enlarged. --longest-edge {edge} would.", file=sys.stderr)
    return processor.changed({"enlarge": False})


def answer_options(
    max_new_tokens: int | None, temperature: float | None, json_schema: str | None = None
) -> dict[str, Any]:
    options: dict[str, Any] = {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
    if temperature is not None:
        options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    if json_schema is not None:
        is_inline = json_schema.lstrip().startswith("{")
        options["json_schema"] = read_schema(json_schema if is_inline else Path(json_schema).expanduser().read_bytes())
    return options
