"""Fill a server's default queue with large photos, and fail if it grows by more than 1 GiB. For Linux.

python scripts/check_server_memory.py           # real SmolVLM
python scripts/check_server_memory.py --tiny    # its processor, on small seeded weights: minutes on a CPU
"""

import argparse
import base64
import io
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from benchmarks.servers import DEFAULT_MODEL, question, started, tiny_checkpoint
from PIL import Image

MAX_GROWTH_MIB = 1024
HOURS = 3600 * 6


def photo_urls(count, megapixels, grain):
    """Each differs, so that no cache helps. Grain makes the files as large as a camera's."""
    width = round((megapixels * 1e6 * 4 / 3) ** 0.5)
    values = np.random.default_rng(0).integers(128 - grain, 129 + grain, (width * 3 // 4, width), dtype=np.uint8)
    image = Image.fromarray(values).convert("RGB")
    for number in range(count):
        image.paste((number % 256, number // 256, 0), (0, 0, 256, 256))
        image.save(file := io.BytesIO(), "JPEG", quality=85)
        yield f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def mebibytes(server, field):
    """The kernel keeps the peak, VmHWM, so none is missed between samples."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--requests", type=int, default=72)
    parser.add_argument("--megapixels", type=float, default=48, help="of a request")
    parser.add_argument("--pictures", type=int, default=1, help="that share them")
    parser.add_argument("--grain", type=int, default=14, help="0 gives files of under 1 MB")
    parser.add_argument("--tokens", type=int, default=8, help="of each answer. More keep the batch full")
    args = parser.parse_args()
    urls = photo_urls(args.requests * args.pictures, args.megapixels / args.pictures, args.grain)
    requests = [question("What is this?") for _ in range(args.requests)]
    for [message] in requests:
        message["content"][:0] = [{"type": "image_url", "image_url": {"url": next(urls)}} for _ in range(args.pictures)]
    print(f"A request has {len(str(requests[0])) / 2**20:.1f} MiB.", flush=True)
    fields = {"max_tokens": args.tokens, "logit_bias": {"100": 100}, "timeout": HOURS}  # so no answer ends early
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_checkpoint(folder) if args.tiny else DEFAULT_MODEL
        command = [sys.executable, "-m", "mm_models", "serve", "--model", model, "--name", "measured"]
        with started(command, "measured") as server, ThreadPoolExecutor(args.requests) as clients:
            server.chat(question("Hello"), max_tokens=2)
            resting = mebibytes(server, "VmRSS")
            start = time.monotonic()
            answers = list(clients.map(lambda messages: server.chat(messages, **fields), requests))
            peak = mebibytes(server, "VmHWM")
            print(
                f"{len(answers)} answers in {time.monotonic() - start:.0f} s. In MiB: {resting:.0f} at rest,", end=" "
            )
            print(f"{peak:.0f} at the peak (+{peak - resting:.0f}), {mebibytes(server, 'VmRSS'):.0f} afterwards.")
    if peak - resting > MAX_GROWTH_MIB:
        raise SystemExit(f"The server grew by more than {MAX_GROWTH_MIB} MiB.")


if __name__ == "__main__":
    main()
