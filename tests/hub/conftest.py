import pytest
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.hub.mock_hub import mock_hub


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def stock_pil_backend(monkeypatch):
    """transformers 5.17 hides this class unless torchvision is installed, although it runs without."""
    monkeypatch.setattr("transformers.models.idefics3.Idefics3ImageProcessorPil", Idefics3ImageProcessorPil)
