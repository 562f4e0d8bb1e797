"""The fastest exact inference path."""

from typing import Any


def optimize(model: Any) -> Any:
    raise NotImplementedError
