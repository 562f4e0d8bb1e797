import subprocess
import sys

import pytest
import torch

from mm_models.kernels.triton.availability import require_triton
from mm_models.layers.attend import check_backend, triton_attention


@pytest.fixture
def no_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_a_machine_without_a_gpu_is_refused(no_interpreter, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"needs a CUDA GPU.*torch finds none"):
        check_backend("triton")


def test_tensors_on_the_cpu_are_refused(no_interpreter):
    with pytest.raises(RuntimeError, match="the tensors are on cpu"):
        triton_attention(*torch.zeros(3, 1, 1, 2, 16), None)


def test_an_old_gpu_is_refused_by_name(no_interpreter, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(RuntimeError, match=r"8\.0 or later.*Tesla T4"):
        require_triton(torch.device("cuda", 0))


@pytest.mark.slow
@pytest.mark.exhaustive  # test_structure.py runs without every extra at once
def test_without_triton_the_layers_import_and_the_error_names_the_extra():
    program = """
import sys
sys.modules["triton"] = None
from mm_models.layers.attend import check_backend
check_backend("sdpa")
print("imported")
check_backend("triton")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "imported\n", result.stderr
    assert "Install the 'triton' extra" in result.stderr
