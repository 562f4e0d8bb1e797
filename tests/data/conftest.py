import logging

import datasets
import pytest

from tests.data.helpers import PEAR, PLUM, save_picture


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "mm_models"


@pytest.fixture
def told(caplog):
    caplog.set_level(logging.INFO, "mm_models.data")
    return caplog


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data [1]"
    save_picture(folder / "pear.jpg", PEAR)
    save_picture(folder / "pics" / "plum.png", PLUM)
    return folder
