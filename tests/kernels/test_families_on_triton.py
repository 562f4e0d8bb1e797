import pytest
import torch
from torch.testing import assert_close

from mm_models import ConversationCollator
from mm_models.layers.attend import BACKENDS
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, SMALL, assistant, user

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_picture_is_answered_as_with_sdpa(load, monkeypatch, name):
    (kernel, processor), (plain, _) = (load(name, attn_implementation=a, device_map=DEVICE) for a in ("triton", "sdpa"))
    inputs = processor.apply_chat_template([user(SMALL, "Hi")], longest_edge=32, **ENCODE).to(DEVICE)
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with monkeypatch.context() as patch:
        patch.setitem(BACKENDS, "sdpa", None)  # no part of the model may fall back to it
        found = kernel.generate(**inputs, **options).logits
    assert_close(found, plain.generate(**inputs, **options).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_loaded_model_changes_to_the_kernel(load, name):
    model, _ = load(name, device_map=DEVICE)
    model.set_attn_implementation("triton")
    assert model.model.backend == "triton"


def test_sdpa_takes_over_for_gradients(load):
    (kernel, processor), (plain, _) = (
        load("smolvlm", attn_implementation=a, device_map=DEVICE) for a in ("triton", "sdpa")
    )
    batch = ConversationCollator(processor)([{"messages": [user(SMALL, "Hi"), assistant("A pear.")]}])
    for model in (kernel, plain):
        model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (kernel, plain)))
