import subprocess
import sys

import pytest


@pytest.mark.slow
def test_saving_a_model_does_not_import_deepspeed(checkpoint, tmp_path):
    """It takes seconds, and prints a warning."""
    command = [sys.executable, "-X", "importtime", "-m", "mm_models", "export", checkpoint("smolvlm"), tmp_path / "out"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}
    assert "accelerate" in imported and "deepspeed" not in imported
