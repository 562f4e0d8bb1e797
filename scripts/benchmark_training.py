"""Three epochs of LoRA, with mm_models and with TRL's SFTTrainer on transformers' own SmolVLM.

Both sides get the same pictures, texts, batches and adapted layers, and label only the answers. Each runs in its
own process. TRL's side needs `trl`, and never imports mm_models.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

EPOCHS, RANK = 3, 16
QUESTION, ANSWERS = "Which item is this?", ["A coat.", "A sandal.", "A bag.", "An ankle boot."]
THEIR_TARGETS = r"model\.text_model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"


class EpochClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self.start)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def examples(count: int) -> list[tuple[Image.Image, str]]:
    """Time does not depend on what a picture shows, only on its being different from the others."""
    pictures = np.random.default_rng(0).integers(0, 256, (count, 64, 64, 3), dtype=np.uint8)
    return [(Image.fromarray(pixels), ANSWERS[index % len(ANSWERS)]) for index, pixels in enumerate(pictures)]


def shared_arguments(options: argparse.Namespace, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": options.batch_size,
        "learning_rate": 3e-4,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": options.bf16,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def load(options: argparse.Namespace) -> tuple[Any, Any]:
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(options.model, size={"longest_edge": options.longest_edge})


def our_trainer(options: argparse.Namespace, folder: str) -> Trainer:
    import mm_models

    model, processor = load(options)
    pictures, answers = zip(*examples(options.rows), strict=True)
    table = Dataset.from_dict({"image": list(pictures), "question": [QUESTION] * options.rows, "answer": answers})
    model = get_peft_model(model, mm_models.lora_config(model, "language", r=RANK))
    mm_models.cache_features(model, Path(folder, "features"))  # empty, so the first epoch pays for filling it
    args = TrainingArguments(**shared_arguments(options, folder), remove_unused_columns=False)
    data, collator = mm_models.load_conversations(table), mm_models.ConversationCollator(processor)
    return Trainer(model, args, train_dataset=data, data_collator=collator)


def their_trainer(options: argparse.Namespace, folder: str) -> Trainer:
    from trl import SFTConfig, SFTTrainer

    model, processor = load(options)
    rows = [
        {
            "images": [picture],
            "prompt": [{"role": "user", "content": QUESTION}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for picture, answer in examples(options.rows)
    ]
    # TRL's default recomputes activations, which saves memory and costs time. Ours does not.
    args = SFTConfig(**shared_arguments(options, folder), max_length=None, gradient_checkpointing=options.recompute)
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=THEIR_TARGETS, task_type="CAUSAL_LM")
    return SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=processor, peft_config=lora)


SIDES = {"mm_models": our_trainer, "TRL": their_trainer}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = SIDES[options.side](options, folder), EpochClock()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        loss = trainer.train().training_loss
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": clock.seconds,
        "peak": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident,
        "trainable": trainer.get_num_trainable_parameters(),
        "loss": loss,
    }


def report(results: dict[str, dict[str, Any]]) -> None:
    print("| | Epoch 1 | Epoch 2 | Epoch 3 | Total | Peak memory | Trainable | Mean loss |\n" + "| --- " * 8 + "|")
    for side, result in results.items():
        times = " | ".join(f"{seconds:.1f} s" for seconds in (*result["seconds"], sum(result["seconds"])))
        print(
            f"| {side} | {times} | {result['peak'] / 2**20:,.0f} MiB | {result['trainable']:,} | {result['loss']:.2f} |"
        )
    ours, theirs = results.values()
    print(
        f"\nSpeed-up: {sum(theirs['seconds']) / sum(ours['seconds']):.2f} in all, "
        f"{theirs['seconds'][0] / ours['seconds'][0]:.2f} in the first epoch. "
        f"Memory: {ours['peak'] / theirs['peak']:.2f} of TRL's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM checkpoint")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--longest-edge", type=int, default=512)
    parser.add_argument("--bf16", action="store_true", help="autocast on both sides")
    parser.add_argument("--recompute", action="store_true", help="leave TRL's gradient checkpointing on")
    parser.add_argument("--side", choices=SIDES, help="run this side here, and print its figures as JSON")
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options)))
        return
    results = {}
    for side in SIDES:
        run = subprocess.run([sys.executable, *sys.argv, "--side", side], stdout=subprocess.PIPE, text=True, check=True)
        results[side] = json.loads(run.stdout.splitlines()[-1])
    if len({result["trainable"] for result in results.values()}) > 1:
        sys.exit(f"The two sides adapt different layers: {results}")
    report(results)


if __name__ == "__main__":
    main()
