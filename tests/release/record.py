"""Records what a release saves: `PYTHONPATH=its/src python -m tests.release.record NAME` writes NAME.zip here."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig

import mm_models
from tests.checkpoints import FAMILIES, build
from tests.conversations import ENCODE, ONE_PICTURE, WIDE

HERE = Path(__file__).parent
CHANGED_SETTINGS = {"smolvlm": {"longest_edge": 32}, "molmo_o": {"max_crops": 1}}
PRIVATE_ROW = {"image": "photo.png", "question": "Whose passport is this?", "answer": "That of Jane Roe."}


@torch.no_grad()
def last_logits(model, processor):
    return model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits[0, -1].clone()


def save_adapters(work, saved):
    for name in FAMILIES:
        (work / name).mkdir()
        model = AutoModelForCausalLM.from_pretrained(build(name, work / name), dtype=torch.float32)
        processor = AutoProcessor.from_pretrained(work / name, **CHANGED_SETTINGS.get(name, {}))
        processor.save_pretrained(saved / "processors" / name)
        yield f"processors/{name}", last_logits(model, processor)
        torch.manual_seed(0)
        parts = ["language"] if name == "chameleon_anole" else ["language", "connector"]
        adapted = get_peft_model(model, mm_models.lora_config(model, parts, r=1, init_lora_weights=False)).eval()
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(saved / "adapters" / name)
        (saved / "adapters" / name / "README.md").unlink()
        yield f"adapters/{name}", last_logits(adapted, processor)


def save_models(work, saved):
    model = AutoModelForCausalLM.from_pretrained(work / "smolvlm", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter * 8).round() / 8)  # few distinct values, which compress well
    processor = AutoProcessor.from_pretrained(work / "smolvlm", **CHANGED_SETTINGS["smolvlm"])
    mm_models.export(model, processor, saved / "export")
    yield "export", last_logits(model, processor)
    model.save_pretrained(saved / "checkpoint")
    yield "checkpoint", last_logits(model, processor)
    for bits in (4, 8):
        settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
        small = AutoModelForCausalLM.from_pretrained(
            saved / "checkpoint", dtype=torch.float32, quantization_config=settings, device_map="cpu"
        )
        small.save_pretrained(saved / f"{bits}-bit")
        yield f"{bits}-bit", last_logits(small, processor)


def save_card(work, saved):
    """That of a fine-tuning run, which goes with the adapter of SmolVLM."""
    WIDE.save(work / "photo.png")
    (work / "train.jsonl").write_text(f"{json.dumps(PRIVATE_ROW)}\n" * 3)
    options = ["--model", "smolvlm", "--output", "run", "--epochs", "1", "--eval-data", "train.jsonl"]
    subprocess.run([sys.executable, "-m", "mm_models", "finetune", "train.jsonl", *options], cwd=work, check=True)
    shutil.copy(work / "run" / "README.md", saved / "adapters" / "smolvlm")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        work = Path(folder)
        saved = work / "saved"
        save_file(dict([*save_adapters(work, saved), *save_models(work, saved)]), saved / "logits.safetensors")
        save_card(work, saved)
        shutil.make_archive(str(HERE / sys.argv[1]), "zip", saved)
