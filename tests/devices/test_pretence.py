"""The pretend GPUs notice the mistakes that real ones would."""

import pytest
import torch

from mm_models.engine.decoding_step import CudaGraph
from mm_models.layers import rotary
from tests.conversations import ENCODE, TEXT_ONLY
from tests.devices.pretend.hardware import hardware
from tests.devices.pretend.ledger import DeviceError, ledger


def ones(device="cuda:0"):
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones() + ones("cpu"),
        lambda: ones() * ones("cuda:1"),
        lambda: torch.cat([ones(), ones("cpu")]),
        lambda: ones("cpu")[ones().long()],
        lambda: ones().normal_(generator=torch.Generator()),
        lambda: CudaGraph(lambda x: x * x.sum().item(), ones()),
        lambda: CudaGraph(lambda x: x + ones("cpu").to(x.device), ones()),
    ],
)
def test_a_device_mistake_raises(mistake):
    with pytest.raises(DeviceError):
        mistake()


def test_a_mistake_in_a_model_is_named_by_its_line(on_gpu, monkeypatch):
    model, processor = on_gpu("smolvlm")
    right = rotary.Rotary.__call__
    monkeypatch.setattr(rotary.Rotary, "__call__", lambda self, positions: right(self, positions.cpu()))
    with pytest.raises(DeviceError, match=r"\['cpu', 'cuda:1'\], at mm_models/layers/rotary.py:\d+"):
        model(**processor.apply_chat_template(TEXT_ONLY, **ENCODE).to(model.device))


@pytest.mark.parametrize(
    "read", [torch.Tensor.cpu, torch.Tensor.nonzero, lambda x: x.tolist(), lambda x: x[x > 0], lambda x: bool(x.any())]
)
def test_reading_values_counts_as_one_wait(read):
    values = ones() * 2 + torch.tensor(1.0)
    assert not ledger.waits
    read(values)
    assert ledger.waits.total() == 1


def test_a_replay_reads_its_inputs_again_but_runs_no_python():
    scale = [2]
    graph = CudaGraph(lambda x: x * scale[0], ones())
    scale[0] = 3
    assert graph(ones() * 5).tolist() == [10] * 3


def test_memory_runs_out_and_comes_back():
    with hardware.changed(memory=20):
        held = ones()
        with pytest.raises(torch.OutOfMemoryError):
            ones()
        assert ones("cuda:1").sum() == 3
        del held
        assert torch.cuda.mem_get_info(0) == (20, 20)
