"""The script for a real GPU must not go stale while there is none."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def test_it_runs_to_its_end():
    run = subprocess.run([sys.executable, SCRIPT, "--pretend"], capture_output=True, text=True)
    verdicts = [line for line in run.stdout.splitlines() if line.startswith("== ")]
    assert verdicts == [f"== pass: {stage}" for stage in ("sdpa", "graphs", "triton", "bfloat16", "benchmarks")], (
        run.stdout
    )
    assert "1 of them on the engine" in run.stdout and "clients on the engine" in run.stdout
    assert "a step of 3 rows" in run.stdout and "prefill of 2 prompts" in run.stdout
    for row in ("bits=8", "49 steps", "the same in FP8", "LoRA on 4 packed rows", "BAGEL, draw, 4 bits"):
        assert row in run.stdout
    assert run.returncode == 0
