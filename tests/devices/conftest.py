import pytest

from tests.devices.pretend.install import install
from tests.devices.pretend.ledger import ledger

install()


def pytest_collection_modifyitems(items):
    for item in items:
        # Or a fused step that fails its check would pass every test. A test's own marks come later, and win.
        item.add_marker(pytest.mark.filterwarnings("error:The slower plain layers"), append=False)


@pytest.fixture(autouse=True)
def fresh_ledger():
    ledger.clear()


@pytest.fixture(scope="session")
def on_gpu(load):
    """name, keywords of from_pretrained -> a new (model, processor), by default not on a thread's first GPU."""

    def on_gpu(name, **keywords):
        model, processor = load(name, **{"device_map": "cuda:1"} | keywords)
        return model, processor.changed({"max_crops": 1}) if name.startswith("molmo") else processor

    return on_gpu
