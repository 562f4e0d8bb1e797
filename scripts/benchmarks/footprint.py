"""Start-up time and memory on real SmolVLM. Each figure comes from a process of its own."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

import mm_models
from mm_models.hub.defaults import DEFAULT_MODEL
from mm_models.processing.messages import user_message

from .engine import BATCH, exactly, one_tile_processor, through_the_engine, through_transformers, workload

MIB = 2**20


def in_a_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def load(kind=transformers.AutoModelForCausalLM):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return kind.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


def seconds_to_optimize(cache_home):
    """From a loaded model to its first decoded step."""
    model, start = load(), time.perf_counter()
    os.environ["XDG_CACHE_HOME"] = cache_home
    mm_models.optimize(model).generate(torch.tensor([[1]]), **exactly(2))
    return time.perf_counter() - start


def start_up(_):
    with tempfile.TemporaryDirectory() as folder:
        first, later = (in_a_new_process(seconds_to_optimize, folder) for _ in range(2))
    print(f"| `optimize` and two tokens: with the build, and later | {first:.1f} and {later:.2f} | | | | |")


def peak_for_eight_rows(ours):
    """Bytes, from after loading: that peak is the same for both."""
    processor, requests = one_tile_processor(), workload(BATCH, BATCH)
    model = mm_models.optimize(load()) if ours else load(transformers.Idefics3ForConditionalGeneration)
    Path("/proc/self/clear_refs").write_text("5")
    with torch.no_grad():
        if ours:
            through_the_engine(model, processor, requests)
        else:
            through_transformers(model, processor, requests, BATCH)
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def memory_along(requests):
    """Resident bytes after each quarter of so many short requests. Every fourth is about one of two pictures."""
    images = [messages[0]["content"][0]["image"] for messages, _ in workload(2, 2)]
    conversations = ([user_message(f"{n}?", [images[n % 8 // 4]] if n % 4 == 0 else [])] for n in range(requests))
    with mm_models.Engine(mm_models.optimize(load()), one_tile_processor()) as engine:
        answers = enumerate(engine.map(conversations, **exactly(2)), 1)
        return [psutil.Process().memory_info().rss for number, _ in answers if number % (requests // 4) == 0]


def memory(_):
    ours, peer = (in_a_new_process(peak_for_eight_rows, ours) / MIB for ours in (True, False))
    print(f"| peak memory for 8 requests with pictures, MiB | {ours:.0f} | {peer:.0f} | | | |", flush=True)
    along = ", ".join(f"{size / MIB:.0f}" for size in in_a_new_process(memory_along, 1000))
    print(f"| memory after 250, 500, 750 and 1,000 requests, MiB | {along} | | | | |")
