"""Rows, and a short way to train on them with the stock Trainer."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from PIL import Image
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from mm_models import ConversationCollator, format_points, lora_config
from mm_models.cli.main import app
from mm_models.cli.reporting import printed_log
from mm_models.evaluation.predictions import Prediction, Predictor
from tests.conformance.seeded import picture
from tests.conversations import assistant, user

# Small, since BAGEL spends a token on every patch.
RED, BLUE = picture("red:40x40"), picture("blue:48x40")
ANSWERS = ["A pear.", "Two figs.", "Plum"]
PROMPTS = [[user(RED, "What is this?")], [user(BLUE, "What is this?")], [user("Name a fruit.")]]
TEXT_ROWS = [{"messages": [*prompt, assistant(answer)]} for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
POINTING_ROW = {"messages": [user(RED, "Point to it"), assistant(format_points([(10, 30)], "it", RED.size))]}
DRAWING_ROWS = [{"messages": [user("a red one"), assistant(RED)]}, {"messages": [user("blue"), assistant(BLUE)]}]
EDITING_ROW = {"messages": [user(RED, "Make it blue."), assistant(BLUE)]}


def rows_for(processor):
    """Every kind of row that this family can learn."""
    return [*TEXT_ROWS, POINTING_ROW, *DRAWING_ROWS * processor.can_draw, *[EDITING_ROW] * processor.can_edit]


def cheap(processor):
    """BAGEL's tiny checkpoint enlarges pictures to 300 tokens."""
    if "vit_limits" not in processor.settings.names():
        return processor
    latent, vit = processor.settings.latent_limits[0], processor.settings.vit_limits[0]
    return processor.changed({"latent_limits": (latent, 4 * latent, latent), "vit_limits": (vit, 4 * vit, vit)})


def with_lora(model, parts=None, seed=0, **options):
    torch.manual_seed(seed)
    return get_peft_model(model, lora_config(model, parts, **options))


def make_trainer(model, processor, rows, folder, collator=None, **arguments):
    defaults = {
        "use_cpu": True,
        "remove_unused_columns": False,
        "per_device_train_batch_size": len(rows),
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    args = TrainingArguments(str(folder), **(defaults | arguments))
    return Trainer(model, args, train_dataset=rows, data_collator=collator or ConversationCollator(processor))


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def changed(model, before):
    return {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}


def gradients(model, batch):
    model.train().zero_grad()
    torch.manual_seed(0)
    model(**batch).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def write_data(folder, questions=3, captions=0):
    """A data file of questions about pictures, and of captions."""
    rows = [{"question": "What is this?", "answer": ANSWERS[index % 3]} for index in range(questions)]
    rows += [{"text": f"picture {index}"} for index in range(captions)]
    for index, row in enumerate(rows):
        row["image"] = f"{index}.png"
        picture(f"row{index}:40x40").save(folder / row["image"])
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "data.jsonl"


def write_rows(file, *rows):
    """A data file in which every row has a picture of 80x40 pixels."""
    picture("rows:80x40").save(file.parent / "picture.png")
    file.write_text("\n".join(json.dumps({"image": "picture.png", **row}) for row in rows))
    return file


def near_copy(data):
    """Rows to hold out: those of a data file, with one pixel of each picture and each text-only prompt changed."""

    def changed(match):
        image = Image.open(data.parent / match[1])
        image.putpixel((0, 0), tuple(level ^ 1 for level in image.getpixel((0, 0))))
        image.save(data.parent / f"near-{match[1]}")
        return f'"near-{match[1]}"'

    data = Path(data)
    lines = [re.sub(r'"([^"]+\.png)"', changed, line) for line in data.read_text().splitlines()]
    lines = [
        line if ".png" in line else re.sub(r'("(?:text|content|prompt)": ")', r"\1So: ", line, count=1)
        for line in lines
    ]
    (copy := data.with_name("near.jsonl")).write_text("\n".join(lines))
    return copy


def answer_with(monkeypatch, answers):
    """Evaluation gets these answers in turn, in place of a random model's noise."""
    remaining = iter(answers)
    monkeypatch.setattr(Predictor, "answers", lambda _, examples, __: [Prediction(next(remaining)) for _ in examples])


@contextmanager
def stopped_after(steps):
    """The run inside is interrupted when it has taken this many steps."""

    def training_step(trainer, *given):
        if trainer.state.global_step == steps:
            raise InterruptedError
        return stock(trainer, *given)

    stock = Trainer.training_step
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Trainer, "training_step", training_step)
        yield


def saved(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def command(*words):
    """Runs `mm-models` in this process."""
    with printed_log({}):
        app(list(map(str, words)), standalone_mode=False)
