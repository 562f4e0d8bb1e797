"""`Engine`, `Chat` and `optimize` with CUDA graphs, against the CPU's plain path."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from mm_models import Chat, Engine, lora_config, optimize
from mm_models.engine.optimize import MIN_CAPACITY
from mm_models.integrations.transformers_generation import CACHE_NAME
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, TALL, TEXT_ONLY, WIDE
from tests.devices.pretend.graphs import Graph
from tests.devices.pretend.hardware import H100, T4, hardware
from tests.devices.pretend.ledger import ledger
from tests.devices.test_conformance import device_map
from tests.processes import PATIENCE

SCORED = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
CLOSE = {"atol": 1e-4, "rtol": 1e-4, "check_device": False}


def generate(model, processor, messages=ONE_PICTURE, **options):
    return model.generate(**processor.apply_chat_template(messages, **ENCODE).to(model.device), **SCORED | options)


def plain_answers(model, processor):
    return [generate(model, processor, messages).sequences[0, -6:].tolist() for messages in MIXED]


@pytest.mark.parametrize("name", [*FAMILIES, "molmo_e"])
def test_the_engine_answers_as_the_cpu_does_and_keeps_its_graphs(on_gpu, tiny, name):
    model, processor = on_gpu(name)
    wanted = plain_answers(tiny(name)[0], processor)
    with Engine(model, processor, max_batch_size=2) as engine:
        assert [answer.token_ids for answer in engine.map(MIXED, **GREEDY)] == wanted
        ledger.clear()
        assert engine.submit(MIXED[0], **GREEDY).result().token_ids == wanted[0]
        assert (ledger.captures, ledger.replays) == (0, 6)  # the prompt is cached, so its last token is decoded too
        graphs = [own.graph for own in engine.core.runner.decoding_step.graphs.values()]
    assert len({(graph.pool, graph.stream) for graph in graphs}) == 1 < len(graphs)


@pytest.mark.parametrize("places", [(0, 1, 2), (1, "cpu", "cpu")])
@pytest.mark.parametrize("name", ["bagel", "mllama", "molmo_e"])
def test_the_engine_runs_a_spread_or_offloaded_model_without_graphs(on_gpu, tiny, name, places):
    model, processor = on_gpu(name, device_map=device_map(tiny(name)[0], places))
    wanted = plain_answers(tiny(name)[0], processor)
    with Engine(model, processor) as engine:
        assert [answer.token_ids for answer in engine.map(MIXED, **GREEDY)] == wanted
    assert ledger.captures == 0


def test_the_engine_follows_a_schema_and_reports_log_probabilities(on_gpu):
    schema = {"type": "object", "properties": {"ripe": {"type": "boolean"}}, "required": ["ripe"]}
    options = {"json_schema": schema | {"additionalProperties": False}, "logprobs": 2, "max_new_tokens": 40, "seed": 1}
    answers = []
    for device in ("cpu", "cuda:1"):
        with Engine(*on_gpu("smolvlm", device_map=device), 2) as engine:
            answers.append(engine.submit(ONE_PICTURE, temperature=1.0, **options).result())
    assert answers[0].text == answers[1].text
    assert_close(*([token.logprob for token in answer.logprobs] for answer in answers), **CLOSE)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_streamed_chat_is_the_cpus(on_gpu, tiny, name):
    def transcript(model):
        chat = Chat(model, processor, **GREEDY)
        return ["".join(chat.stream(*turn)) for turn in (("What?", WIDE), ("Why?",), ("And this?", TALL))]

    model, processor = on_gpu(name)
    assert transcript(model) == transcript(tiny(name)[0])
    assert ledger.replays == ledger.captures + 3 * 5 and 0 < ledger.captures <= 3


@pytest.mark.parametrize("name", ["bagel", "mllama", "molmo_e"])
def test_beams_and_adapters_are_captured_too(on_gpu, name):
    def adapted(device):
        model, processor = on_gpu(name, device_map="cpu")
        torch.manual_seed(0)
        config = lora_config(model, r=3, lora_alpha=2, init_lora_weights=False)
        return get_peft_model(model, config).eval().to(device), processor

    wanted = generate(*adapted("cpu"), num_beams=2).logits
    model, processor = adapted("cuda:1")
    assert_close(generate(optimize(model), processor, num_beams=2).logits, wanted, **CLOSE)
    assert ledger.replays == (0 if name == "molmo_e" else 5)  # adapted experts are chosen from Python


def test_optimize_keeps_its_graphs_between_calls_until_the_model_changes(on_gpu, load):
    model, plain = optimize(on_gpu("smolvlm")[0]), load("smolvlm")[0]

    def captures(length):
        ledger.clear()
        ids = torch.arange(length)[None] % 200
        found = model.generate(ids.to("cuda:1"), **SCORED).logits
        assert_close(found, plain.generate(ids, **SCORED).logits, **CLOSE)
        assert ledger.replays == 5
        return ledger.captures

    assert [captures(length) for length in (9, 20, MIN_CAPACITY - 3, MIN_CAPACITY - 3, 9)] == [1, 0, 1, 0, 0]
    for own in (model, plain):
        norm = own.model.language_model.layers[0].input_layernorm
        norm.weight.data = norm.weight.data * 2
    assert [captures(9), captures(9)] == [1, 0]


def test_autocast_leaves_no_mark_on_the_kept_graphs(on_gpu, tiny):
    model, processor = on_gpu("smolvlm")
    with torch.autocast("cuda"):
        generate(optimize(model), processor)
    assert_close(generate(model, processor).logits, generate(tiny("smolvlm")[0], processor).logits, **CLOSE)


def test_a_cache_that_the_caller_keeps_is_not_overwritten(on_gpu):
    model, processor = on_gpu("smolvlm")
    output = generate(optimize(model), processor, TEXT_ONLY)
    keys = output[CACHE_NAME].layers[0].keys
    before = keys.clone()
    del output
    generate(model, processor, ONE_PICTURE)
    assert torch.equal(keys, before)


def test_threads_take_turns_to_capture(on_gpu, tiny, monkeypatch):
    model, processor = on_gpu("smolvlm")
    optimize(model)
    together, record = Barrier(4), Graph.record
    hook = model.get_input_embeddings().register_forward_hook(lambda *_: (together.wait(PATIENCE), None)[1])
    # A slow capture, into which the other threads would run.
    monkeypatch.setattr(Graph, "record", lambda *arguments: (time.sleep(0.002), record(*arguments)))
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: generate(model, processor, TEXT_ONLY).logits, range(4)))
    hook.remove()
    assert_close(found, [generate(tiny("smolvlm")[0], processor, TEXT_ONLY).logits] * 4, **CLOSE)
    assert ledger.captures == 4


@pytest.mark.parametrize("fault", ["wrong", "raises", "old"])
def test_a_fused_step_that_fails_its_check_gives_way_to_the_plain_layers(on_gpu, tiny, monkeypatch, fault):
    model, processor = on_gpu("mllama")
    monkeypatch.setattr(hardware, "capability", T4 if fault == "old" else H100)
    monkeypatch.setattr(
        "mm_models.engine.triton_layers.swiglu", (lambda gate, up: up * 9) if fault == "wrong" else None
    )
    with pytest.warns(UserWarning, match="plain layers"), Engine(model, processor, 4) as engine:
        assert [answer.token_ids for answer in engine.map(MIXED, **GREEDY)] == plain_answers(
            tiny("mllama")[0], processor
        )
    assert ledger.captures == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_a_static_cache_does_not_compile_by_itself(on_gpu, tiny, monkeypatch, name):
    model, processor = on_gpu(name)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("It compiled."))
    found = generate(model, processor, cache_implementation="static").logits
    assert_close(found, generate(tiny(name)[0], processor).logits, **CLOSE)
