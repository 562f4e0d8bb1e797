"""Holds the estimates of `mm-models info` against the commands' peak resident memory, on a Linux CPU.

python scripts/check_memory.py smolvlm   # the real SmolVLM-256M
python scripts/check_memory.py janus     # Janus-Pro-1B at its real size, with seeded weights. It takes 14 GiB
python scripts/check_memory.py janus_7b  # Janus-Pro-7B likewise, with 4 bits. It writes a file of 14 GiB
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TOLERANCE = 0.2
CASES = {
    "smolvlm": ["ANSWER float32", "ANSWER bfloat16", "LORA float32"],  # "FULL float32" takes over 21 GiB
    "janus": ["ANSWER float32", "ANSWER bfloat16", "DRAW float32", "LORA float32"],
    "janus_7b": ["ANSWER float32 4"],
}


def write_janus(folder, large):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import transformers
    from benchmarks import seeded_models

    from tests.checkpoints import build

    with tempfile.TemporaryDirectory() as tiny:
        processor = transformers.AutoProcessor.from_pretrained(build("janus_pro_hf", tiny))
    processor.changed({"image_size": 384, "num_image_tokens": 576, "context_length": 16384}).save_pretrained(folder)
    config = seeded_models.janus(None, large)[0]
    depth = config.text_config.num_hidden_layers
    config.text_config.num_hidden_layers = 1  # which is then repeated, so that the model is never in memory
    seeded_models.seeded(config, "cpu").save_pretrained(folder)
    repeat_the_layer(Path(folder, "model.safetensors"), depth)
    config.text_config.num_hidden_layers = depth
    config.save_pretrained(folder)


def repeat_the_layer(file, depth):
    from safetensors.torch import load_file, save_file

    first = file.rename(file.with_suffix(".first"))
    tensors = load_file(first)
    for index in range(1, depth):  # mapped anew each time, since tensors that share memory cannot be saved
        layer = {name: tensor for name, tensor in load_file(first).items() if "language_model.layers.0." in name}
        tensors |= {name.replace(".0.", f".{index}."): tensor for name, tensor in layer.items()}
    save_file(tensors, file, {"format": "pt"})
    first.unlink()


def write_inputs(folder):
    """A photo of three megapixels, and a data set of two."""
    import numpy as np
    from PIL import Image

    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).resize((2048, 1536)).save(folder / f"{seed}.jpg")
    rows = [{"image": f"{seed}.jpg", "question": "What is this?", "answer": "Colours. " * 6} for seed in range(2)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "short.yaml").write_text("max_steps: 2\nsave_strategy: 'no'\n")  # the second step has AdamW's moments


def estimates(model, cases):
    import torch

    from mm_models.hub.estimate import Job, Precision
    from mm_models.hub.loading import Checkpoint
    from mm_models.hub.machine import Download

    checkpoint = Checkpoint.find(model)
    estimate, mapped = checkpoint.fit(checkpoint.config(), "cpu").estimate, Download.of(checkpoint.source).total
    return [
        estimate.peak(Job[job], Precision(getattr(torch, dtype), *map(int, bits)), mapped)
        for job, dtype, *bits in map(str.split, cases)
    ]


def measured(model, case, folder):
    job, dtype, *bits = case.split()
    finetune = ["finetune", "rows.jsonl", "--output", job, "--arguments", "short.yaml"]
    arguments = {
        "ANSWER": ["ask", "What is this?", "0.jpg", "--max-new-tokens", "8"],
        "DRAW": ["draw", "a pear", "--output", "pear.png"],
        "LORA": finetune,
        "FULL": [*finetune, "--full"],
    }
    command = [sys.executable, "-m", "mm_models", *arguments[job], "--model", model, "--dtype", dtype, "--overwrite"]
    command = command[:-1] if job == "ANSWER" else command
    command += [f"--bits={count}" for count in bits]
    with (folder / "log").open("w") as log:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text()[-3000:])
    return usage.ru_maxrss * 1024


def elsewhere(function, *arguments):
    """A child's peak starts at its parent's, so this process stays small."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("cases", nargs="*", help='such as "ANSWER float32", or with bits "ANSWER float32 4"')
    args = parser.parse_args()
    cases, errors = args.cases or CASES[args.model], []
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), "HuggingFaceTB/SmolVLM-256M-Instruct"
        write_inputs(folder)
        if args.model != "smolvlm":
            elsewhere(write_janus, model := str(folder / "janus"), args.model == "janus_7b")
        print("| Job | Estimate, GiB | Measured, GiB | Error |", "| --- " * 4 + "|", sep="\n")
        for case, estimate in zip(cases, elsewhere(estimates, model, cases), strict=True):
            peak = measured(model, case, folder)
            errors.append(estimate / peak - 1)
            print(f"| {case.lower()} | {estimate / 2**30:.2f} | {peak / 2**30:.2f} | {errors[-1]:+.0%} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
