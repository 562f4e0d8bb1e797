"""Compile, for a GPU that need not be there, the kernels that some calls would launch. Prints a JSON line for each.

python tests/kernels/compile_for.py 90 bfloat16,128,prefill float32,72,decode bfloat16,64,unmasked bfloat16,128,step
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from mm_models.kernels.quantized import FP8
from mm_models.kernels.triton import attention_launch, decoding, elementwise, quantized
from mm_models.kernels.triton.attention import empty_output
from mm_models.kernels.triton.attention_launch import Gpu

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def launch_fused_step(dtype, head_dim):
    """At the widths of a 7B decoder: with split keys, and with a mask and none."""
    for rows in (1, 512):
        hidden, joined = torch.empty(rows, 28 * head_dim, dtype=dtype), torch.empty(rows, 36 * head_dim, dtype=dtype)
        query, key, value = joined.split([28 * head_dim, 4 * head_dim, 4 * head_dim], dim=1)
        cache, turns = torch.empty(2, 9, 4, 16, head_dim, dtype=dtype), torch.empty(2, rows, head_dim)
        table = torch.empty(rows, 256, dtype=torch.long), torch.empty(rows, dtype=torch.long)
        visible = None if rows == 1 else torch.empty(rows, 256 * 16, dtype=torch.bool)
        decoding.paged_attention(query, *cache, *table, visible)
    decoding.rotate_and_store(query, key, value, *turns, *cache, *table)
    decoding.add_and_norm(hidden, hidden.clone(), hidden[0].clone(), None, 1e-6, False)
    decoding.add_and_norm(query, None, *torch.empty(2, 28, head_dim, dtype=dtype), 1e-6, True)
    decoding.norm_and_add(hidden, hidden.clone(), hidden[0].clone(), 1e-6)
    elementwise.swiglu(key, value)


def launch_arithmetic(dtype, capability):
    """Quantised products at a 7B decoder's widths, and the kernels of prefill and training."""
    for kind, group, has_zeros in ((torch.int8, 3584, False), (FP8, 3584, False), (torch.uint8, 128, True)):
        for rows, outputs in ((1, 3584), (1, 37888), (64, 37888)):
            codes = torch.empty(outputs, 3584 // (2 if kind == torch.uint8 else 1), dtype=kind)
            scales = torch.empty(outputs, 3584 // group, dtype=torch.bfloat16)
            weight = codes, scales, group, scales.to(torch.int8) if has_zeros else None
            quantized.quantized_product(torch.empty(rows, 3584, dtype=dtype), *weight, None)
        quantized.dequantize(*weight, dtype)
    inner = torch.empty(64, 18944, dtype=dtype)
    elementwise.swiglu_backward(inner, inner, inner)
    elementwise.fused_rotate(torch.empty(1, 64, 28, 128, dtype=dtype), *torch.empty(2, 1, 64, 1, 128), False)
    if capability >= 89:
        quantized.round_to_fp8(inner)


def compiled_kernels(capability, dtype, head_dim, work):
    """The launcher runs as it is, so the kernels are specialised as they would be for real tensors."""
    queries, keys = 1 if work == "decode" else 1000, 1000
    query = torch.empty(1, queries, 14, head_dim, dtype=dtype).transpose(1, 2)
    key = torch.empty(1, 2, keys, head_dim, dtype=dtype)
    vectors = [None if work == "unmasked" else torch.empty(1, n, dtype=torch.long) for n in (queries, queries, keys)]
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton remembers one target for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        kernels.append(run(kernel, *args, warmup=True, **options))

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(attention_launch, "describe", lambda device: Gpu(100, SHARED_MEMORY[capability])),
    ):
        if work == "step":
            launch_fused_step(dtype, head_dim)
        elif work == "arithmetic":
            launch_arithmetic(dtype, capability)
        else:
            attention_launch.launch_attention(query, key, key, *vectors, empty_output(query))
    return kernels


def usage(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "tensor_cores": "mma" in ptx,
        "pipelined": "cp.async.cg" in ptx,
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for call in sys.argv[2:]:
        dtype, head_dim, work = call.split(",")
        for kernel in compiled_kernels(capability, getattr(torch, dtype), int(head_dim), work):
            print(json.dumps({"call": call, "limit": SHARED_MEMORY[capability], **usage(kernel)}), flush=True)
