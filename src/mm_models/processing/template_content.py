"""A message's content as a chat template sees it.

Some templates expect a string and others a list of typed parts, and given the other form they fail or silently write
nothing. These two classes answer to both.
"""

from collections.abc import Iterator
from typing import Any, SupportsIndex


class TextContent(str):
    """One text. Looping over it, or taking its first item, gives its one part."""

    def __iter__(self) -> Iterator[Any]:
        yield {"type": "text", "text": str(self)}

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return str(self)[index] if isinstance(index, slice) else list(iter(self))[index]


class MixedContent(list[dict[str, str]]):
    """Typed parts. Used as a string, they are their texts with `image_token` for each picture."""

    def __init__(self, parts: list[dict[str, str]], image_token: str) -> None:
        super().__init__(parts)
        self.spelled = "".join(part.get("text", image_token) for part in parts)

    def __str__(self) -> str:
        return self.spelled

    def __add__(self, other: Any) -> Any:
        return self.spelled + other if isinstance(other, str) else list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + (self.spelled if isinstance(other, str) else list(self))

    def __contains__(self, item: object) -> bool:
        return item in self.spelled if isinstance(item, str) else super().__contains__(item)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.spelled, name)  # strip, split and the like
