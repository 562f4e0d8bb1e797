"""Which of torch's attention kernels our calls would reach."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mm_models.layers.sdpa import fused
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED
from tests.devices.pretend.hardware import H100, T4, hardware
from tests.devices.pretend.ledger import ledger

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at")


def answer_and_draw(model, processor):
    """The calls of attention, except the autoencoder's, whose one head is too wide for cuDNN."""
    for messages in (MIXED[0], MIXED[:2]):
        inputs = processor.apply_chat_template(messages, padding=True, **ENCODE).to(model.device)
        assert torch.stack(model.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True).logits).isfinite().all()
    if hasattr(model.config, "visual_gen"):
        inputs = processor.apply_chat_template(MIXED[1], generation_mode="image", **ENCODE)
        assert model.generate_images(**inputs, num_inference_steps=2).latents.isfinite().all()
    return ledger.attention


@pytest.mark.parametrize(("capability", "dtype"), [(T4, torch.float16), (H100, torch.float32)])
@pytest.mark.parametrize("name", [*FAMILIES, "molmo_d"])
def test_no_call_stores_every_score(on_gpu, name, capability, dtype):
    with hardware.changed(capability=capability):
        assert {call.kernel for call in answer_and_draw(*on_gpu(name, dtype=dtype))} == {"efficient"}


@pytest.mark.parametrize("name", [*FAMILIES, "molmo_e"])
def test_cudnn_never_plans_for_a_length_that_follows_the_text(on_gpu, name):
    model, processor = on_gpu(name, dtype=torch.bfloat16)
    assert "math" not in {call.kernel for call in answer_and_draw(model, processor)}

    def planned_for(text):
        ledger.clear()
        inputs = processor.apply_chat_template([{"role": "user", "content": text}], **ENCODE).to(model.device)
        model.generate(**inputs, **GREEDY)
        return {call for call in ledger.attention if call.kernel == "cudnn"}

    assert planned_for("Hello") == planned_for("Hello again. " * 60) == set()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("queries", "causal", "allowed", "kernel"),
    [
        (1024, False, None, "cudnn"),  # a tower, or a step of the flow
        (1024, True, None, "flash"),
        (1024, False, SDPBackend.EFFICIENT_ATTENTION, "efficient"),
        (8, True, SDPBackend.CUDNN_ATTENTION, "cudnn"),
    ],
)
def test_recurring_shapes_keep_cudnn_and_the_callers_choice_stands(queries, causal, allowed, kernel):
    query, key = (torch.ones(1, heads, queries, 8, dtype=torch.bfloat16, device="cuda") for heads in (4, 2))
    with sdpa_kernel(allowed) if allowed else nullcontext():
        fused(query, key, key, causal=causal)
    assert [call.kernel for call in ledger.attention] == [kernel]
