"""The errors that are particular to this library."""

import re
from importlib.util import find_spec
from typing import Any

# Control characters, which a terminal obeys, and the halves of surrogate pairs, which it cannot print.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LONG_WORD = re.compile(r"(\S{120})\S{100,}(\S{80})")


class InputError(ValueError):
    """A caller's argument, file or option cannot be used. The commands print it without a traceback."""


class ContextLengthError(InputError):
    """A prompt does not fit the model's context, or the engine's memory."""


class CheckpointError(Exception):
    """A checkpoint does not hold the model that its config describes.

    It derives from no narrower class, because `pipeline` answers those by silently loading transformers' own port.
    """


def cannot_draw(model: str) -> InputError:
    return InputError(f"{model} cannot draw. Janus-Pro, Chameleon (Anole) and BAGEL can.")


def cannot_edit(model: str) -> InputError:
    return InputError(f"{model} cannot edit a picture or draw from one. Chameleon (Anole) and BAGEL can.")


def checked_device(name: Any) -> str | None:
    """As text, such as "cuda:1". torch is imported only for a name, so that the commands start quickly."""
    if name in (None, "auto"):
        return name
    import torch

    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise InputError(f"This machine has no device {name!r}. Try cpu, or leave `device` out.") from None
    return str(torch.device(name))


def require_extra(extra: str, feature: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ImportError(
            f"{feature} needs {' and '.join(missing)}. Install the '{extra}' extra: "
            f'pip install ".[{extra}]" in a clone of mm_models.'
        )


def printable(text: str) -> str:
    """With control characters spelt out, and the middle of any very long word, such as base64, left out."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], LONG_WORD.sub(r"\1...\2", text))
