"""TRL's trainers on text answers."""

import json
import math

import pytest
import torch
import transformers
from datasets import Dataset
from packaging.version import Version
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from mm_models import ConversationCollator, load_conversations, lora_config
from tests.checkpoints import FAMILIES
from tests.sweeps import sweep
from tests.training.helpers import ANSWERS, BLUE, DRAWING_ROWS, RED, TEXT_ROWS, cheap

pytestmark = pytest.mark.slow

# Mllama's image token lies beyond its text head.
EACH_FAMILY = pytest.mark.parametrize("name", sweep(FAMILIES, "mllama"))

ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 2e-3,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "max_length": None,
    "disable_tqdm": True,
    "report_to": "none",
}
PROMPT = [{"role": "user", "content": "What is this?"}]


def answer(text):
    return [{"role": "assistant", "content": text}]


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@EACH_FAMILY
def test_sft_on_completions_starts_from_our_loss_and_lowers_it(name, load, tmp_path):
    model, processor = load(name)
    processor = cheap(processor)
    with torch.no_grad():
        ours = model(**ConversationCollator(processor)(TEXT_ROWS[:2])).loss.item()
    data = Dataset.from_dict(
        {"prompt": [PROMPT] * 2, "completion": list(map(answer, ANSWERS[:2])), "images": [[RED], [BLUE]]}
    )
    args = SFTConfig(str(tmp_path), **ARGUMENTS)
    first, *_, last = losses(
        SFTTrainer(model, args, train_dataset=data, processing_class=processor, peft_config=lora_config(model))
    )
    if name != "smolvlm":  # there TRL also labels the line break that follows the end of the turn
        assert first == pytest.approx(ours, rel=1e-5)
    assert last < first


@EACH_FAMILY
def test_dpo_learns_to_prefer_the_chosen_answers(name, load, tmp_path):
    model, processor = load(name)
    data = Dataset.from_dict(
        {
            "prompt": [PROMPT] * 2,
            "chosen": list(map(answer, ANSWERS[:2])),
            "rejected": [answer("Nothing at all.")] * 2,
            "images": [[RED], [BLUE]],
        }
    )
    args = DPOConfig(str(tmp_path), **ARGUMENTS)
    first, *_, last = losses(
        DPOTrainer(
            model, args=args, train_dataset=data, processing_class=cheap(processor), peft_config=lora_config(model)
        )
    )
    assert first == pytest.approx(math.log(2), abs=1e-4)  # the adapter starts as the reference
    assert last < first - 0.05


def our_rows(folder, rows):
    """As `load_conversations` gives them, with the pictures inside the messages."""
    for index, part in enumerate(p for row in rows for m in row["messages"] for p in m["content"] if "image" in p):
        part["image"].save(folder / f"{index}.png")
    names = (f"{index}.png" for index in range(len(rows)))
    (folder / "rows.json").write_text(json.dumps(rows, default=lambda _: next(names)))
    return load_conversations(folder / "rows.json")


@pytest.mark.parametrize("answers_only", [False, True])
@EACH_FAMILY
def test_sft_on_our_rows_sees_the_pictures(name, load, tmp_path, answers_only):
    if answers_only and Version(transformers.__version__) < Version("5.18"):
        pytest.skip("TRL refuses assistant_only_loss with pictures here")
    model, processor = load(name)
    processor = cheap(processor)
    batch = ConversationCollator(processor)(TEXT_ROWS)
    if not answers_only:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with torch.no_grad():
        hidden = model.base_model(**{key: value for key, value in batch.items() if key != "labels"}).last_hidden_state
        logits, labels = model.get_output_embeddings()(hidden)[:, :-1], batch["labels"][:, 1:]
        ours = torch.nn.functional.cross_entropy(logits.mT, labels.masked_fill(labels >= logits.shape[-1], -100))
    changes = {"max_steps": 1, "per_device_train_batch_size": 3, "assistant_only_loss": answers_only}
    args, data = SFTConfig(str(tmp_path), **ARGUMENTS | changes), our_rows(tmp_path, TEXT_ROWS[::-1])
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=processor, peft_config=lora_config(model))
    assert losses(trainer) == pytest.approx([ours.item()], rel=1e-4)
    if processor.can_draw:
        with pytest.raises(ValueError, match="answer that is a picture"):
            trainer.data_collator([DRAWING_ROWS[0] | {"images": []}])


@EACH_FAMILY
def test_assistant_only_loss_on_text_labels_what_we_do(name, load, tmp_path):
    model, processor = load(name)
    args = SFTConfig(str(tmp_path), **ARGUMENTS, assistant_only_loss=True)
    trainer = SFTTrainer(model, args, train_dataset=our_rows(tmp_path, TEXT_ROWS[2:]), processing_class=processor)
    assert [trainer.train_dataset[0]["labels"]] == ConversationCollator(processor)(TEXT_ROWS[2:])["labels"].tolist()


@pytest.mark.parametrize("images", [[[RED, BLUE], []], [[RED, BLUE], [BLUE]]], ids=["2 and 0", "2 and 1"])
@EACH_FAMILY
def test_grpo_scores_each_row_with_its_own_pictures(name, load, tmp_path, images):
    model, processor = load(name)
    processor = cheap(processor)
    prompts = [[{"role": "user", "content": text}] for text in ("Compare.", "Speak.")]
    data = Dataset.from_dict({"prompt": prompts, "images": images})
    changes = {"max_steps": 1, "num_generations": 2, "gradient_accumulation_steps": 2, "max_completion_length": 3}
    args = GRPOConfig(str(tmp_path), **{k: v for k, v in ARGUMENTS.items() if k != "max_length"} | changes, beta=0.1)
    seen = []

    def record(module, arguments, inputs):
        if inputs.get("use_cache") is not True:
            ids, sizes = inputs["input_ids"], inputs.get("image_sizes")  # a batch may hold no picture at all
            seen.extend(zip(ids, torch.zeros(len(ids), 1, 1) if sizes is None else sizes, strict=True))

    model.base_model.register_forward_pre_hook(record, with_kwargs=True)
    reward = lambda completions, **_: [float(index) for index in range(len(completions))]  # noqa: E731
    trainer = GRPOTrainer(
        model, reward, args, train_dataset=data, processing_class=processor, peft_config=lora_config(model)
    )
    assert math.isfinite(losses(trainer)[0])
    counts = {("Compare." in processor.decode(ids), int((sizes[:, 0] > 0).sum())) for ids, sizes in seen}
    assert counts == {(True, 2), (False, len(images[1]))}


@pytest.mark.parametrize("trainer_class", [SFTTrainer, DPOTrainer])
def test_tools_and_picture_answers_that_trl_would_drop_are_refused(trainer_class, load, tmp_path):
    model, processor = load("janus_pro_hf")
    config, column = (SFTConfig, "completion") if trainer_class is SFTTrainer else (DPOConfig, "chosen")
    row = {"prompt": PROMPT, "images": [RED], column: answer("A pear.")}
    row |= {} if trainer_class is SFTTrainer else {"rejected": answer("No.")}

    def trainer(**columns):
        keywords = {"train_dataset": Dataset.from_list([row | columns]), "processing_class": processor}
        return trainer_class(model, args=config(str(tmp_path), **ARGUMENTS), peft_config=lora_config(model), **keywords)

    with pytest.raises(ValueError, match="answer that is a picture"):
        trainer(tools=None).data_collator([row | {column: answer([{"type": "image", "image": BLUE}])}])
    model, processor = load("janus_pro_hf")
    with pytest.raises(ValueError, match="leave out the `tools`"):
        trainer(tools=[{"name": "weather"}])
