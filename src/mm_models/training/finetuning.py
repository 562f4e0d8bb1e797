"""One fine-tuning run on the stock `Trainer`, from the check of the data to the saved weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from ..data.load import load_conversations
from ..errors import InputError, require_extra
from ..hub.cards import write_card
from ..hub.loading import Checkpoint
from ..parallel.training import deepspeed_config
from ..processing.processor import MultimodalProcessor
from .collator import ConversationCollator
from .evaluation import evaluate_rows
from .features import cache_features
from .output import FEATURES, HARMLESS, PLOT, RunFolder
from .progress import LossBar, loss_curve, marked_example, plot_loss
from .recipe import Recipe, base_arguments, fitted_arguments
from .repeatable import HELD_OUT, Reseed, RunCollator
from .rows import checked_rows, hold_out, sufficient_edge
from .trainable import base_name, trainable_model, weight_settings

Say = Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    """A recipe with every choice made and every row checked. No weight has been read."""

    checkpoint: Checkpoint
    processor: MultimodalProcessor[Any]
    training: Any
    held_out: Any | None
    draws: bool
    summary: dict[str, Any]


def run_finetuning(
    recipe: Recipe, output: Path, resume: bool = False, overwrite: bool = False, say: Say = print
) -> dict[str, Any]:
    """Returns what finetune.json holds: "base_model", "data", "settings" and "results". Every rank calls this."""
    require_extra("train", "Fine-tuning", "datasets", "matplotlib", "peft")
    folder = RunFolder(output)
    for model in (recipe.model, base_name(recipe.model)):
        folder.check(model, resume, overwrite)
    parallel = deepspeed_arguments(recipe, Checkpoint.find(recipe.model).config())
    early = TrainingArguments(str(output), **base_arguments(recipe) | parallel)  # joins the ranks; finds mistakes
    say = say if early.process_index == 0 else lambda _: None
    plan = make_plan(recipe, early, say)
    summary, start = plan.summary, None
    if resume and (earlier := folder.summary()):
        folder.check_same_run(summary)
        if "steps" in earlier["results"]:
            say(f"The run in {output} has already finished.")
            return earlier
        summary["results"], start = earlier["results"], folder.last_whole_checkpoint()
        say(f"Resuming from {start}." if start else "There is no whole checkpoint yet, so the run starts again.")

    trainer = make_trainer(recipe, plan, early, say)
    writes, results = trainer.args.should_save, summary["results"]
    trainer.accelerator.wait_for_everyone()  # each rank has now seen the folder as it was
    if writes:
        folder.remove_broken_checkpoints() if start else folder.clear()
        folder.write_summary(summary)
    trainer.accelerator.wait_for_everyone()
    cache_features(trainer.model, recipe.feature_cache or output / FEATURES)

    def measure(when: str) -> None:
        if plan.held_out is not None and when not in results:
            size, bar = trainer.args.per_device_eval_batch_size, writes and not trainer.args.disable_tqdm
            with trainer.accelerator.autocast():
                measured = evaluate_rows(trainer.model, plan.processor, plan.held_out, size, recipe.max_length, bar)
            results[when] = measured.results()
            say(f"Held-out rows {when} training: {measured}")
        if writes:
            folder.write_summary(summary)

    trainer.add_callback(BeforeTraining(partial(measure, "before")))
    train(trainer, start)
    trainer.save_model()
    if writes:
        plan.processor.save_pretrained(output)
        plot_loss(trainer.state.log_history, output / PLOT)
    measure("after")
    losses = list(loss_curve(trainer.state.log_history, "loss").values())
    results |= {
        "steps": trainer.state.global_step,
        "training_loss": losses[-1] if losses else None,
    }
    trainer.accelerator.wait_for_everyone()
    if writes:
        folder.remove_features()
        write_run_card(output, summary, plan.draws)
        folder.write_summary(summary)
    say(f"Saved to {output}. Use it with --model {output}")
    return summary


def write_run_card(output: Path, summary: dict[str, Any], draws: bool) -> None:
    data, settings = summary["data"], summary["settings"]
    sources = list(dict.fromkeys(filter(None, (data["source"], data["held_out_source"]))))
    arguments = {name: value for name, value in settings["arguments"].items() if not name.startswith(HARMLESS)}
    training = {"rows": data["rows"], "held_out_rows": data["held_out_rows"], **settings, "arguments": arguments}
    write_card(output, summary["base_model"], sources, training, summary["results"], draws)


def make_plan(recipe: Recipe, args: TrainingArguments, say: Say) -> Plan:
    checkpoint = Checkpoint.find(recipe.model)
    processor, skeleton = checkpoint.processor(longest_edge=recipe.longest_edge), checkpoint.skeleton()
    weight_settings(recipe, skeleton, draws=False)  # a misspelt part is refused before the data is read
    sources = [(recipe.data, load_conversations(recipe.data, **recipe.reading))]
    if recipe.eval_data or recipe.eval_split:
        name = recipe.eval_data or recipe.data
        sources.append((name, load_conversations(name, **{**recipe.reading, "split": recipe.eval_split})))
    if recipe.longest_edge is None and (edge := processor.settings.longest_edge):
        processor = processor.changed({"longest_edge": sufficient_edge(edge, *(data for _, data in sources))})
        if processor.settings.longest_edge != edge:
            say(f"No picture needs more, so --longest-edge is {processor.settings.longest_edge} instead of {edge}.")
    checked = [checked_rows(data, name, processor, recipe.max_length) for name, data in sources]
    rows, longest = checked[0], max(checked, key=lambda rows: rows.longest)
    training, held_out = (
        (rows.data, checked[1].data) if checked[1:] else hold_out(rows.data, recipe.held_out, args.seed)
    )
    held_out_rows = 0 if held_out is None else len(held_out)
    say(f"Rows: {len(training)} to train on, {held_out_rows} held out. The longest has {longest.longest} tokens.")
    replicas = args.world_size // recipe.tensor_parallel
    arguments = fitted_arguments(
        recipe, len(training), longest.batch_size, replicas, held_out is not None, skeleton.num_parameters()
    )
    summary = {
        "base_model": base_name(recipe.model),
        "data": {
            "source": recipe.data,
            "rows": len(training),
            "held_out_source": sources[-1][0] if held_out_rows else None,
            "held_out_rows": held_out_rows,
            "fingerprint": rows.fingerprint,
        },
        "settings": {
            **weight_settings(recipe, skeleton, rows.draws),
            "dtype": recipe.dtype,
            "longest_edge": processor.settings.longest_edge,
            "max_length": recipe.max_length,
            "processes": args.world_size,
            "tensor_parallel": recipe.tensor_parallel,
            "zero": recipe.zero,
            "arguments": arguments,
        },
        "results": {},
    }
    return Plan(checkpoint, processor, training, held_out, any(rows.draws for rows in checked), summary)


def deepspeed_arguments(recipe: Recipe, model: Any) -> dict[str, Any]:
    if recipe.tensor_parallel == 1 and not recipe.zero:
        return {}
    return {"deepspeed": deepspeed_config(model, recipe.tensor_parallel, recipe.zero)}


def make_trainer(recipe: Recipe, plan: Plan, early: TrainingArguments, say: Say) -> Trainer:
    settings = plan.summary["settings"]
    set_seed(early.seed)  # for the adapter's first values
    model = trainable_model(recipe, plan.checkpoint, settings["parts"], plan.draws, early.device)
    # Under ZeRO-3, `ds_numel` is the size that a weight had before it was partitioned.
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    args = TrainingArguments(early.output_dir, **settings["arguments"] | deepspeed_arguments(recipe, model))
    collator = RunCollator(plan.processor, recipe.max_length, args.seed)
    held_out = None if plan.held_out is None else plan.held_out.add_column(HELD_OUT, [True] * len(plan.held_out))
    trainer = Trainer(model, args, data_collator=collator, train_dataset=plan.training, eval_dataset=held_out)
    trainer.add_callback(Reseed(collator, args.process_index // trainer.get_tp_size()))
    trainer.add_callback(SaveProcessor(plan.processor))
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(LossBar())

    method = "all weights" if recipe.full else f"LoRA of rank {settings['rank']}"
    parts = ", ".join(settings["parts"] or [recipe.model])
    trainable, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    plan.summary["results"]["trainable_parameters"] = trainable
    say(f"Trainable: {trainable:,} of {total:,} parameters ({trainable / total:.2%}), {method} in {parts}.")
    example = ConversationCollator(plan.processor, recipe.max_length)([plan.training[0]])
    say(f"An example, with its labelled part in [[ ]]:\n  {marked_example(plan.processor.tokenizer, example)}")
    return trainer


def train(trainer: Trainer, start: Path | None) -> None:
    state = json.loads((start / "trainer_state.json").read_bytes()) if start else None
    if state and state["global_step"] >= state["max_steps"]:
        # Only load it. In the middle of an epoch, Trainer would take one more step before it noticed.
        trainer.args.max_steps, trainer.args.num_train_epochs = -1, 0
    trainer.train(resume_from_checkpoint=start and str(start))
    if not all(weight.isfinite().all() for weight in trainer.model.parameters() if weight.requires_grad):
        raise InputError("Training diverged: some weights are no longer finite. Try a lower --learning-rate.")


class BeforeTraining(TrainerCallback):
    """Only now has DeepSpeed put the model on its devices."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.action()


class SaveProcessor(TrainerCallback):
    """Makes each checkpoint usable as a model. Given the processor, `Trainer` would rewrite the model's token ids."""

    def __init__(self, processor: MultimodalProcessor[Any]) -> None:
        self.processor = processor

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            self.processor.save_pretrained(Path(args.output_dir) / f"checkpoint-{state.global_step}")
