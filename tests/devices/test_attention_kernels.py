"""Which of torch's attention kernels our calls would reach."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mm_models.layers.sdpa import FEW_QUERIES, fused
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED
from tests.devices.pretend.hardware import H100, T4, hardware
from tests.devices.pretend.ledger import ledger

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at")


def answer_and_draw(model, processor):
    """Returns the calls of attention."""
    for messages in (MIXED[0], MIXED[:2]):
        inputs = processor.apply_chat_template(messages, padding=True, **ENCODE).to(model.device)
        logits = model.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True).logits
        assert torch.stack(logits).isfinite().all()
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
def test_cudnn_never_gets_to_plan(on_gpu, name):
    assert {call.kernel for call in answer_and_draw(*on_gpu(name, dtype=torch.bfloat16))} == {"flash", "efficient"}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("allowed", "kernel"),
    [(None, "flash"), (SDPBackend.EFFICIENT_ATTENTION, "efficient"), (SDPBackend.CUDNN_ATTENTION, "cudnn")],
)
def test_the_callers_choice_stands(allowed, kernel):
    query, key = (torch.ones(1, heads, 8, 8, dtype=torch.bfloat16, device="cuda") for heads in (4, 2))
    with sdpa_kernel(allowed) if allowed else nullcontext():
        fused(query, key, key, causal=True)
    assert [call.kernel for call in ledger.attention] == [kernel]


@pytest.mark.parametrize("queries", [1, 3, FEW_QUERIES + 1])
@pytest.mark.parametrize("varies", [False, True])
def test_grouped_heads_give_what_the_cpu_gives(queries, varies):
    torch.manual_seed(0)
    parts = [torch.randn(2, 6, queries, 8), torch.randn(2, 2, 20, 8), torch.randn(2, 2, 20, 8)]
    parts.append(torch.rand(2, 1, queries if varies else 1, 20) < 0.7)
    torch.testing.assert_close(fused(*(part.to("cuda") for part in parts)).cpu(), fused(*parts))
