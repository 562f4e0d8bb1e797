"""One fine-tuning run, from the check of the data to the saved weights and their reports."""

import json
import math
import os
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, ProgressCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from ..checkpoints.weight_files import follow_umask
from ..evaluation.drawings import PICTURES_PER_PROMPT, Gallery
from ..evaluation.predictions import Prediction, Predictions, Predictor
from ..evaluation.report import Report
from ..evaluation.scores import Evaluation, is_field
from ..integrations.deepspeed import import_only_when_used, whole_shape
from ..integrations.transformers_trainer import drop_reference_adapter, remove_saved_reference
from ..parallel.training import deepspeed_config
from .arguments import build_arguments, early_arguments
from .callbacks import DrawSamples, FusedLora, LossBar, Reseed, StopOnDivergence, Throughput
from .features import cache_features
from .output import FEATURES, PLOT, REPORT, RunFolder, is_finished
from .plan import Plan, check_same_run, logger, make_plan
from .recipe import Recipe
from .reference import Judges
from .reports import curve, save_plot, write_run_card
from .starting_point import StartingPoint


@import_only_when_used()
def run_finetuning(recipe: Recipe, output: Path, resume: bool, overwrite: bool) -> dict[str, Any]:
    """Returns what finetune.json holds. Every rank calls this."""
    folder = RunFolder(output)
    earlier = folder.summary() if resume else {}
    start = StartingPoint.find(recipe, earlier.get("revisions", {}))
    for checkpoint in (start.checkpoint, start.base):
        folder.check_apart_from(checkpoint.name, recipe.data)
    folder.check(resume, overwrite)
    parallel = deepspeed_arguments(recipe, start.checkpoint.config())
    early = build_arguments(TrainingArguments, output, early_arguments(recipe) | parallel, recipe.device)
    gpus = torch.cuda.device_count() if early.device.type == "cuda" else 0
    if gpus > 1 and early.world_size == 1 and not recipe.device:
        logger.info(f"This run uses one of the {gpus} GPUs. For all, start it with torchrun --nproc-per-node {gpus}.")
    plan = make_plan(start, early, earlier)
    # Mistakes show before any weight is read. ZeRO-3 also partitions weights as they load only while these live.
    early = run_arguments(plan, output, parallel)

    with folder.locked() if early.process_index == 0 else nullcontext():
        folder.check(resume, overwrite)  # another run may have begun while the rows were checked
        if earlier := folder.summary() if resume else {}:
            check_same_run(earlier, plan, folder)
            if is_finished(earlier):
                logger.info(f"The run in {output} has already finished.")
                return earlier
            plan.summary["results"] = earlier["results"]
        TrainingRun(plan, *make_trainer(plan, early), folder).train(resumes=bool(earlier))
    return plan.summary


def deepspeed_arguments(recipe: Recipe, model: nn.Module | PreTrainedConfig) -> dict[str, Any]:
    if recipe.tensor_parallel == 1 and not recipe.zero:
        return {}
    return {"deepspeed": deepspeed_config(model, recipe.tensor_parallel, recipe.zero)}


def run_arguments(plan: Plan, output: Path, parallel: dict[str, Any]) -> TrainingArguments:
    arguments = plan.summary["settings"]["arguments"] | parallel
    return build_arguments(plan.objective.arguments_class(), output, arguments, plan.start.recipe.device)


def make_trainer(plan: Plan, early: TrainingArguments) -> tuple[Trainer, Judges]:
    recipe = plan.start.recipe
    settings = plan.summary["settings"]
    set_seed(early.seed)  # for the adapter's first values
    model = plan.start.trainable_model(settings["parts"], plan.draws, early.device)
    total = sum(math.prod(whole_shape(weight)) for weight in model.parameters())
    trainable = sum(math.prod(whole_shape(weight)) for weight in model.parameters() if weight.requires_grad)
    plan.summary["results"]["trainable_parameters"] = trainable
    method = "all weights" if recipe.full else f"LoRA of rank {settings['rank']}"
    parts = ", ".join(settings["parts"] or [plan.start.checkpoint.name])
    logger.info(f"Trainable: {trainable:,} of {total:,} parameters ({trainable / total:.2%}), {method} in {parts}.")
    logger.info(f"Objective: {plan.objective.title}. {plan.objective.show(plan.training[0])}")
    args = run_arguments(plan, Path(early.output_dir), deepspeed_arguments(recipe, model))
    judges = Judges(model, plan.objective.processor, args.device)
    trainer = plan.objective.trainer(model, args, plan.training, plan.held_out, judges)
    trainer.create_model_card = lambda *_, **__: None  # TRL would overwrite README.md at every checkpoint
    if not plan.start.checkpoint.is_adapter:
        drop_reference_adapter(trainer.model)  # a new adapter's reference is the model without it
    return trainer, judges


class TrainingRun(TrainerCallback):
    """Every rank takes each step, and one writes."""

    def __init__(self, plan: Plan, trainer: Trainer, judges: Judges, folder: RunFolder) -> None:
        self.plan = plan
        self.trainer = trainer
        self.folder = folder
        self.recipe = plan.start.recipe
        self.processor = plan.objective.processor
        self.writes = trainer.args.should_save
        self.results = plan.summary["results"]
        self.throughput = Throughput(trainer.model)
        self.evaluations: dict[str, Evaluation] = {}  # "before" and "after"
        self.before_file = folder.progress / "before.json"  # a resumed run has lost the weights that gave these answers
        batch_size = plan.objective.prediction_batch_size(trainer.args, plan.max_tokens)
        shows_bar = self.writes and not trainer.args.disable_tqdm
        self.predictor = Predictor(
            trainer.model, self.processor, batch_size, self.recipe.max_length, shows_bar, self.recipe.drawing
        )
        self.metrics = self.recipe.chosen_metrics
        self.scorers = judges.scorers(self.metrics.of_pictures if plan.examples else [])

    def train(self, resumes: bool) -> None:
        args = self.trainer.args
        last = self.folder.last_whole_checkpoint() if resumes else None
        self.begin(resumes)
        if last:
            logger.info(f"Resuming from {last}.")
            args.eval_on_start = False
            state = json.loads((last / "trainer_state.json").read_bytes())
            if state["global_step"] >= state["max_steps"]:
                # Only load it. In the middle of an epoch, Trainer would take one more step before it noticed.
                args.max_steps, args.num_train_epochs = -1, 0
        elif resumes:
            logger.info("There is no whole checkpoint yet, so the run starts again.")
        self.trainer.train(resume_from_checkpoint=last and str(last))
        if speed := self.throughput.tokens_per_second:
            logger.info(f"Trained on {speed:,.0f} tokens a second{' in each process' * (args.world_size > 1)}.")
        self.finish()

    def begin(self, resumes: bool) -> None:
        plan = self.plan
        trainer = self.trainer
        trainer.accelerator.wait_for_everyone()  # each rank has now seen the folder as it was
        if self.writes:
            self.folder.begin(plan.summary, resumes)
            for checkpoint in self.folder.checkpoints():  # a kill may have come before this
                self.complete(checkpoint)
        trainer.accelerator.wait_for_everyone()
        cache_features(trainer.model, feature_folder(plan, trainer.args))
        if self.before_file.exists():
            loss, rows = json.loads(self.before_file.read_bytes())
            self.score("before", Predictions(loss, [Prediction(*row) for row in rows]))
        if trainer.args.device.type == "cuda":
            trainer.add_callback(FusedLora(trainer.model))
        if plan.objective.counts_tokens:
            trainer.add_callback(self.throughput)
        trainer.add_callback(Reseed(trainer.args.process_index // trainer.get_tp_size()))
        trainer.add_callback(StopOnDivergence(trainer.model, self.folder))
        trainer.add_callback(self)
        if plan.sample_prompts:
            trainer.add_callback(DrawSamples(plan.sample_prompts, self.predictor, self.folder))
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(LossBar(plan.objective.figure, self.throughput, plan.objective.watched_figure))
        trainer.accelerator.wait_for_everyone()  # all agree on what is left to measure and to draw

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Only now has DeepSpeed put the model on its devices. A resumed run has loaded its checkpoint by then."""
        if self.plan.examples and not self.evaluations and self.trainer.state.global_step == 0:
            predictions = self.measure("before")
            if self.writes:
                self.folder.write_summary(self.plan.summary)
                self.folder.write_json(self.before_file, predictions)

    def on_save(self, *_: object, **__: object) -> None:
        if self.writes:
            self.complete(self.folder.path / f"checkpoint-{self.trainer.state.global_step}")

    def finish(self) -> None:
        """The weights are saved first, so that nothing which fails later can lose them."""
        state = self.trainer.state
        with self.folder.writing_files() if self.writes else nullcontext():
            self.trainer.save_model()
            if self.writes:
                self.complete(self.folder.path)
                save_plot(self.folder.path / PLOT, state.log_history, self.plan.objective, self.results)
        if self.trainer.args.load_best_model_at_end and state.best_model_checkpoint:
            self.results["best_step"] = state.best_global_step
            logger.info(f"The result is the best checkpoint, that of step {state.best_global_step}.")
        if self.plan.examples:
            self.measure("after")
        losses = list(curve(state.log_history, "loss").values())
        self.results |= {"steps": state.global_step, "training_loss": losses[-1] if losses else None}
        self.trainer.accelerator.wait_for_everyone()
        if self.writes:
            self.report()
        self.trainer.accelerator.wait_for_everyone()  # any rank may now read the folder

    def complete(self, saved: Path) -> None:
        """Makes a checkpoint usable as a model. Given the processor, `Trainer` would rewrite the model's token ids."""
        self.processor.save_pretrained(saved)
        if self.plan.objective.has_its_own_loss:
            remove_saved_reference(saved)
        follow_umask(saved)

    def measure(self, when: str) -> Predictions:
        with self.trainer.accelerator.autocast():
            predictions = self.predictor.predict(self.plan.examples, self.recipe.max_new_tokens)
        if self.scorers:
            predictions = self.with_scored_drawings(predictions)
        self.score(when, predictions)
        logger.info(f"Held-out rows {when} training: {self.evaluations[when]}")
        return predictions

    def with_scored_drawings(self, predictions: Predictions) -> Predictions:
        with TemporaryDirectory() as folder:
            gallery = Gallery(self.plan.examples, PICTURES_PER_PROMPT, Path(folder), self.predictor.progress_bar)
            gallery.draw(self.trainer.model, self.processor, self.recipe.drawing)
            for name, scorer in self.scorers.items():
                gallery.score(name, scorer)
            return gallery.added_to(predictions)

    def score(self, when: str, predictions: Predictions) -> None:
        self.evaluations[when] = Evaluation.of(when, predictions, self.plan.examples, self.metrics.of_answers)
        figures = self.evaluations[when].results()
        # The figures of single fields are named by the rows' keys, so only the report has them.
        self.results[when] = {name: value for name, value in figures.items() if not is_field(name)}
        self.results.setdefault("cut_answers", {})[when] = self.evaluations[when].cut_answers

    def report(self) -> None:
        plan = self.plan
        output = self.folder.path
        with self.folder.writing_files():
            if plan.examples:
                source = plan.summary["data"]["held_out_source"]
                Report(source, plan.examples, list(self.evaluations.values())).save(output / REPORT, overwrite=True)
            write_run_card(output, plan, self.evaluations.get("after"))
        if not isinstance(self.recipe.feature_cache, str | os.PathLike):
            self.folder.remove_features()
        self.folder.write_summary(plan.summary)  # last, since it says that the run has finished


def feature_folder(plan: Plan, args: TrainingArguments) -> str | os.PathLike[str] | None:
    """By default only on a CPU, and only if pictures recur. A GPU is likely to compute faster than a disk reads."""
    wanted = plan.start.recipe.feature_cache
    if wanted is None:
        rows_seen = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        repeats = rows_seen > len(plan.training) if args.max_steps > 0 else args.num_train_epochs > 1
        recurs = repeats or args.eval_strategy != "no" or plan.objective.has_its_own_loss
        wanted = args.device.type == "cpu" and recurs and plan.objective.sees_pictures_again
    return Path(args.output_dir) / FEATURES if wanted is True else wanted or None
