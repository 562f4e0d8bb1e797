import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    """Two ranks for tensor parallelism. Once DeepSpeed has made its groups, it uses them for good."""
    with Ranks() as started:
        yield started


@pytest.fixture(scope="module")
def data_ranks():
    """Two ranks that read different batches. DeepSpeed and FSDP leave state behind that would mislead the other."""
    with Ranks() as started:
        yield started
