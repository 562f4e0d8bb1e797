"""Time mm_models and its peer alternately, check that they computed the same, and print a Markdown table.

python scripts/benchmark.py smolvlm
python scripts/benchmark.py ports mllama_tower --layers 4
"""

import argparse
import warnings

import torch
import transformers
from benchmarks.kernel import kernel
from benchmarks.models import janus_drawing, janus_large, mllama_tower, one_picture, ports, smolvlm
from benchmarks.timing import Bench, print_header

ROWS = {row.__name__: row for row in (smolvlm, ports, mllama_tower, janus_drawing, one_picture, janus_large, kernel)}
CPU_ROWS = ["smolvlm", "ports", "mllama_tower", "janus_drawing"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=CPU_ROWS, help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=4, help="of the seeded models; 0 for the real depth")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"unknown row {min(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "The model was trained at")
    bench = Bench(
        args.device, torch.bfloat16 if args.device == "cuda" else torch.float32, args.repeats, args.layers or None
    )
    with torch.no_grad():
        print_header(bench)
        for row in args.rows:
            ROWS[row](bench)


if __name__ == "__main__":
    main()
