"""An answer's text, token by token."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


class AnswerText:
    """Gives out pieces that add up to the stripped text before the first stop string.

    What may yet change is held back: part of a character, the start of a stop string, and trailing whitespace.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop_strings: Sequence[str] = (),
        continued: Sequence[int] | None = None,
    ) -> None:
        """After the `continued` tokens of an answer, the text keeps the whitespace that it begins with."""
        self.decode, self.stop_strings = decode, stop_strings
        self.window = list(continued or ())  # the latest tokens; a token's text can depend on those before it
        self.decoded = len(self.window)  # how many of them are accounted for
        self.is_continuation = continued is not None
        self.text = self.held = ""
        self.starts: list[int] = []  # of each token, in the text
        self.stopped = False

    @property
    def tokens_before_stop(self) -> int:
        return bisect_left(self.starts, len(self.text))

    def add(self, token: int) -> str:
        self.starts.append(len(self.text) + len(self.held))
        self.window.append(token)
        new = self.new_text()
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self.window = self.window[self.decoded :]
        self.decoded = len(self.window)
        return self.release(new, is_last=False)

    def finish(self) -> str:
        return "" if self.stopped else self.release(self.new_text(), is_last=True)

    def new_text(self) -> str:
        return self.decode(self.window)[len(self.decode(self.window[: self.decoded])) :]

    def release(self, new: str, is_last: bool) -> str:
        has_begun = self.text or self.held or self.is_continuation
        self.held += new if has_begun else new.lstrip()  # what is never shown stops nothing
        end = len(self.held) if is_last else self.possible_stop()
        if found := [self.held.index(stop) for stop in self.stop_strings if stop in self.held]:
            end, self.stopped = min(found), True
        ready = self.held[:end].rstrip()
        self.held = self.held[len(ready) :]
        self.text += ready
        return ready

    def possible_stop(self) -> int:
        """Where the first stop string could begin, if the right tokens followed."""
        longest = max(map(len, self.stop_strings), default=0)
        starts = range(max(0, len(self.held) - longest), len(self.held))
        opening = (start for start in starts if any(stop.startswith(self.held[start:]) for stop in self.stop_strings))
        return next(opening, len(self.held))
