import gc
import os
from functools import cache

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

collect_ignore = ["devices"]  # they change the whole process: see `make test-devices`

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """name -> the folder of that tiny checkpoint. Do not change its files."""
    from tests.checkpoints import build

    return cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def load(checkpoint):
    """name, keywords of from_pretrained -> a new (model, processor)."""
    from transformers import AutoModelForCausalLM, AutoProcessor

    def load(name, **keywords):
        model = AutoModelForCausalLM.from_pretrained(checkpoint(name), **({"dtype": torch.float32} | keywords))
        return model, AutoProcessor.from_pretrained(checkpoint(name))

    return load


@pytest.fixture(scope="session")
def tiny(load):
    """name -> a (model, processor) that all tests share. Do not change them."""
    return cache(load)


def pytest_addoption(parser):
    parser.addoption("--one-family", action="store_true", help="run each check on one family; conformance on all")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-family"):
        from tests.checkpoints import ALL
        from tests.sweeps import with_one_family_each

        items[:] = with_one_family_each(items, ALL)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """The imported libraries are a million objects, which each full garbage collection would walk again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only the tests of real weights may reach the Hub. bitsandbytes, for one, would look there for kernels."""
    constants.HF_HUB_OFFLINE = item.get_closest_marker("real_weights") is None
    os.environ["HF_HUB_OFFLINE"] = str(int(constants.HF_HUB_OFFLINE))
