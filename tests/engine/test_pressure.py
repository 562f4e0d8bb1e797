import json

import pytest
from safetensors.torch import load_file

from mm_models import Engine
from tests.checkpoints import FAMILIES, SETS, SETS_FOLDER
from tests.conformance.checks import assert_greedy, messages_of
from tests.engine.helpers import GREEDY, check_under_pressure
from tests.sweeps import sweep


@pytest.mark.parametrize("name", sweep([*FAMILIES, "molmo_e"], "mllama"))
def test_200_mixed_requests_in_too_little_memory_each_get_their_own_answer(load, name):
    (model, processor), (plain, _) = load(name), load(name)
    processor = processor.changed({"max_crops": 1}) if name.startswith("molmo") else processor
    check_under_pressure(model.bfloat16().float(), plain.bfloat16().float(), processor)


@pytest.mark.filterwarnings("error:The slower plain layers")
@pytest.mark.parametrize("name", sweep(SETS, "mllama"))
def test_the_triton_kernels_decode_the_authors_tokens(load, monkeypatch, name):
    """In Triton's interpreter, on the first case with a picture."""
    decoding = pytest.importorskip("mm_models.kernels.triton.decoding")
    monkeypatch.setattr("mm_models.engine.decoding_step.runs_triton", lambda _: True)
    monkeypatch.setattr("mm_models.engine.engine.pack_linears", lambda _: [])
    monkeypatch.setattr(decoding, "MAX_SPLITS", 1)
    model, processor = load(name)
    expected = load_file(SETS_FOLDER / name / "expected.safetensors")
    cases = [case for case in json.loads((SETS_FOLDER / name / "cases.json").read_bytes()) if case["task"] == "chat"]
    case = next(case for case in cases if "image" in json.dumps(case["messages"]))
    with Engine(model, processor) as engine:
        monkeypatch.setattr("mm_models.engine.decoding_step.plain_paged_attention", None)
        answer = engine.submit(messages_of(case), max_new_tokens=12, **GREEDY).result()
        assert engine.core.runner.decoding_step.is_fused
    assert_greedy(model, answer.token_ids, expected[f"{case['id']}/greedy"])
