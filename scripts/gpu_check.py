"""Everything that needs a GPU, in one command: the conformance cases on each path, the engine, and the benchmarks.

It needs pytest and hypothesis, but no network, no installation and nothing outside the repository. Each stage has a
process of its own, since a CUDA error spoils one. The checks run side by side; the benchmarks then have the GPU alone.
"""

import argparse
import gc
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHECKS = ("sdpa", "graphs", "triton", "bfloat16")
BENCHMARKS = {"molmo": "gpu", "janus": "gpu", "kernel": "kernel"}  # functions, and their modules
BENCHMARKS |= dict.fromkeys(("flow", "lora", "peaks"), "gpu_arithmetic")
SECONDS = 570  # for the whole run
TINY_SETS = {"sdpa": "bagel", "graphs": "janus_pro_hf", "triton": "molmo_e", "bfloat16": "mllama"}


def check_engine(model, processor, chats):
    """All the chats of a set at once, in a batch that requests must leave and join."""
    import mm_models
    from tests.conformance.checks import GREEDY, assert_greedy, messages_of

    with mm_models.Engine(model, processor, max_batch_size=2) as engine:
        answers = list(engine.map([messages_of(case) for case, _ in chats], **GREEDY))
    for answer, (_, expected) in zip(answers, chats, strict=True):
        assert_greedy(model, answer.token_ids, expected["greedy"])


def cases_of(stage, name, tiny):
    from tests.checkpoints import SETS_FOLDER
    from tests.conformance import checks

    cases = list(checks.checks_of(SETS_FOLDER / name))
    if stage != "sdpa":
        cases = [case for case in cases if case[1] in (checks.check_chat, checks.check_image, checks.check_batch)]
    if stage == "graphs":
        cases.append(("engine", check_engine, cases[-1][2]))
    if tiny:  # one case of each kind; Triton's interpreter has time for the first alone
        cases = cases[:1] if stage == "triton" else list({case[1]: case for case in cases}.values())
    return cases


def conformance(stage, tiny):
    """Whether every case passed."""
    import torch

    import mm_models
    from tests.checkpoints import SETS, build
    from tests.conformance.checks import load

    torch.backends.cudnn.conv.fp32_precision = "ieee"  # the references' patch embeddings had no TF32
    passed, failed = [], []
    for name in [TINY_SETS[stage]] if tiny else SETS:
        with tempfile.TemporaryDirectory() as folder:
            model, processor = load(build(name, folder))
            model.to("cuda").set_attn_implementation("triton" if stage == "triton" else "sdpa")
            model = mm_models.optimize(model) if stage == "graphs" else model
            for case, check, arguments in cases_of(stage, name, tiny):
                try:
                    check(model, processor, *arguments)
                    passed.append(case)
                except Exception:
                    failed.append(case)
                    print(f"FAILED {name}/{case}: {traceback.format_exc(limit=-2)}", flush=True)
    print(f"{len(passed)} cases passed, {passed.count('engine')} of them on the engine. {len(failed)} failed.")
    return not failed


def triton(tiny):
    import pytest

    chosen = ["-k", "test_a_cuda_graph or test_attend"] if tiny else []
    files = ["tests/kernels/test_fused_attention.py", "tests/kernels/test_decoding_kernels.py"]
    files += [
        "tests/kernels/test_arithmetic_kernels.py",
        "tests/layers/test_attention.py",
        "tests/layers/test_varlen.py",
    ]
    return all([conformance("triton", tiny), pytest.main(["-q", "--tb=short", "-m", "", *files, *chosen]) == 0])


def bfloat16(tiny):
    """Flash attention, the fused kernels and fewer bits, which the conformance cases in float32 do not reach."""
    import torch

    from mm_models.kernels.quantized import has_fp8
    from tests.checkpoints import FAMILIES, build
    from tests.conformance.checks import load
    from tests.devices.half_precision import check_engine, check_training

    variants = [{}, {"bits": 8}, {"bits": 4}] + [{"bits": "fp8", "kv_cache_dtype": "fp8"}] * has_fp8(
        torch.device("cuda")
    )
    checks = [check_training, *(partial(check_engine, **variant) for variant in variants)]
    failed = 0
    names = [TINY_SETS["bfloat16"]] if tiny else [*FAMILIES, "molmo_e"]
    for name, check in product(names, checks[:2] if tiny else checks):
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(*load(build(name, folder)), "cuda")
            except Exception:
                failed += 1
                print(f"FAILED {name}, {check}: {traceback.format_exc(limit=-2)}", flush=True)
    print(f"{failed} checks failed, on {len(names)} decoders.")
    return not failed


def benchmarks(tiny, names=tuple(BENCHMARKS)):
    import torch
    from benchmarks.timing import Bench, print_header

    bench = Bench("cuda", torch.bfloat16, repeats=1 if tiny else 3, layers=None)
    if tiny:
        print("Tiny sizes: these times mean nothing.")
        bench.bandwidth = bench.flops = math.nan
    print_header(bench)
    for name in names:
        getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)(bench, tiny)
        gc.collect()
        torch.cuda.empty_cache()
    return True


STAGES = {
    "sdpa": partial(conformance, "sdpa"),
    "graphs": partial(conformance, "graphs"),
    "triton": triton,
    "bfloat16": bfloat16,
    "benchmarks": benchmarks,
    **{name: partial(benchmarks, names=[name]) for name in BENCHMARKS},
}


def run_stage(stage, pretend):
    if pretend:
        from tests.devices.pretend.install import install

        install()
    import torch
    import transformers

    if not torch.cuda.is_available():
        return "This check needs a CUDA GPU, and torch finds none. --pretend tries it without one."
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "The model was trained at")
    warnings.filterwarnings("error", "The slower plain layers")  # or a fused step that fails its check would pass
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    return 0 if STAGES[stage](tiny=pretend) else 1


def run_together(stages, pretend, deadline):
    """Each stage's verdict, printed with its output."""
    running = {}
    for stage in stages:
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, __file__, "--only", stage, *["--pretend"] * pretend]
        running[stage] = log, subprocess.Popen(command, stdout=log, stderr=log)
    for stage, (log, process) in running.items():
        try:
            verdict = "FAIL" if process.wait(max(1, deadline - time.monotonic())) else "pass"
        except subprocess.TimeoutExpired:
            process.kill()
            verdict = "OUT OF TIME"
        with log:
            log.seek(0)
            print(f"== {verdict}: {stage}\n{log.read()[-8000:]}", flush=True)
        yield verdict == "pass"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STAGES, help="run just this stage, with no limit of time")
    parser.add_argument("--pretend", action="store_true", help="tiny sizes on pretend GPUs, to try this script")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.pretend:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    if args.only:
        os.chdir(ROOT)
        sys.path[:0] = [str(ROOT / "src"), str(ROOT)]
        return run_stage(args.only, args.pretend)
    start = time.monotonic()
    passed = list(run_together(CHECKS, args.pretend, start + SECONDS * 0.6))
    passed += run_together(["benchmarks"], args.pretend, start + SECONDS)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
