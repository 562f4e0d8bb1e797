import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Heads of 128 need the most memory under each tiling, and float16 needs what bfloat16 does.
LARGEST = ["bfloat16,128,prefill", "bfloat16,128,decode", "float32,128,prefill", "float32,128,decode"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "calls"),
    [
        pytest.param(90, LARGEST[:1], id="sm_90 prefill"),
        pytest.param(80, LARGEST, id="sm_80", marks=pytest.mark.exhaustive),
        pytest.param(86, LARGEST[:1], id="sm_86", marks=pytest.mark.exhaustive),
        pytest.param(90, [*LARGEST[1:], "float16,72,unmasked"], id="sm_90", marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_compile_within_the_shared_memory(capability, calls):
    kernels = compiled(capability, calls)
    tiles = [kernel for kernel in kernels if kernel["kernel"] == "attend_tile"]
    assert [kernel["call"] for kernel in tiles] == calls
    for kernel in tiles:
        assert kernel["pipelined"], kernel
        # On tensor cores, float32 would be TF32.
        assert kernel["tensor_cores"] != kernel["call"].startswith("float32"), kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "bfloat16"), (86, "float16"), (86, "float32"), (90, "bfloat16")]
)
def test_the_fused_step_compiles_and_spills_no_register(capability, dtype):
    kernels = compiled(capability, [f"{dtype},128,step"])
    names = {"attend_pages", "merge_splits", "rotate_heads", "norm_vectors", "silu_times"}
    assert {kernel["kernel"] for kernel in kernels} == names
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert all(kernel["pipelined"] for kernel in kernels if kernel["kernel"] == "attend_pages")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("capability", "dtype"), [(80, "bfloat16"), (86, "float16"), (90, "bfloat16")])
def test_the_quantised_products_compile_and_spill_no_register(capability, dtype):
    kernels = compiled(capability, [f"{dtype},128,arithmetic"])
    products = [kernel for kernel in kernels if kernel["kernel"] == "multiply_quantized"]
    assert len(products) == 9 and all(kernel["pipelined"] and kernel["tensor_cores"] for kernel in products)
    assert [kernel for kernel in kernels if kernel["spilled"]] == []


def compiled(capability, calls):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability), *calls]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]] == []
    return kernels
