"""The errors that are particular to this library."""

from importlib.util import find_spec


class InputError(ValueError):
    """A caller's argument, file or option cannot be used. The commands print it without a traceback."""


class CheckpointError(Exception):
    """A checkpoint does not hold the model that its config describes.

    It derives from no narrower class, because `pipeline` answers those by silently loading transformers' own port.
    """


def cannot_draw(model: str) -> InputError:
    return InputError(f"{model} cannot draw. Janus-Pro, Chameleon (Anole) and BAGEL can.")


def cannot_edit(model: str) -> InputError:
    return InputError(f"{model} cannot edit a picture or draw from one. Chameleon (Anole) and BAGEL can.")


def require_extra(extra: str, feature: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ImportError(
            f"{feature} needs {' and '.join(missing)}. Install the '{extra}' extra: "
            f'pip install ".[{extra}]" in a clone of mm_models.'
        )
