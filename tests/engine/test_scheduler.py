"""The scheduler and the page pool, with a list of numbers in place of a model.

Each slot of a page holds the whole prefix whose last key it stands for, so a wrong, stale or unwritten key shows.
"""

import ast
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from mm_models.engine import page_pool, scheduler, sequence
from mm_models.engine.page_pool import PAGE_SIZE, SPARE_PAGE, PagePool
from mm_models.engine.scheduler import Scheduler
from mm_models.engine.sequence import ImageSpan, Sequence, SequenceGroup

WORDS = st.tuples(st.integers(1, 2), st.sampled_from([1, 3, PAGE_SIZE, 21]))  # a token, and how often
PICTURES = st.sampled_from([b"a", b"b"])
PROMPTS = st.lists(st.one_of(WORDS, PICTURES), max_size=4)
REQUESTS = st.fixed_dictionaries(
    {
        "prompts": st.lists(PROMPTS, min_size=1, max_size=2),
        "new": st.sampled_from([1, 2, 19]),
        "adapter": st.sampled_from([None, None, "x"]),
        "arrives": st.integers(0, 12),
        "cancelled": st.one_of(st.none(), st.integers(0, 30)),
    }
)


def build(request, cross_attention):
    sequences = []
    for parts in request["prompts"]:
        ids, images = [], []
        for part in parts:
            if isinstance(part, bytes):
                count = 1 if cross_attention else 20
                images.append(ImageSpan(len(ids), len(ids) + count, part, count, 25 * cross_attention))
                part = (0, count)
            ids += [part[0]] * part[1]
        sequences.append(Sequence([*ids, 3], images, request["adapter"]))
    return SequenceGroup(sequences, request["new"])


class Device:
    def __init__(self, pool):
        self.pool, self.slots = pool, {}

    @staticmethod
    def key_of(own, index):
        return own.root, *own.token_ids[: index + 1], *(image[1] for image in spans(own) if image[0] <= index)

    def write(self, page, offset, value):
        assert page != SPARE_PAGE and self.pool.references[page] == 1, "a shared page was written"
        self.slots[page, offset] = value

    def compute(self, own, start, stop):
        for index in range(start, stop):
            self.write(own.pages[index // PAGE_SIZE], index % PAGE_SIZE, self.key_of(own, index))
        for index in range(stop):
            assert self.slots[own.pages[index // PAGE_SIZE], index % PAGE_SIZE] == self.key_of(own, index)
        for index in (start, stop - 1):
            names = group.names if (group := own.image_group_at(index)) else []
            assert [self.slots[page, 0] for page in own.image_pages] == names

    def run(self, batch):
        before = dict(self.slots)
        for source, target in (copy for work in batch.values() for copy in work.copies):
            for offset in range(PAGE_SIZE):
                self.write(target, offset, before.get((source, offset)))
        for group, work in batch.items():
            for own in work.image_keys:
                assert all(image.features for image in own.image_group.images)
                for page, name in zip(own.image_pages, own.image_group.names, strict=True):
                    self.write(page, 0, name)
            for own, start, stop in work.pieces:
                assert (own.outside_images(start), own.outside_images(stop)) == (start, stop), "a picture was cut"
                assert all(
                    image.features for image in own.images if start <= image.start < stop and not image.key_count
                )
                self.compute(own, start, stop)
            for own in group.sequences if work.decodes else []:
                self.compute(own, own.prefill_end, own.prefill_end + 1)


def spans(own):
    return [(image.start, image.key) for image in own.images]


@settings(max_examples=250)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=7),
    cross_attention=st.booleans(),
    spare_pages=st.sampled_from([0, 1, 3, 40]),
    cached_pages=st.sampled_from([None, 0, 2]),
    batch_size=st.integers(1, 5),
    budget=st.sampled_from([1, 7, 30, 500]),
)
def test_every_request_ends_on_its_own_keys_and_no_page_leaks(
    requests, cross_attention, spare_pages, cached_pages, batch_size, budget
):
    groups = [build(request, cross_attention) for request in requests]
    pool = PagePool(max(group.max_pages for group in groups) + spare_pages, cached_pages)
    planner, device, unfinished = Scheduler(pool, batch_size, budget), Device(pool), set(groups)
    step = 0
    while unfinished:
        for request, group in zip(requests, groups, strict=True):
            if request["arrives"] == step:
                planner.waiting.append(group)
            if request["cancelled"] is not None and request["arrives"] + request["cancelled"] == step:
                planner.remove(group)
                unfinished.discard(group)
        oldest = next(iter([*planner.running, *planner.waiting]), None)
        batch = planner.schedule()
        if oldest is not None:
            work = batch[oldest]
            assert work.decodes or work.pieces or work.to_encode, "the oldest request starves"
        assert len(batch) <= batch_size
        tokens = [stop - start for work in batch.values() for _, start, stop in work.pieces]
        assert sum(tokens) <= budget or tokens == [20]
        device.run(batch)
        for group, work in batch.items():
            planner.advance(group, work)
            for image in work.to_encode:
                image.features = True
            for own in group.sequences if work.decodes else []:
                own.token_ids[-1] = 1
            if group.steps_taken == group.max_new_tokens:
                planner.remove(group)
                unfinished.remove(group)
        held = [page for group in groups for own in group.sequences for page in (*own.pages, *own.image_pages)]
        assert pool.references == {page: held.count(page) for page in held}
        assert sorted([*pool.references, *pool.cached, *pool.freed]) == list(range(1, pool.touched + 1))
        assert (
            pool.touched <= pool.num_pages
            and len(pool.cached) <= (pool.num_pages, cached_pages)[cached_pages is not None]
        )
        step += 1
        assert step < 5000
    assert pool.references == {}


def test_the_youngest_gives_its_pages_back_and_returns_before_newcomers():
    old, young, new = (SequenceGroup([Sequence([token] * PAGE_SIZE)], 5) for token in (1, 2, 3))
    planner = Scheduler(PagePool(2), 2, 100)
    planner.waiting += [old, young, new]
    for group, work in planner.schedule().items():
        planner.advance(group, work)
    assert list(planner.schedule()) == [old]
    assert list(planner.waiting) == [young, new]


def test_it_has_no_tensors():
    for module in (scheduler, page_pool, sequence):
        nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
        imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        assert [line for line in imports if "torch" in line or "numpy" in line or "from .." in line] == []
