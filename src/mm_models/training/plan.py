"""A recipe with every choice made and every row checked. No weight has been read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from ..core.causal_lm import MultimodalForCausalLM
from ..data.load import read_data
from ..errors import InputError, cannot_draw
from ..evaluation.examples import Example, Messages, checked_rows
from ..evaluation.judgement import Metric
from ..evaluation.metrics import check_each_applies, named_metrics, needed_answers
from ..generation.answers import MODEL_INPUTS
from ..generation.drawing import DrawingForCausalLM
from ..hub.loading import Checkpoint
from ..processing.messages import user_message
from .aliases import Processor, Say
from .arguments import fitted_arguments
from .objective import Objective
from .preferences import Preferences
from .recipe import Recipe
from .resuming import FORMAT
from .rewards import Rewards
from .rows import hold_out, sufficient_edge
from .trainable import base_name, is_adapter, weight_settings

SAMPLES = 3


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    checkpoint: Checkpoint
    processor: Processor
    objective: Objective
    training: Dataset
    held_out: Dataset | None
    longest: int  # of all rows, in tokens
    metrics: list[Metric]  # for the held-out rows; none lets each row choose
    sample_prompts: list[Messages]
    draws: bool  # whether the drawing weights are needed
    first_fingerprint: str  # of the data, as the first release computed it
    summary: dict[str, Any]  # what finetune.json holds


def make_plan(recipe: Recipe, args: TrainingArguments, say: Say) -> Plan:
    checkpoint = Checkpoint.find(recipe.model)
    processor, skeleton = checkpoint.processor(longest_edge=recipe.longest_edge), checkpoint.skeleton()
    weight_settings(recipe, skeleton, draws=False)  # misspelt parts and metrics are refused before the data is read
    metrics = named_metrics(recipe.metrics or recipe.rewards)

    answers = "optional" if recipe.rewards else needed_answers(metrics)
    names, loaded = [recipe.data], [read_data(recipe.data, answers=answers, say=say, **recipe.reading)]
    if recipe.eval_data or recipe.eval_split:
        names.append(recipe.eval_data or recipe.data)
        loaded.append(read_data(names[1], answers=answers, say=say, **{**recipe.reading, "split": recipe.eval_split}))
    if recipe.longest_edge is None:
        processor = with_sufficient_edge(processor, [data.rows for data in loaded], say)

    kind = Rewards if recipe.rewards else Preferences if "rejected" in loaded[0].rows.column_names else Objective
    objective = kind(recipe, processor)
    checked = [
        checked_rows(data.rows, name, processor, recipe.max_length, objective.check_example)
        for name, data in zip(names, loaded, strict=True)
    ]
    training, held_out = (
        (checked[0].data, checked[1].data) if checked[1:] else hold_out(checked[0].data, recipe.held_out, args.seed)
    )
    examples = [] if held_out is None else [Example.of(row) for row in held_out]
    check_metrics(recipe, metrics, examples)
    longest = max(rows.longest for rows in checked)
    say(f"Rows: {len(training)} to train on, {len(examples)} held out. The longest has {longest} tokens.")

    replicas = args.world_size // recipe.tensor_parallel
    summary = {
        "format": FORMAT,
        "base_model": base_name(recipe.model),
        "adapter": stable_name(recipe.model) if is_adapter(recipe.model) else None,
        "data": {
            "source": recipe.data,
            "rows": len(training),
            "fingerprint": loaded[0].content_fingerprint,
            "held_out_source": names[-1] if examples else None,
            "held_out_rows": len(examples),
            "held_out_fingerprint": loaded[-1].content_fingerprint if examples else None,
        },
        "settings": {
            "objective": objective.name,
            "rewards": [without_folder(name) for name in recipe.rewards],
            "metrics": [without_folder(name) for name in recipe.metrics],
            **weight_settings(recipe, skeleton, checked[0].draws),
            "dtype": recipe.dtype,
            "longest_edge": processor.settings.longest_edge,
            "max_length": recipe.max_length,
            "max_new_tokens": recipe.max_new_tokens,
            "pack": recipe.pack,
            "processes": args.world_size,
            "tensor_parallel": recipe.tensor_parallel,
            "zero": recipe.zero,
            "arguments": fitted_arguments(
                objective, len(training), longest, replicas, bool(examples), skeleton.num_parameters()
            ),
        },
        "results": {},
    }
    prompts = sample_prompts(recipe, examples, processor, skeleton, say)
    return Plan(
        recipe=recipe,
        checkpoint=checkpoint,
        processor=processor,
        objective=objective,
        training=training,
        held_out=held_out,
        longest=longest,
        metrics=metrics,
        sample_prompts=prompts,
        draws=bool(prompts) or any(rows.draws for rows in checked),
        first_fingerprint=loaded[0].fingerprint,
        summary=summary,
    )


def with_sufficient_edge(processor: Processor, data_sets: Sequence[Dataset], say: Say) -> Processor:
    if not (edge := processor.settings.longest_edge) or (enough := sufficient_edge(edge, *data_sets)) == edge:
        return processor
    say(f"No picture needs more, so --longest-edge is {enough} instead of {edge}.")
    return processor.changed({"longest_edge": enough})


def check_metrics(recipe: Recipe, metrics: Sequence[Metric], held_out: Sequence[Example]) -> None:
    if not held_out and (recipe.metrics or (recipe.max_new_tokens and not recipe.rewards)):
        raise InputError("--metric and --max-new-tokens are for held-out rows. Pass --held-out or --eval-data.")
    if recipe.metrics:
        check_each_applies(metrics, held_out, "the held-out set")


def sample_prompts(
    recipe: Recipe, held_out: Sequence[Example], processor: Processor, skeleton: MultimodalForCausalLM, say: Say
) -> list[Messages]:
    """The user's, and the first held-out ones that ask for a picture."""
    count = (0 if recipe.sample_prompts else SAMPLES) if recipe.samples is None else recipe.samples
    drawable = list(islice((example.prompt for example in held_out if example.wants_image and example.prompt), count))
    if recipe.samples and not drawable:
        raise InputError("--samples needs held-out rows with picture answers. Pass --sample-prompt instead.")
    if not (prompts := [[user_message(text)] for text in recipe.sample_prompts] + drawable):
        return []
    if not isinstance(skeleton, DrawingForCausalLM):
        raise cannot_draw(processor.family)
    try:
        skeleton.require_autoencoder(decoding=True)
    except InputError as error:
        if recipe.sample_prompts or recipe.samples:
            raise
        say(f"There will be no samples. {error}")
        return []
    processor.apply_chat_template(prompts, generation_mode="image", **MODEL_INPUTS)  # refuses one that is too long
    return prompts


def stable_name(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def without_folder(metric: str) -> str:
    """A run may move with its files, and a card must not tell where they lie."""
    return Path(metric).name
