"""The choices that a run makes, and what it accepts in a YAML file."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Trainer, TrainingArguments

from mm_models import MMMolmoConfig, MMMolmoForCausalLM
from mm_models.integrations.transformers_trainer import use_one_device
from mm_models.training.arguments import base_arguments, build_arguments, fitted_arguments, needs_checkpointing
from mm_models.training.objectives import Objective
from mm_models.training.recipe import Recipe, read_arguments


def read(tmp_path, text):
    (tmp_path / "a.yaml").write_bytes(text.encode())
    return read_arguments(tmp_path / "a.yaml", {})


def test_yaml_reads_as_it_was_meant(tmp_path):
    text = "\ufefflearning_rate: 1e-4\r\neval_strategy: no\r\nbf16: false\r\nmax_steps: 1e3\r\nrun_name:\r\n"
    arguments = read(tmp_path, text)
    assert arguments == {"learning_rate": 1e-4, "eval_strategy": "no", "bf16": False, "max_steps": 1000}
    assert isinstance(arguments["max_steps"], int)
    assert read(tmp_path, "# nothing") == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte: 1", "Did you mean learning_rate"),
        ("learning_rate: fast", "must be a number"),
        ("bf16: 'false'", "true or false"),
        ("output_dir: there", "pass `output`"),
        ("label_smoothing_factor: 0.1", "logits"),
        ("- learning_rate", "lines such as"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_bad_yaml_file_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@given(st.integers(1, 10**6), st.sampled_from([1, 2, 4]), st.integers(1, 8))
def test_a_default_run_has_at_least_thirty_steps_of_four_rows_a_process(rows, batch, processes):
    chosen = fitted_arguments(
        Objective(Recipe(model="m", data="d"), None), rows, 2048 // batch, processes, False, False
    )
    assert chosen["per_device_train_batch_size"] == batch
    assert chosen["per_device_train_batch_size"] * chosen["gradient_accumulation_steps"] == 4
    assert chosen["num_train_epochs"] >= 3 and chosen["num_train_epochs"] * -(-rows // (4 * processes)) >= 30
    assert 1 <= chosen["logging_steps"] <= chosen["save_steps"] <= 500


@pytest.mark.parametrize(
    ("given", "evaluates", "message"),
    [
        ({"load_best_model_at_end": True}, False, "no rows are held out"),
        ({"save_strategy": "best", "eval_strategy": "no"}, True, "may be 'no'"),
        ({"metric_for_best_model": "accuracy"}, True, "must be one of loss"),
        ({"beta": 0.1}, True, "supervised fine-tuning, which has no argument beta"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(given, evaluates, message):
    with pytest.raises(ValueError, match=message):
        fitted_arguments(Objective(Recipe(model="m", data="d", arguments=given), None), 10, 10, 1, evaluates, False)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("wanted", [True, False])
def test_checkpointing_is_passed_by_the_name_that_this_release_prefers(wanted, tmp_path):
    arguments = {"gradient_checkpointing": wanted, "use_cpu": True}
    assert build_arguments(TrainingArguments, tmp_path, arguments, None).gradient_checkpointing is wanted


def test_a_gpu_gets_workers_and_a_cpu_none(monkeypatch):
    for module in (torch.cuda, torch.accelerator):
        monkeypatch.setattr(module, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert base_arguments(Recipe(model="m", data="d"))["dataloader_num_workers"] >= 1
    on_cpu = base_arguments(Recipe(model="m", data="d", device="cpu"))
    assert on_cpu["use_cpu"] and not on_cpu.keys() & {"dataloader_num_workers", "bf16"}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it counts pretended GPUs")
def test_without_a_launcher_several_gpus_do_not_multiply_the_batch(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    arguments = {"per_device_train_batch_size": 2}
    assert TrainingArguments(str(tmp_path), **arguments).train_batch_size == 6
    args = build_arguments(TrainingArguments, tmp_path, arguments, None)
    assert (args.n_gpu, args.train_batch_size) == (1, 2)


def test_the_trainer_and_its_accelerator_take_the_chosen_device(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    args, other = TrainingArguments(str(tmp_path), use_cpu=True), torch.device("meta")
    use_one_device(args, other)
    trainer = Trainer(torch.nn.Linear(1, 1), args)
    assert trainer.args.device == trainer.accelerator.device == trainer.model.weight.device == other
    TrainingArguments(str(tmp_path), use_cpu=True)  # resets accelerate's state, which the whole process shares


@pytest.mark.parametrize(
    ("free", "keywords", "wanted"), [(80, {}, False), (48, {}, True), (80, {"full": True}, True), (None, {}, True)]
)
def test_a_large_model_is_spared_checkpointing_only_with_ample_memory(monkeypatch, free, keywords, wanted):
    decoder = {"hidden_size": 3584, "intermediate_size": 37888, "num_hidden_layers": 28, "embedding_size": 152064}
    skeleton = MMMolmoForCausalLM.skeleton(MMMolmoConfig(**decoder, num_attention_heads=28, num_key_value_heads=4))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * 10**9, 0))
    objective = Objective(Recipe(model="m", data="d", **keywords), None)
    assert needs_checkpointing(objective, skeleton, 1024, torch.device("cuda" if free else "cpu")) == wanted
