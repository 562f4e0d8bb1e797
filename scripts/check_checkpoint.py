"""Load a published checkpoint strictly, and ask it a few questions whose answers are known.

python scripts/check_checkpoint.py deepseek-ai/Janus-Pro-1B
"""

import argparse
import re
import sys

from PIL import Image, ImageDraw

from mm_models import Chat, CheckpointError
from mm_models.hub.loading import Checkpoint


def shape(kind, colour):
    image = Image.new("RGB", (512, 512), "white")
    getattr(ImageDraw.Draw(image), kind)((96, 96, 416, 416), fill=colour)
    return image


def writing(word):
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).text((256, 128), word, fill="black", anchor="mm", font_size=110)
    return image


# Each answer must hold one of the words.
QUESTIONS = [
    ("What is the capital of France?", None, ["paris"]),
    ("What colour is the shape?", shape("ellipse", "red"), ["red"]),
    ("What colour is the shape?", shape("rectangle", "blue"), ["blue"]),
    ("What shape is this?", shape("ellipse", "green"), ["circle", "round", "circular"]),
    ("What word is written here?", writing("HELLO"), ["hello"]),
]


def verdict(passed, what):
    print(f"{'pass' if passed else 'FAIL'}  {what}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a Hub name or a folder")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--bits", type=int, choices=[4, 8])
    args = parser.parse_args()
    try:
        checkpoint = Checkpoint.find(args.name)
        processor = checkpoint.processor(longest_edge=512)
        model, report = checkpoint.model(args.device, args.dtype, args.bits, output_loading_info=True)
    except (CheckpointError, OSError, ValueError) as error:
        return not verdict(False, f"loading: {error}")
    unused = sorted(report["unexpected_keys"])
    results = [verdict(not unused, f"loading: {len(unused)} tensors of the checkpoint are unused {unused[:5]}")]
    for question, image, words in QUESTIONS:
        answer = Chat(model, processor).ask(question, image, do_sample=False, max_new_tokens=64)
        results.append(verdict(not set(words).isdisjoint(re.findall(r"\w+", answer.lower())), f"{question} {answer!r}"))
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
