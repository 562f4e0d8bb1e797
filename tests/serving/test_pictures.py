"""What a request's pictures may cost while they wait, and while they are decoded."""

import asyncio
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event, local

import numpy as np
import openai
import pytest
from PIL import Image

from mm_models.serving import pictures
from mm_models.serving.pictures import PixelBudget
from tests import conversations
from tests.conformance.seeded import picture
from tests.processes import PATIENCE, until
from tests.serving.servers import CHAT, data_url, favouring, png, user
from tests.serving.test_answers import GREEDY, generated, texts

LARGE = picture("large:400x300")


@pytest.fixture
def decoded(monkeypatch):
    """Weak references to the pictures that the server decodes. No garbage collector helps to free them."""
    references, read_picture = [], pictures.read_picture

    def watched(*arguments, **keywords):
        image = read_picture(*arguments, **keywords)
        references.append(weakref.ref(image))
        return image

    monkeypatch.setattr(pictures, "read_picture", watched)
    gc.disable()
    yield references
    gc.enable()


def test_work_shares_the_budget_and_keeps_its_share_when_its_client_leaves():
    budget, running, totals = PixelBudget(10), [], []

    def work(pixels):
        running.append(pixels)
        totals.append(sum(running))
        if pixels == 5:
            until(lambda: 10 in totals)  # so the two ran together
        time.sleep(0.05)
        running.remove(pixels)

    async def main():
        tasks = [asyncio.ensure_future(budget.run(size, lambda size=size: work(size))) for size in (9, 5, 5, 6, 6, 4)]
        while not totals:
            await asyncio.sleep(0.001)
        tasks[0].cancel()
        await asyncio.gather(*tasks[1:], budget.run(1000, list))

    asyncio.run(main())
    assert (len(totals), max(totals), budget.left) == (6, 10, 10)


def test_work_starts_in_order_though_its_threads_start_in_reverse(monkeypatch):
    budget, order, run_within = PixelBudget(10), [], PixelBudget.run_within
    names, wait_for = "abc", budget.changed.wait_for
    arrived = {name: Event() for name in names}

    def last_first(*arguments):
        thread.name = arguments[-1].args[0]
        for later in names[names.index(thread.name) + 1 :]:
            assert arrived[later].wait(PATIENCE)
        return run_within(budget, *arguments)

    async def main():
        await asyncio.gather(*(budget.run(10, partial(order.append, name)) for name in names))

    thread = local()
    monkeypatch.setattr(budget, "run_within", last_first)
    monkeypatch.setattr(budget.changed, "wait_for", lambda is_due: (arrived[thread.name].set(), wait_for(is_due)))
    asyncio.run(main())
    assert order == list(names)


@pytest.mark.parametrize("leaving", [1, pictures.DECODING_THREADS + 2])  # all have a thread, or some have none yet
def test_work_that_is_cancelled_in_line_never_runs_and_holds_up_nobody(leaving):
    budget, done, finish = PixelBudget(10), [], Event()

    async def main():
        first = asyncio.ensure_future(budget.run(6, partial(finish.wait, PATIENCE)))
        large = [asyncio.ensure_future(budget.run(10, partial(done.append, "large"))) for _ in range(leaving)]
        small = asyncio.ensure_future(budget.run(4, partial(done.append, "small")))
        await asyncio.to_thread(until, lambda: budget.left <= 4)
        for task in large:
            task.cancel()
        await small
        assert not first.done()
        finish.set()
        await first

    asyncio.run(main())
    budget.threads.shutdown()
    assert (done, budget.left) == (["small"], 10)


def test_only_a_batch_and_a_few_more_are_decoded_and_none_is_kept_at_full_size(served, tiny, decoded):
    server = served("smolvlm", max_batch_size=1)
    endless = {"messages": [user(LARGE, "Hi")], "max_tokens": 1000, "logit_bias": favouring(tiny("smolvlm")[1], "a")}
    with ThreadPoolExecutor(1) as client, server.braked():
        connections = [server.send(CHAT, endless) for _ in range(6)]
        server.wait_for(running=1, waiting=5)
        last = client.submit(server.chat, LARGE, "Hi", **GREEDY)
        server.wait_for(places_taken=7, waiting=6)
        until(lambda: server.service.engine.waiting == 1 and server.service.held_back == 5)
        until(lambda: server.service.budget.left == server.service.budget.limit)
        alive = [reference() is not None for reference in decoded]
        for connection in connections:
            connection.close()
    assert alive == [False, False]
    assert texts(last.result()) == [generated(*tiny("smolvlm"), [conversations.user(LARGE, "Hi")])[0]]
    server.wait_for(places_taken=0, waiting=0)


def test_an_edit_and_a_refusal_keep_no_picture(served, decoded):
    with pytest.raises(openai.BadRequestError, match="context"):
        served("smolvlm", max_batch_size=1).chat(LARGE, "pear " * 1000)
    server = served("bagel")
    with server.held():
        edit = {"prompt": "redder", "images": [{"image_url": data_url(LARGE)}], "num_inference_steps": 200}
        connection = server.send("/v1/images/edits", edit)
        until(lambda: len(decoded) == 2 and server.service.held_back == 0)
        alive = [reference() is not None for reference in decoded]
        connection.close()
    assert alive == [False, False]


def test_pictures_that_wait_on_disk_give_the_same_answer(served, tiny):
    noise = [
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(500, 600, 3), dtype="u1")) for seed in (0, 1)
    ]
    assert sum(len(png(image)) for image in noise) > pictures.MAX_BYTES_IN_MEMORY
    wanted = generated(*tiny("smolvlm"), [conversations.user(*noise, "Compare them.")])[0]
    assert texts(served("smolvlm", max_batch_size=1).chat(*noise, "Compare them.", **GREEDY)) == [wanted]
