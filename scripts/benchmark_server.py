"""Time `mm-models serve` and a peer alternately on real SmolVLM, and print a Markdown table.

python scripts/benchmark_server.py --requests 16 --repeats 3   # beside `transformers serve`, one tile a picture
python scripts/benchmark_server.py --llama-cpp ~/llama.cpp     # exact and with 8 bits beside llama-server, five tiles
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks.llama_cpp import LlamaCpp, checkpoint_copy
from benchmarks.servers import DEFAULT_MODEL, OURS, TILE, photo_url, question, started

SHORTEST, LONGEST = 16, 128  # tokens of an answer
PROMPT = "Describe this photo in detail."


class Timed(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_token: float  # seconds


def timed(server, ignore_eos, request):
    messages, limit = request
    start, first_token, text = time.perf_counter(), None, ""
    options = {"max_tokens": limit, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    if ignore_eos:
        options["extra_body"] = {"ignore_eos": True}
    for chunk in server.chat(messages, **options):
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            first_token, text = first_token or time.perf_counter() - start, text + piece
    return Timed(text.strip(), chunk.usage.prompt_tokens, chunk.usage.completion_tokens, first_token)


def workload(count, first_photo):
    limits = np.random.default_rng(0).permutation(np.linspace(SHORTEST, LONGEST, count).round().astype(int))
    return [(question(PROMPT, photo_url(first_photo + index)), int(limit)) for index, limit in enumerate(limits)]


def run(server, requests, clients, ignore_eos=False):
    """Tokens a second, and the answers. Each client sends its next request when its last is answered."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(partial(timed, server, ignore_eos), requests))
    return sum(answer.tokens for answer in answers) / (time.perf_counter() - start), answers


def report(name, runs):
    """Returns the median speed, and all the answers."""
    speeds, answers = [speed for speed, _ in runs], [answer for _, answers in runs for answer in answers]
    median, slow = np.percentile([answer.first_token for answer in answers], [50, 95])
    print(f"| {name} | {np.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f}) | {median:.1f} | {slow:.1f} |")
    return np.median(speeds), answers


def commands(args, folder):
    """By each server's name, its command and its model's name. The peer is last."""
    alike = ["--device", args.device, "--dtype", args.dtype]
    if args.llama_cpp is None:
        theirs = [str(Path(sys.executable).with_name("transformers")), "serve", checkpoint_copy(folder, TILE)]
        return {"mm-models serve": ([*OURS, *alike], DEFAULT_MODEL), "transformers serve": ([*theirs, *alike], folder)}
    peer = LlamaCpp(args.llama_cpp)
    ours = [*OURS[:-1], str(peer.longest_edge), *alike]
    return {
        "mm-models serve": (ours, DEFAULT_MODEL),
        "mm-models serve --bits 8": ([*ours, "--bits", "8"], DEFAULT_MODEL),
        "llama-server": (peer.server(args.clients), DEFAULT_MODEL),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout of llama.cpp in which llama-server is built")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = {name: stack.enter_context(started(*own)) for name, own in commands(args, folder).items()}
        for server in servers.values():
            run(server, workload(1, first_photo=0), args.clients)
        workloads = [workload(args.requests, 1 + repeat * args.requests) for repeat in range(args.repeats)]
        fixed = bool(args.llama_cpp)  # rounding changes answers, which must not change the work
        rounds = [{name: run(own, work, args.clients, fixed) for name, own in servers.items()} for work in workloads]
    print("| Server | Tokens a second | First token: median, seconds | 95th percentile |", "| --- " * 4 + "|", sep="\n")
    *ours, (their_speed, their_answers) = (report(f"`{name}`", [each[name] for each in rounds]) for name in servers)
    for name, (speed, answers) in zip(servers, ours, strict=False):
        pairs = list(zip(answers, their_answers, strict=True))
        if max(abs(a.prompt_tokens - b.prompt_tokens) for a, b in pairs) > bool(args.llama_cpp):  # it adds one
            raise SystemExit("The servers made different prompts of the same requests.")
        equal, tokens = sum(a.text == b.text for a, b in pairs), np.mean([(a.tokens, b.tokens) for a, b in pairs], 0)
        print(f"\n`{name}` is {speed / their_speed:.2f} times as fast. {equal} of {len(pairs)} answers are equal.")
        print(f"On average they have {tokens[0]:.0f} tokens, and the peer's {tokens[1]:.0f}.")


if __name__ == "__main__":
    main()
