"""Alternating timings, and the limits of the hardware to hold them against."""

import math
import statistics
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode


@dataclass
class Bench:
    device: str
    dtype: torch.dtype
    repeats: int
    layers: int | None  # of seeded models; None is the real depth
    llama_cpp: Path | None = None  # a checkout whose build/bin holds its tools

    def seconds(self, work):
        self.wait()
        start = time.perf_counter()
        result = work()
        self.wait()
        return time.perf_counter() - start, result

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def alternate(self, *works, warm_up=True):
        """The times of each work, and each one's last result. They take turns, so that drift hits all alike."""
        for work in works if warm_up else ():
            work()
        rounds = [[self.seconds(work) for work in works] for _ in range(self.repeats)]
        return [[round_[index][0] for round_ in rounds] for index in range(len(works))], [r for _, r in rounds[-1]]

    @cached_property
    def bandwidth(self):
        """Bytes a second: of a copy on a GPU, and of reading on a CPU, where a copy is slower than decoding."""
        values = torch.ones(2**28, device=self.device)
        target = torch.empty_like(values)
        work, moved = ((lambda: target.copy_(values)), 2) if self.device == "cuda" else (values.sum, 1)
        return moved * values.nbytes / min(self.seconds(work)[0] for _ in range(6))

    @cached_property
    def flops(self):
        side = 8192 if self.device == "cuda" else 2048
        matrix = torch.randn(side, side, device=self.device, dtype=self.dtype)
        # The same product as a convolution goes to another library, which on some CPUs is the faster one.
        maps = matrix.view(1, 32, -1, side).permute(0, 3, 1, 2)
        products = (lambda: matrix @ matrix), (lambda: torch.nn.functional.conv2d(maps, matrix[..., None, None]))
        return 2 * side**3 / min(self.seconds(product)[0] for product in products * 4)

    def share_of_flops(self, work, times):
        def cpu_attention(query, key, *_, **__):
            return 4 * math.prod(query) * key[2]

        counted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_attention}
        with FlopCounterMode(display=False, custom_mapping=counted) as counter:
            work()
        return f"{counter.get_total_flops() / statistics.median(times) / self.flops:.0%} of matmul speed"

    def share_of_bandwidth(self, weights, steps, times):
        read = steps * sum(weight.nbytes for weight in weights)
        return f"{read / statistics.median(times) / self.bandwidth:.0%} of bandwidth"


def spread(times):
    return f"{statistics.median(times):.3g} ({min(times):.3g} to {max(times):.3g})"


def report(work, ours, peer, share, check):
    ratio = statistics.median(peer) / statistics.median(ours)
    print(f"| {work} | {spread(ours)} | {spread(peer)} | {ratio:.2f} | {share} | {check} |", flush=True)


def print_header(bench):
    print(f"{bench.device}, {bench.dtype}, {torch.get_num_threads()} threads, median of {bench.repeats}")
    print(f"Measured limits: {bench.bandwidth / 1e9:.1f} GB/s, {bench.flops / 1e9:.0f} GFLOP/s\n")
    print(
        "| Work | Ours, seconds | Peer, seconds | Times as fast | Ours reaches | Check |", "| --- " * 6 + "|", sep="\n"
    )
