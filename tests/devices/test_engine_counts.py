"""What the engine asks of a GPU, counted: keys read, captures, launches and synchronisations."""

import copy
from collections import Counter

import pytest
import torch

from mm_models import Engine
from tests.checkpoints import DRAWING, FAMILIES
from tests.conversations import SMALL, TEXT_ONLY, user
from tests.devices.pretend.hardware import hardware, memory_info
from tests.devices.pretend.ledger import ledger
from tests.engine.helpers import GREEDY, check_under_pressure, lengthy, paused
from tests.engine.test_adapters import check_one_batch, three_models
from tests.engine.test_draw import assert_same, drawn_alone, mixed_drawings

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at", "ignore:Setting `save_embedding_layers`")
DECODERS = [*FAMILIES, "molmo_e"]
SETTINGS = [
    GREEDY,
    {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.1},
    {"temperature": 1.2, "top_k": 0, "top_p": 1.0, "frequency_penalty": 0.3, "logprobs": 2},
]


def full_steps(engine, conversations, tokens, **options):
    """The ledger's growth in each step that decodes all the conversations, and the keys that those see."""
    core, steps = engine.core, []
    step = core.step

    def counted_step():
        sequences = [request.sequences[0] for request in core.scheduler.running]
        is_full = len(sequences) == len(conversations) and all(
            1 <= r.steps_taken < tokens for r in core.scheduler.running
        )
        needed, before = sum(len(own.token_ids) for own in sequences), copy.deepcopy(ledger)
        step()
        if is_full:
            keys = (ledger.keys_read - before.keys_read) / core.runner.num_layers / needed
            steps.append((ledger.launches - before.launches, ledger.waits - before.waits, keys))

    with paused(engine):
        core.step = counted_step
        answers = [
            engine.submit(messages, **SETTINGS[n % 3] | options, max_new_tokens=tokens, min_new_tokens=tokens)
            for n, messages in enumerate(conversations)
        ]
    assert [answer.result().completion_tokens for answer in answers] == [tokens] * len(conversations)
    core.step = step
    assert steps
    return steps


@pytest.mark.parametrize("name", DECODERS)
def test_a_step_does_not_grow_with_the_batch(on_gpu, name):
    with Engine(*on_gpu(name), max_num_batched_tokens=2**16, kv_memory=2**27) as engine:
        assert engine.max_batch_size == 256 and ledger.captures <= 2 * 16
        ledger.clear()
        launches = set()
        for requests in (8, 64, 256):
            steps = full_steps(engine, [[user(SMALL, f"{n}?")] for n in range(requests)], tokens=5)
            assert {sum(waits.values()) for _, waits, _ in steps} == {1}, steps
            launches |= {own.total() for own, *_ in steps}
        assert ledger.captures == 0 and not ledger.unpinned_uploads
    assert len(launches) == 1


def test_a_seed_costs_one_launch(on_gpu):
    with Engine(*on_gpu("smolvlm"), 8) as engine:
        (without, *_), (seeded, *_) = (full_steps(engine, [TEXT_ONLY] * 6, 4, **seed)[0] for seed in ({}, {"seed": 1}))
    assert seeded - without == Counter(exponential_=4 - 1)  # four of the six sample


@pytest.mark.parametrize("requests", [8, 64, 256])
def test_attention_reads_little_more_than_the_keys_it_needs(on_gpu, requests):
    conversations = [[user(str(n) + "x" * (60 + 97 * n % 400))] for n in range(requests)]
    with Engine(*on_gpu("smolvlm"), requests, max_num_batched_tokens=2**17, kv_memory=2**27) as engine:
        assert all(1 <= keys <= 1.2 for *_, keys in full_steps(engine, conversations, tokens=6))


@pytest.mark.parametrize(
    "name", ["smolvlm", "janus_pro_hf", "chameleon_anole", "bagel", "mllama", "molmo_o", "molmo_d"]
)
def test_a_plain_layer_takes_at_most_12_launches(on_gpu, name):
    def launches(model):
        with Engine(model, processor, 1) as engine:
            ledger.clear()
            engine.submit(TEXT_ONLY, **lengthy(1)).result()
            graph = next(graph for key, graph in engine.core.runner.decoding_step.graphs.items() if key[0]).graph
        names = [operator.overloadpacket.__name__ for operator, *_ in graph.calls]
        return len(names) + names.count("paged_attention")  # which may launch a second kernel, to merge its splits

    model, processor = on_gpu(name)
    decoder, usual = model.model.language_model, launches(model)
    decoder.layers.insert(0, decoder.layers[0])
    assert 10 <= launches(model) - usual <= 12


@pytest.mark.parametrize("name", DECODERS)
def test_200_mixed_requests_in_too_little_memory_each_get_their_own_answer(on_gpu, load, name):
    model, processor = on_gpu(name)
    check_under_pressure(model.bfloat16().float(), load(name)[0].bfloat16().float(), processor)
    assert ledger.replays > 200


@pytest.mark.parametrize("name", DECODERS)
def test_adapters_share_the_graphs(on_gpu, load, tmp_path, name):
    model, processor = on_gpu(name)
    check_one_batch(model.bfloat16().float(), processor, *three_models(load, name, tmp_path))
    assert (ledger.replays > 0) == (name != "molmo_e")  # adapted experts are chosen from Python


@pytest.mark.parametrize("name", DRAWING)
def test_a_seed_draws_what_it_draws_on_the_cpu(on_gpu, tiny, name):
    drawings = mixed_drawings(name)
    with Engine(*on_gpu(name), 8) as engine, paused(engine):
        futures = [engine.draw(messages, seed=seed, **options) for messages, seed, options in drawings]
    for future, (messages, seed, options) in zip(futures, drawings, strict=True):
        assert_same(future.result(), drawn_alone(*tiny(name), messages, seed, **options))
    assert not ledger.unpinned_uploads


def test_the_pool_takes_most_of_the_free_memory_and_gives_it_back(on_gpu):
    model, processor = on_gpu("smolvlm", dtype=torch.bfloat16)
    with hardware.changed(memory=2**28):
        free = memory_info("cuda:1")[0]
        with Engine(model, processor) as engine:
            assert 0.5 * free < engine.core.runner.pool.memory.nbytes < 0.9 * free
            assert engine.submit([user(SMALL, "Hi")], **lengthy(3)).result().completion_tokens == 3
        assert memory_info("cuda:1")[0] > 0.95 * free
