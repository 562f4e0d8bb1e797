"""What the scheduler knows of a request: tokens, pictures and pages. There are no tensors here."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from .page_pool import PAGE_SIZE, pages_for

PENDING = -1  # a token that the device has sampled, or soon will, and that the host has not read


@dataclass(eq=False)
class ImageSpan:
    """A picture's tokens, which are computed together and shared whole or not at all."""

    start: int
    stop: int
    key: bytes  # equal for equal pictures
    positions: int  # how many it takes
    key_count: int = 0  # for cross-attention
    keys_per_page: int = PAGE_SIZE
    source: Any = None
    features: Any = None  # from the encoder, for as long as they are needed


class ImageGroup(NamedTuple):
    """Pictures with no token between them, whose cross-attention keys lie in pages of their own."""

    images: list[ImageSpan]
    names: list[bytes]  # of each page

    def keys_seen_by(self, token: int) -> int:
        return sum(image.key_count for image in self.images if image.start <= token)


class Sequence:
    """The scheduler prefills all but its last token, and then decodes that."""

    def __init__(self, token_ids: Iterable[int], images: Iterable[ImageSpan] = (), adapter: str | None = None) -> None:
        self.token_ids, self.images = list(token_ids), list(images)
        self.prompt_length = len(self.token_ids)
        self.root = chained(b"", repr(adapter).encode())
        self.names: list[bytes] = []  # for the prefix cache
        self.name_tokens(self.prompt_length)
        self.image_groups = group_images(self.images, self.root)
        self.computed = 0  # the tokens whose keys are in the pages
        self.cached_tokens = 0  # of the prompt, that it never computed
        self.pages: list[int] = []
        self.image_group: ImageGroup | None = None  # the one whose pages it holds
        self.image_pages: list[int] = []

    @property
    def prefill_end(self) -> int:
        return len(self.token_ids) - 1

    def name_tokens(self, stop: int) -> None:
        """Equal placeholders do not make equal pictures, so a picture's key enters the name of its first token."""
        keys = {image.start: image.key for image in self.images}
        for index in range(len(self.names), stop):
            token = self.token_ids[index].to_bytes(4) + keys.get(index, b"")
            self.names.append(chained(self.names[-1] if self.names else self.root, token))

    def position_of(self, index: int) -> int:
        """For a token outside the pictures, or the first of one."""
        return index - sum(image.stop - image.start - image.positions for image in self.images if image.stop <= index)

    def outside_images(self, length: int) -> int:
        """`length` or, if that would cut a picture, the start of that picture."""
        return next((image.start for image in self.images if image.start < length < image.stop), length)

    def image_group_at(self, index: int) -> ImageGroup | None:
        return next((group for group in reversed(self.image_groups) if group.images[0].start <= index), None)

    def max_pages(self, new_tokens: int) -> int:
        """The most that it holds at a time. The last new token gets no keys."""
        images = max((len(group.names) for group in self.image_groups), default=0)
        return pages_for(self.prompt_length + new_tokens - 1) + images


class SequenceGroup:
    """Sequences that take each step together: the one of an answer, or a picture's branches of guidance."""

    names_new_tokens = True  # whether what it generates may serve later prompts

    def __init__(self, sequences: list[Sequence], max_new_tokens: int) -> None:
        self.sequences, self.max_new_tokens = sequences, max_new_tokens

    @property
    def steps_taken(self) -> int:
        return len(self.sequences[0].token_ids) - self.sequences[0].prompt_length

    @property
    def max_pages(self) -> int:
        return sum(sequence.max_pages(self.max_new_tokens) for sequence in self.sequences)


def chained(name: bytes, more: bytes) -> bytes:
    """A cryptographic hash, or one user could craft a prompt that is given another's keys."""
    return blake2b(name + more, digest_size=16).digest()


def group_images(images: list[ImageSpan], root: bytes) -> list[ImageGroup]:
    runs: list[list[ImageSpan]] = []
    for image in images:
        if image.key_count and runs and runs[-1][-1].stop == image.start:
            runs[-1].append(image)
        elif image.key_count:
            runs.append([image])
    groups = []
    for run in runs:
        name = chained(root, b"image keys" + b"".join(image.key for image in run))
        pages = -(-sum(image.key_count for image in run) // run[0].keys_per_page)
        groups.append(ImageGroup(run, [chained(name, page.to_bytes(4)) for page in range(pages)]))
    return groups
