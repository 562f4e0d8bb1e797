"""Continuous batching: which tokens each step computes. It has no tensors and no clock, so all ranks decide alike."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from .page_pool import PAGE_SIZE, OutOfPagesError, PagePool, pages_for
from .sequence import PENDING, ImageSpan, Sequence, SequenceGroup

Group = TypeVar("Group", bound=SequenceGroup)


class Piece(NamedTuple):
    """Tokens to prefill."""

    sequence: Sequence
    start: int
    stop: int


@dataclass
class ScheduledWork:
    """What one step does for one group, in this order."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # from a cached page to a sequence's own
    image_keys: list[Sequence] = field(default_factory=list)  # whose image pages are to be filled
    pieces: list[Piece] = field(default_factory=list)
    decodes: bool = False
    to_encode: list[ImageSpan] = field(default_factory=list)  # for a later step


class Scheduler(Generic[Group]):
    """Every running group decodes, and the rest of the token budget prefills, the oldest first.

    Pages are taken as sequences grow. When they run out, the youngest group gives its own back and is computed again
    later. So the oldest always advances, provided that it fits the pool alone.
    """

    def __init__(self, pool: PagePool, max_batch_size: int, max_num_batched_tokens: int) -> None:
        self.pool, self.max_batch_size, self.max_num_batched_tokens = pool, max_batch_size, max_num_batched_tokens
        self.waiting: deque[Group] = deque()
        self.running: list[Group] = []
        self.preemptions = 0
        # Of the step that is being scheduled.
        self.budget = 0
        self.in_flight: set[bytes] = set()  # the names of what it prefills
        self.has_pieces = False

    def schedule(self) -> dict[Group, ScheduledWork]:
        batch: dict[Group, ScheduledWork] = {}
        self.budget = max(self.max_num_batched_tokens - sum(len(group.sequences) for group in self.running), 1)
        self.in_flight, self.has_pieces = set(), False
        preemptions = self.preemptions
        while len(batch) < len(self.running) or (self.preemptions == preemptions and self.admit()):
            group = self.running[len(batch)]
            work = self.plan(group)
            if work is None:
                break
            batch[group] = work
        self.pool.trim()
        return batch

    def admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        sequences = self.waiting[0].sequences
        # Pages that others use cost it nothing. It takes the rest only as it reaches them.
        shared = [page for own in sequences for page in self.cached_prefix(own)[0][:-1]]
        needed = sum(own.max_pages(len(own.token_ids) - own.prompt_length + 1) for own in sequences)
        needed -= sum(page in self.pool.references for page in shared)
        if self.running and (self.budget <= 0 or needed > self.pool.available):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def plan(self, group: Group) -> ScheduledWork | None:
        """None if the group itself had to make room."""
        work = ScheduledWork()
        if group.steps_taken == group.max_new_tokens:  # its last token is on its way
            return work
        try:
            ready = [self.plan_prefill(group, sequence, work) for sequence in group.sequences]
            work.decodes = all(ready)
            for sequence in group.sequences if work.decodes else []:
                self.reserve(group, sequence, len(sequence.token_ids))
        except OutOfPagesError:
            self.preempt(group)
            return None
        return work

    def plan_prefill(self, group: Group, sequence: Sequence, work: ScheduledWork) -> bool:
        """Whether its last token can be decoded in this step."""
        if sequence.computed < sequence.prefill_end:
            self.take_cached_prefix(group, sequence, work)
        if not self.take_image_keys(group, sequence, work):
            return False
        start = sequence.computed
        if start == sequence.prefill_end:
            return True
        if self.budget <= 0 or self.in_flight.intersection(sequence.names[start + PAGE_SIZE - 1 : start + PAGE_SIZE]):
            return False  # in the second case, another is computing the same page, which it will then share
        stop = self.piece_end(sequence, work)
        if stop > start:
            self.reserve(group, sequence, stop)
            work.pieces.append(Piece(sequence, start, stop))
            self.budget -= stop - start
            self.in_flight.update(sequence.names[start:stop])
            self.has_pieces = True
        return stop == sequence.prefill_end

    def piece_end(self, sequence: Sequence, work: ScheduledWork) -> int:
        start = sequence.computed
        # A piece sees one group of image keys, and is embedded either as a prompt or as generated tokens.
        edges = [sequence.prompt_length, *(group.images[0].start for group in sequence.image_groups)]
        stop = min(start + self.budget, sequence.prefill_end, *(edge for edge in edges if edge > start))
        images = [image for image in sequence.images if start <= image.start < stop and not image.key_count]
        missing = [image for image in images if image.features is None]
        work.to_encode += missing
        if missing:
            return missing[0].start
        if images and images[0].start == start and not self.has_pieces:
            return max(sequence.outside_images(stop), images[0].stop)  # a picture may be longer than the budget
        return sequence.outside_images(stop)

    def cached_prefix(self, sequence: Sequence) -> tuple[list[int], int]:
        return self.pool.match(sequence.names, min(sequence.prefill_end, len(sequence.names)))

    def take_cached_prefix(self, group: Group, sequence: Sequence, work: ScheduledWork) -> None:
        """Whole pages are shared. A page that is known only in part is copied, as the sequence will write to it."""
        pages, length = self.cached_prefix(sequence)
        if (length := sequence.outside_images(length)) <= sequence.computed:
            return
        if not group.steps_taken:
            sequence.cached_tokens = min(sequence.cached_tokens + length - sequence.computed, length)
        whole = self.pool.share(pages[: length // PAGE_SIZE])
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = whole, length
        if length % PAGE_SIZE:
            self.reserve(group, sequence, length)
            work.copies.append((pages[length // PAGE_SIZE], sequence.pages[-1]))

    def take_image_keys(self, group: Group, sequence: Sequence, work: ScheduledWork) -> bool:
        """Whether it holds the image keys that its next token sees."""
        wanted = sequence.image_group_at(sequence.computed)
        if wanted is None or wanted is sequence.image_group:
            return True
        self.release_image_keys(sequence)
        if all(name in self.pool.named for name in wanted.names):
            sequence.image_pages = self.pool.share([self.pool.named[name] for name in wanted.names])
        elif wanted.names[0] in self.in_flight or self.budget <= 0:
            return False
        elif missing := [image for image in wanted.images if image.features is None]:
            work.to_encode += missing
            return False
        else:
            sequence.image_pages = self.allocate(group, len(wanted.names))
            work.image_keys.append(sequence)
            self.in_flight.add(wanted.names[0])
        sequence.image_group = wanted
        return True

    def reserve(self, group: Group, sequence: Sequence, length: int) -> None:
        if (count := pages_for(length) - len(sequence.pages)) > 0:
            sequence.pages += self.allocate(group, count)

    def allocate(self, group: Group, count: int) -> list[int]:
        while count > self.pool.available and self.running[-1] is not group:
            self.preempt(self.running[-1])
        return self.pool.allocate(count)

    def preempt(self, group: Group) -> None:
        self.running.remove(group)
        self.release(group)
        self.waiting.appendleft(group)
        self.preemptions += 1

    def advance(self, group: Group, work: ScheduledWork) -> None:
        """The step has been launched, and the tokens that it read are known. Its keys may now be shared."""
        for sequence in work.image_keys:
            assert sequence.image_group is not None
            for page, name in zip(sequence.image_pages, sequence.image_group.names, strict=True):
                self.pool.name(page, name)
        for piece in work.pieces:
            self.commit(group, piece.sequence, piece.stop)
        for sequence in group.sequences if work.decodes else []:
            self.commit(group, sequence, len(sequence.token_ids))
            sequence.token_ids.append(PENDING)

    def commit(self, group: Group, sequence: Sequence, length: int) -> None:
        if group.names_new_tokens:
            sequence.name_tokens(length)
        for index in range(sequence.computed, min(length, len(sequence.names))):
            self.pool.name(sequence.pages[index // PAGE_SIZE], sequence.names[index])
        sequence.computed = length
        for image in sequence.images:
            if image.stop <= length:
                image.features = None

    def remove(self, group: Group) -> None:
        if group in self.running:
            self.running.remove(group)
        elif group in self.waiting:
            self.waiting.remove(group)
        self.release(group)
        self.pool.trim()

    def release(self, group: Group) -> None:
        for sequence in group.sequences:
            self.pool.release(sequence.pages)
            self.release_image_keys(sequence)
            sequence.pages, sequence.computed = [], 0

    def release_image_keys(self, sequence: Sequence) -> None:
        self.pool.release(sequence.image_pages)
        sequence.image_pages, sequence.image_group = [], None
