"""What the engine's tests share, on the CPU and on pretend GPUs."""

import random
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Event, Lock, Semaphore

import torch

from mm_models import Engine
from tests.conversations import ENCODE, SMALL, TALL, assistant, user
from tests.processes import PATIENCE

GREEDY = {"do_sample": False, "repetition_penalty": 1.0}


def lengthy(tokens):
    return GREEDY | {"max_new_tokens": tokens, "min_new_tokens": tokens}


def alone(model, processor, messages, seed=0, **options):
    inputs = processor.apply_chat_template(messages, **ENCODE).to(model.device)
    torch.manual_seed(seed)
    return model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist()


@contextmanager
def paused(engine, tokens=1):
    """Holds the engine's thread, so that requests arrive together. Gives the answer in whose first step it waits."""
    held, release = Event(), Event()
    hold = [lambda _, scores: (held.set(), release.wait(PATIENCE), scores)[2]]
    running = engine.submit([user("Wait.")], logits_processor=hold, **lengthy(tokens))
    assert held.wait(PATIENCE)
    try:
        yield running
    finally:
        release.set()


def spy(events, name):
    """A logits processor that notes each step of its request."""
    return [lambda _, scores: events.append(name) or scores]


def watch_the_tower(model, monkeypatch):
    """For each call of it, the number of views of each picture."""
    calls, compute = [], model.model.compute_image_features

    def watched(images):
        calls.append([image.geometry.views for image in images])
        return compute(images)

    monkeypatch.setattr(model.model, "compute_image_features", watched)
    return calls


def kv_memory_for(model, processor, pages):
    with Engine(model, processor, max_batch_size=1) as engine:
        return pages * engine.core.runner.page_bytes


CONVERSATIONS = [
    [user("Name a fruit.")],
    [user("Name a fruit that is red, and round, and grows in the north.")],
    [user(SMALL, "What is this?")],
    [user(SMALL, "What colour is it?")],
    [user(TALL, SMALL, "And these?")],
    [user(TALL, "What is this?"), assistant("A tower."), user(SMALL, "Compare them.")],
]
SETTINGS = [
    GREEDY | {"min_new_tokens": 24},
    {"do_sample": True, "temperature": 1.5, "top_k": 30, "seed": 1},
    {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.4, "seed": 2},
]
CROWD = 20  # requests at a time


def check_under_pressure(model, plain, processor, requests=200, **limits):
    """Mixed requests with staggered arrivals, cancellations and too little memory each get `plain`'s answer."""
    chance = random.Random(0)

    @cache
    def wanted(conversation, setting):  # a shorter answer is its beginning
        return alone(plain, processor, CONVERSATIONS[conversation], max_new_tokens=24, **SETTINGS[setting])

    kinds = [(chance.randrange(len(CONVERSATIONS)), chance.randrange(len(SETTINGS))) for _ in range(requests)]
    lengths = [chance.choice([1, 3, 10, 24]) for _ in kinds]
    expected = [wanted(*kind)[:length] for kind, length in zip(kinds, lengths, strict=True)]
    with Engine(model, processor, max_batch_size=1) as probe, paused(probe):
        for messages in CONVERSATIONS:
            probe.submit(messages, max_new_tokens=24).cancel()
        memory = (max(job.max_pages for *_, job in probe.queue.arrived) + 2) * probe.core.runner.page_bytes

    answers, places, submitting = [], Semaphore(CROWD), Lock()

    def cancel(number):
        with submitting:  # its first text may come before `submit` has returned
            answers[number].cancel()

    limits |= {"max_num_batched_tokens": 48, "kv_memory": memory}
    with Engine(model, processor, 12, **limits) as engine, ExitStack() as pause:
        pause.enter_context(paused(engine))  # until there is a crowd, which a slow caller would never build up
        for number, ((conversation, setting), length) in enumerate(zip(kinds, lengths, strict=True)):
            if number == CROWD:
                pause.close()
            assert places.acquire(timeout=PATIENCE)  # each arrives when another leaves
            options = SETTINGS[setting] | {"max_new_tokens": length}
            options["min_new_tokens"] = min(length, options.get("min_new_tokens", 0))
            cancels = (lambda _, number=number: cancel(number)) if number % 9 == 4 else None
            with submitting:
                answers.append(engine.submit(CONVERSATIONS[conversation], on_text=cancels, **options))
            answers[-1].add_done_callback(lambda _: places.release())
            if number % 23 == 7:
                answers[-1].cancel()
        scheduler = engine.core.scheduler
    cancelled = 0
    for number, (answer, tokens) in enumerate(zip(answers, expected, strict=True)):
        try:
            assert answer.result().token_ids == tokens, (number, kinds[number])
        except CancelledError:
            assert number % 9 == 4 or number % 23 == 7
            cancelled += 1
    assert cancelled > requests // 25 and scheduler.preemptions > 0
    assert scheduler.pool.references == {}
