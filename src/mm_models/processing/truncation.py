"""Keeping one end of a prompt: first roughly, so that a huge one is never read whole, and then to the token."""

from dataclasses import replace

from ..errors import InputError
from .pieces import ImagePart, Piece, Row, Text

# What a picture counts as, in characters, when deciding how much of a prompt to read.
IMAGE_WEIGHT = 4096


def clipped(pieces: list[Piece], characters: int, side: str) -> list[Piece] | None:
    """About this many characters, with the rest cut from that side. None if the prompt is no longer than that."""
    kept: list[Piece] = []
    for piece in pieces if side == "right" else reversed(pieces):
        weight = len(piece.text) if isinstance(piece, Text) else IMAGE_WEIGHT if isinstance(piece, ImagePart) else 1
        if weight > characters:
            if isinstance(piece, Text):
                start = 0 if side == "right" else weight - characters
                kept.append(replace(piece, text=piece.text[start : start + characters]))
            return kept if side == "right" else kept[::-1]
        kept.append(piece)
        characters -= weight
    return None


def truncated(row: Row, length: int, side: str, where: str, needs_answer: bool) -> Row:
    """At most `length` tokens, with the rest cut from that side."""
    start = 0 if side == "right" else max(0, len(row.ids) - length)
    stop = start + length
    for image in row.images:
        if image.start < start < image.stop or image.start < stop < image.stop:
            beside, through = image.start, image.stop
            if side == "left":
                beside, through = len(row.ids) - image.stop, len(row.ids) - image.start
            raise InputError(
                f"{where}: max_length={length} falls inside a picture. Use at least {through} to keep it, or at "
                f"most {beside} to drop it."
            )
    if needs_answer and not any(row.answer[start:stop]):
        from_kept_end = row.answer if side == "right" else row.answer[::-1]
        needed = f"at least {from_kept_end.index(True) + 1}" if any(row.answer) else f"more than {len(row.ids)}"
        raise InputError(f"{where}: max_length={length} leaves no answer token. That takes {needed}.")
    images = [
        image._replace(start=image.start - start, stop=image.stop - start)
        for image in row.images
        if start <= image.start and image.stop <= stop
    ]
    return Row(row.ids[start:stop], row.answer[start:stop], row.visible[start:stop], images)
