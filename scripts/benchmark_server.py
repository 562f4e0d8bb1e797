"""Time `mm-models serve` and `transformers serve` alternately on real SmolVLM, and print a Markdown table.

python scripts/benchmark_server.py --requests 16 --repeats 3
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks.servers import DEFAULT_MODEL, OURS, TILE, photo_url, question, started
from huggingface_hub import snapshot_download

SHORTEST, LONGEST = 16, 128  # tokens of an answer
PROMPT = "Describe this photo in detail."


class Timed(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_token: float  # seconds


def one_tile_checkpoint(folder):
    """`transformers serve` has no option for the size, and would enlarge each photo to 13 or 17 tiles."""
    files = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    shutil.copytree(snapshot_download(DEFAULT_MODEL, allow_patterns=files), folder, dirs_exist_ok=True)
    settings = Path(folder, "preprocessor_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": {"longest_edge": TILE}}))
    return folder


def timed(server, request):
    messages, limit = request
    start, first_token, text = time.perf_counter(), None, ""
    options = {"max_tokens": limit, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    for chunk in server.chat(messages, **options):
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            first_token, text = first_token or time.perf_counter() - start, text + piece
    return Timed(text.strip(), chunk.usage.prompt_tokens, chunk.usage.completion_tokens, first_token)


def workload(count, first_photo):
    limits = np.random.default_rng(0).permutation(np.linspace(SHORTEST, LONGEST, count).round().astype(int))
    return [(question(PROMPT, photo_url(first_photo + index)), int(limit)) for index, limit in enumerate(limits)]


def run(server, requests, clients):
    """Tokens a second, and the answers. Each client sends its next request when its last is answered."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(partial(timed, server), requests))
    return sum(answer.tokens for answer in answers) / (time.perf_counter() - start), answers


def report(name, runs):
    """Returns the median speed, and all the answers."""
    speeds, answers = [speed for speed, _ in runs], [answer for _, answers in runs for answer in answers]
    median, slow = np.percentile([answer.first_token for answer in answers], [50, 95])
    print(f"| {name} | {np.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f}) | {median:.1f} | {slow:.1f} |")
    return np.median(speeds), answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    alike = ["--device", args.device, "--dtype", args.dtype]
    theirs = [str(Path(sys.executable).with_name("transformers")), "serve"]
    with (
        tempfile.TemporaryDirectory() as folder,
        started([*OURS, *alike], DEFAULT_MODEL) as ours,
        started([*theirs, one_tile_checkpoint(folder), *alike], folder) as peer,
    ):
        for server in (ours, peer):
            run(server, workload(1, first_photo=0), args.clients)
        workloads = [workload(args.requests, 1 + repeat * args.requests) for repeat in range(args.repeats)]
        rounds = [[run(server, requests, args.clients) for server in (ours, peer)] for requests in workloads]
    print("| Server | Tokens a second | First token: median, seconds | 95th percentile |", "| --- " * 4 + "|", sep="\n")
    our_speed, our_answers = report("`mm-models serve`", [both[0] for both in rounds])
    their_speed, their_answers = report("`transformers serve`", [both[1] for both in rounds])
    pairs = list(zip(our_answers, their_answers, strict=True))
    if any(a.prompt_tokens != b.prompt_tokens for a, b in pairs):
        raise SystemExit("The servers made different prompts of the same requests.")
    print(f"\n{our_speed / their_speed:.2f} times as fast. {sum(a.text == b.text for a, b in pairs)} of {len(pairs)}")
    print(
        f"answers are equal, and ours have {np.mean([answer.tokens for answer in our_answers]):.0f} tokens on average."
    )


if __name__ == "__main__":
    main()
