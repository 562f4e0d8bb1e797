"""Everything that needs a GPU, in one command: the kernel's tests, the conformance cases, and the GPU benchmarks.

It needs pytest and hypothesis, but no network, no installation and nothing outside the repository. The checks run side
by side; the benchmarks then have the GPU to themselves.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT))), "HF_HUB_OFFLINE": "1"}
PATHS = ("sdpa", "triton", "optimize")
SECONDS = 570


def conformance(path, device, sets):
    import mm_models
    from tests.checkpoints import SETS, SETS_FOLDER, build
    from tests.conformance import checks

    warnings.filterwarnings("ignore", "The model was trained at")
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # the references' patch embeddings had no TF32
    failed = 0
    for name in sets or SETS:
        with tempfile.TemporaryDirectory() as folder:
            model, processor = checks.load(build(name, folder))
            model.to(device).set_attn_implementation("triton" if path == "triton" else "sdpa")
            model = mm_models.optimize(model) if path == "optimize" else model
            for case, check, arguments in checks.checks_of(SETS_FOLDER / name):
                try:
                    if path == "sdpa" or check in (checks.check_chat, checks.check_image):
                        check(model, processor, *arguments)
                except Exception as error:
                    failed += 1
                    print(f"FAILED {name}/{case}: {error!r:.300}", flush=True)
    return bool(failed)


def run_together(commands, deadline):
    """Each command's verdict, printed with its output."""
    running = {}
    for name, arguments in commands.items():
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        running[name] = (
            log,
            subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=ENVIRONMENT, stdout=log, stderr=log),
        )
    for name, (log, process) in running.items():
        try:
            verdict = "FAIL" if process.wait(max(1, deadline - time.monotonic())) else "pass"
        except subprocess.TimeoutExpired:
            process.kill()
            verdict = "OUT OF TIME"
        log.seek(0)
        print(f"== {verdict}: {name}\n{log.read()[-3000:]}", flush=True)
        yield verdict == "pass"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PATHS, help="run just the conformance cases, on this path")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("sets", nargs="*")
    args = parser.parse_args()
    if args.only:
        return conformance(args.only, args.device, args.sets)
    if not torch.cuda.is_available():
        return "This check needs a CUDA GPU, and torch finds none."
    start = time.monotonic()
    checks = {f"conformance with {path}": [__file__, "--only", path] for path in PATHS}
    checks["kernel tests"] = ["-m", "pytest", "-q", "tests/kernels/test_fused_attention.py", "tests/layers"]
    passed = list(run_together(checks, start + SECONDS / 2))
    passed += run_together(
        {"benchmarks": ["scripts/benchmark.py", "kernel", "janus_large", "--layers", "0"]}, start + SECONDS
    )
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
