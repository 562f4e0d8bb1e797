"""Time mm_models and its peer alternately, check that they computed the same, and print a Markdown table.

python scripts/benchmark.py optimized many_requests
python scripts/benchmark.py one_request --llama-cpp ~/llama.cpp
python scripts/benchmark.py ports mllama_tower --layers 4
"""

import argparse
import sys
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' tiny tokenizers

import torch
import transformers
from benchmarks import accuracy, engine, footprint, kernel, models
from benchmarks.timing import Bench, print_header

GROUPS = [
    *(models.smolvlm, models.optimized, engine.one_request, engine.many_requests),
    *(accuracy.fewer_bits, accuracy.fewer_bits_on_text, accuracy.gpu_roundings, accuracy.receipts),
    *(footprint.start_up, footprint.memory, models.ports, models.mllama_tower, models.janus_drawing),
    *(models.one_picture, engine.drawing_clients, kernel.kernel),
]
ROWS = {row.__name__: row for row in GROUPS}
CPU_ROWS = ["smolvlm", "optimized", "many_requests", "start_up", "memory", "ports", "mllama_tower", "janus_drawing"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=CPU_ROWS, help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=4, help="of the seeded models; 0 for the real depth")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, help="a checkout of llama.cpp in which its tools are built")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"unknown row {min(unknown)}")
    if (needy := {"one_request", "fewer_bits_on_text"} & set(args.rows)) and not args.llama_cpp:
        parser.error(f"{min(needy)} needs --llama-cpp")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "The model was trained at")
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    bench = Bench(args.device, dtype, args.repeats, args.layers or None, args.llama_cpp)
    with torch.no_grad():
        print_header(bench)
        for row in args.rows:
            ROWS[row](bench)


if __name__ == "__main__":
    main()
