"""One fine-tuning run, from the check of the data to the saved weights and their reports."""

import json
import math
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, ProgressCallback, Trainer, TrainingArguments, set_seed

from ..checkpoints.weight_files import follow_umask
from ..evaluation.predictions import Predictor
from ..evaluation.scores import Evaluation
from ..evaluation.sheet import write_reports
from ..hub.loading import Checkpoint
from ..hub.registration import register
from ..integrations.deepspeed import whole_shape
from ..parallel.training import deepspeed_config
from .aliases import Say
from .arguments import build_arguments, early_arguments
from .callbacks import AfterSaving, BeforeTraining, StopOnDivergence
from .features import cache_features
from .measuring import HeldOut
from .output import FEATURES, PLOT, SHEET, RunFolder, is_finished
from .plan import Plan, make_plan
from .progress import LossBar, curve, plot_curves
from .recipe import Recipe
from .repeatable import Reseed
from .resuming import check_same_run
from .run_card import write_run_card
from .samples import DrawSamples
from .trainable import base_name, trainable_model


def run_finetuning(
    recipe: Recipe, output: Path, resume: bool = False, overwrite: bool = False, say: Say = print
) -> dict[str, Any]:
    """Returns what finetune.json holds. Every rank calls this."""
    register()  # the command starts without it, but the trainers need its patches and its Auto classes
    folder = RunFolder(output)
    for model in (recipe.model, base_name(recipe.model)):
        folder.check_apart_from(model, recipe.data)
    folder.check(resume, overwrite)
    parallel = deepspeed_arguments(recipe, Checkpoint.find(recipe.model).config())
    early = build_arguments(TrainingArguments, output, early_arguments(recipe) | parallel, recipe.device)
    say = say if early.process_index == 0 else lambda _: None
    if early.device.type == "cuda" and early.world_size == 1 and not recipe.device and torch.cuda.device_count() > 1:
        say(launcher_advice(torch.cuda.device_count()))
    plan = make_plan(recipe, early, say)
    # Mistakes show before any weight is read. ZeRO-3 also partitions weights as they load only while these live.
    early = run_arguments(plan, output, parallel)

    with folder.locked() if early.process_index == 0 else nullcontext():
        folder.check(resume, overwrite)  # another run may have begun while the rows were checked
        earlier, start = folder.summary() if resume else {}, None
        if earlier:
            check_same_run(earlier, plan.summary, plan.first_fingerprint, output)
            if is_finished(earlier):
                say(f"The run in {output} has already finished.")
                return earlier
            plan.summary["results"], start = earlier["results"], folder.last_whole_checkpoint()
            say(f"Resuming from {start}." if start else "There is no whole checkpoint yet, so the run starts again.")
        run = Run(plan, make_trainer(plan, early, say), folder, say)
        run.begin(resumes=bool(earlier))
        run.train(start)
        run.finish()
    say(f"Saved to {output}. Use it with --model {output}")
    return plan.summary


def launcher_advice(gpus: int) -> str:
    command = shlex.join(["torchrun", "--nproc-per-node", str(gpus), "-m", "mm_models", *sys.argv[1:]])
    return f"This run uses one of the {gpus} GPUs. To use them all:\n  {command}"


def deepspeed_arguments(recipe: Recipe, model: nn.Module | PreTrainedConfig) -> dict[str, Any]:
    if recipe.tensor_parallel == 1 and not recipe.zero:
        return {}
    return {"deepspeed": deepspeed_config(model, recipe.tensor_parallel, recipe.zero)}


def run_arguments(plan: Plan, output: Path, parallel: dict[str, Any]) -> TrainingArguments:
    arguments = plan.summary["settings"]["arguments"] | parallel
    return build_arguments(plan.objective.arguments_class(), output, arguments, plan.recipe.device)


def make_trainer(plan: Plan, early: TrainingArguments, say: Say) -> Trainer:
    recipe, settings = plan.recipe, plan.summary["settings"]
    set_seed(early.seed)  # for the adapter's first values
    model = trainable_model(recipe, plan.checkpoint, settings["parts"], plan.draws, early.device)
    sizes = [(math.prod(whole_shape(weight)), weight.requires_grad) for weight in model.parameters()]
    trainable, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    plan.summary["results"]["trainable_parameters"] = trainable
    method = "all weights" if recipe.full else f"LoRA of rank {settings['rank']}"
    parts = ", ".join(settings["parts"] or [recipe.model])
    say(f"Trainable: {trainable:,} of {total:,} parameters ({trainable / total:.2%}), {method} in {parts}.")
    say(f"Objective: {plan.objective.title}. {plan.objective.show(plan.training[0])}")
    args = run_arguments(plan, Path(early.output_dir), deepspeed_arguments(recipe, model))
    return plan.objective.trainer(model, args, plan.training, plan.held_out)


class Run:
    """Every rank takes each step, and one writes."""

    def __init__(self, plan: Plan, trainer: Trainer, folder: RunFolder, say: Say) -> None:
        self.plan, self.trainer, self.folder, self.say = plan, trainer, folder, say
        self.writes, self.results = trainer.args.should_save, plan.summary["results"]
        batch_size = plan.objective.prediction_batch_size(trainer.args, plan.longest)
        shows_bar = self.writes and not trainer.args.disable_tqdm
        self.predictor = Predictor(trainer.model, plan.processor, batch_size, plan.recipe.max_length, shows_bar)
        self.held_out = HeldOut(plan, self.predictor, folder)
        self.before: Evaluation | None = None

    def begin(self, resumes: bool) -> None:
        plan, trainer = self.plan, self.trainer
        trainer.accelerator.wait_for_everyone()  # each rank has now seen the folder as it was
        if self.writes:
            self.folder.begin(plan.summary, resumes)
            for checkpoint in self.folder.checkpoints():  # a kill may have come before this
                self.complete(checkpoint)
        trainer.accelerator.wait_for_everyone()
        cache_features(trainer.model, feature_folder(plan, trainer.args))
        self.before = self.held_out.kept("before")
        trainer.add_callback(Reseed(trainer.args.process_index // trainer.get_tp_size()))
        trainer.add_callback(StopOnDivergence(trainer.model, self.folder))
        trainer.add_callback(BeforeTraining(self.measure_before))
        trainer.add_callback(AfterSaving(self.complete))
        if plan.sample_prompts:
            trainer.add_callback(DrawSamples(plan.sample_prompts, self.predictor, self.folder))
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(LossBar(plan.objective.figure))
        trainer.accelerator.wait_for_everyone()  # all agree on what is left to measure and to draw

    def train(self, start: Path | None) -> None:
        args = self.trainer.args
        if start:
            args.eval_on_start = False
            state = json.loads((start / "trainer_state.json").read_bytes())
            if state["global_step"] >= state["max_steps"]:
                # Only load it. In the middle of an epoch, Trainer would take one more step before it noticed.
                args.max_steps, args.num_train_epochs = -1, 0
        self.trainer.train(resume_from_checkpoint=start and str(start))

    def finish(self) -> None:
        """The weights are saved first, so that nothing which fails later can lose them."""
        plan, state, output = self.plan, self.trainer.state, self.folder.path
        with self.folder.writing_files() if self.writes else nullcontext():
            self.trainer.save_model()
            if self.writes:
                self.complete(output)
                before = plan.objective.figure_before(self.results.get("before", {}))
                plot_curves(state.log_history, plan.objective.figure, before, output / PLOT)
        if self.trainer.args.load_best_model_at_end and state.best_model_checkpoint:
            self.results["best_step"] = state.best_global_step
            self.say(f"The result is the best checkpoint, that of step {state.best_global_step}.")
        after = self.measure("after")
        losses = list(curve(state.log_history, "loss").values())
        self.results |= {"steps": state.global_step, "training_loss": losses[-1] if losses else None}
        self.trainer.accelerator.wait_for_everyone()
        if self.writes:
            self.report(after)

    def complete(self, saved: Path) -> None:
        """Makes a checkpoint usable as a model. Given the processor, `Trainer` would rewrite the model's token ids."""
        self.plan.processor.save_pretrained(saved)
        self.plan.objective.tidy(saved)
        follow_umask(saved)

    def measure(self, when: str) -> Evaluation | None:
        if self.plan.held_out is None:
            return None
        with self.trainer.accelerator.autocast():
            evaluation = self.held_out.measure(when)
        self.results[when] = evaluation.results()
        self.say(f"Held-out rows {when} training: {evaluation}")
        return evaluation

    def measure_before(self) -> None:
        self.before = self.before or self.measure("before")
        if self.before and self.writes:
            self.folder.write_summary(self.plan.summary)
            self.held_out.keep(self.before)

    def report(self, after: Evaluation | None) -> None:
        plan, output = self.plan, self.folder.path
        with self.folder.writing_files():
            if after:
                evaluations = [self.before, after] if self.before else [after]
                write_reports(
                    output / SHEET, plan.summary["data"]["held_out_source"], self.held_out.examples, evaluations
                )
                self.say(f"Sheet: {output / SHEET}")
            write_run_card(output, plan, self.held_out.examples, after)
        if plan.recipe.feature_cache is None:
            self.folder.remove_features()
        self.folder.write_summary(plan.summary)  # last, since it says that the run has finished


def feature_folder(plan: Plan, args: TrainingArguments) -> Path | None:
    """By default only on a CPU, and only if pictures recur. A GPU is likely to compute faster than a disk reads."""
    recipe = plan.recipe
    if recipe.feature_cache or recipe.no_feature_cache:
        return recipe.feature_cache
    rows_seen = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    repeats = rows_seen > len(plan.training) if args.max_steps > 0 else args.num_train_epochs > 1
    recurs = repeats or args.eval_strategy != "no" or plan.objective.rereads_rows
    return Path(args.output_dir) / FEATURES if args.device.type == "cpu" and recurs else None
