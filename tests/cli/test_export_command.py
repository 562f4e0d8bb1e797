import sys

import pytest

from mm_models.cli.main import app
from tests.processes import run


def export_and_list_modules(*arguments):
    app(["export", *map(str, arguments)], standalone_mode=False)
    return set(sys.modules)


@pytest.mark.slow
def test_the_command_exports_without_importing_deepspeed(checkpoint, tmp_path):
    """It takes seconds, and prints a warning."""
    done = run(export_and_list_modules, checkpoint("smolvlm"), tmp_path / "out")
    assert "accelerate" in done.result and "deepspeed" not in done.result
    assert done.stdout == f"Exported to {tmp_path / 'out'}\n"
