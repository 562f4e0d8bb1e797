from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from mm_models import ConversationCollator
from mm_models.layers.attend import BACKENDS
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, SMALL, assistant, user
from tests.sweeps import sweep

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def calls(monkeypatch):
    """Counts the launches of each Triton kernel by its name, and the attentions that SDPA computes."""
    from triton.runtime.jit import KernelInterface

    calls, launcher, sdpa = Counter(), KernelInterface.__getitem__, BACKENDS["sdpa"]

    def counted(name, function):
        return lambda *arguments, **keywords: calls.update([name]) or function(*arguments, **keywords)

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda it, grid: counted(it.fn.__name__, launcher(it, grid)))
    monkeypatch.setitem(BACKENDS, "sdpa", counted("sdpa", sdpa))
    return calls


@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm", "bagel"))
def test_a_picture_is_answered_as_with_sdpa(load, calls, name):
    (kernel, processor), (plain, _) = (load(name, attn_implementation=a, device_map=DEVICE) for a in ("triton", "sdpa"))
    inputs = processor.apply_chat_template([user(SMALL, "Hi")], longest_edge=32, **ENCODE).to(DEVICE)
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = kernel.generate(**inputs, **options).logits
    assert calls["sdpa"] == 0
    assert_close(found, plain.generate(**inputs, **options).logits, atol=1e-4, rtol=1e-4)
    assert calls["attend_tile"] == calls["sdpa"] > 0


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_loaded_model_changes_to_the_kernel(load, calls, name):
    model, processor = load(name, device_map=DEVICE)
    inputs = processor(text="Hi", return_tensors="pt").to(DEVICE)
    wanted = model(**inputs).logits
    attentions = calls.pop("sdpa")
    assert not calls
    model.set_attn_implementation("triton")
    assert_close(model(**inputs).logits, wanted, atol=1e-4, rtol=1e-4)
    assert (calls["attend_tile"], calls["sdpa"]) == (attentions, 0)


def test_sdpa_takes_over_for_gradients(load):
    (kernel, processor), (plain, _) = (
        load("smolvlm", attn_implementation=a, device_map=DEVICE) for a in ("triton", "sdpa")
    )
    batch = ConversationCollator(processor)([{"messages": [user(SMALL, "Hi"), assistant("A pear.")]}])
    for model in (kernel, plain):
        model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (kernel, plain)))
