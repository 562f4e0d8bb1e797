"""`Engine`, `Chat` and `optimize` with CUDA graphs, against the CPU's plain path."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from mm_models import Chat, Engine, lora_config, optimize
from mm_models.generation.optimize import GROWTH
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, TALL, TEXT_ONLY, WIDE
from tests.devices.pretend.ledger import ledger
from tests.devices.test_conformance import device_map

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
        engine.submit(MIXED[0], **GREEDY).result()
        buffers = engine.scheduler.batch.decode.buffers.layers[0][0]
        ledger.clear()
        assert engine.submit(MIXED[0], **GREEDY).result().token_ids == wanted[0]
        assert (ledger.captures, ledger.replays) == (0, 5)
        assert engine.scheduler.batch.decode.buffers.layers[0][0] is buffers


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
        with Engine(*on_gpu("smolvlm", device_map=device)) as engine:
            answers.append(engine.submit(ONE_PICTURE, temperature=1.0, **options).result())
    assert answers[0].text == answers[1].text
    assert_close(*([token.logprob for token in answer.logprobs] for answer in answers), **CLOSE)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_streamed_chat_is_the_cpus(on_gpu, tiny, name):
    def transcript(model):
        chat = Chat(model, processor, **GREEDY)
        return ["".join(chat.stream(*turn)) for turn in (("What?", WIDE), ("Why?",), ("And this?", TALL))]

    model, processor = on_gpu(name)
    assert transcript(optimize(model)) == transcript(tiny(name)[0])
    assert ledger.replays == 3 * 5


@pytest.mark.parametrize("name", ["bagel", "mllama", "molmo_e"])
def test_beams_and_adapters_are_recorded_too(on_gpu, name):
    def adapted(device):
        model, processor = on_gpu(name, device_map="cpu")
        torch.manual_seed(0)
        config = lora_config(model, r=3, lora_alpha=2, init_lora_weights=False)
        return get_peft_model(model, config).eval().to(device), processor

    wanted = generate(*adapted("cpu"), num_beams=2).logits
    model, processor = adapted("cuda:1")
    assert_close(generate(optimize(model), processor, num_beams=2).logits, wanted, **CLOSE)
    assert ledger.replays == (0 if name == "molmo_e" else 5)  # adapted experts are chosen from Python


def test_growing_buffers_are_recorded_anew(on_gpu, tiny):
    ids = torch.arange(GROWTH - 3)[None] % 200
    found = optimize(on_gpu("smolvlm")[0]).generate(ids.to("cuda:1"), **SCORED).logits
    assert_close(found, tiny("smolvlm")[0].generate(ids, **SCORED).logits, **CLOSE)
    assert ledger.captures == 2


def test_threads_take_turns_to_record(on_gpu, tiny):
    model, processor = on_gpu("smolvlm")
    optimize(model)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: generate(model, processor, TEXT_ONLY).logits, range(8)))
    assert_close(found, [generate(tiny("smolvlm")[0], processor, TEXT_ONLY).logits] * 8, **CLOSE)
    assert ledger.captures == 8


@pytest.mark.parametrize("name", FAMILIES)
def test_a_static_cache_does_not_compile_by_itself(on_gpu, tiny, monkeypatch, name):
    model, processor = on_gpu(name)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("It compiled."))
    found = generate(model, processor, cache_implementation="static").logits
    assert_close(found, generate(tiny(name)[0], processor).logits, **CLOSE)
