"""A recipe with every choice made and every row checked, and whether it continues an earlier run."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from ..core.causal_lm import MultimodalForCausalLM
from ..core.ranks import is_main_rank
from ..data.collator import Processor
from ..data.load import read_data
from ..data.splits import split_rows
from ..errors import InputError, cannot_draw
from ..evaluation.drawings import check_drawing
from ..evaluation.examples import Example, Messages, checked_rows
from ..evaluation.selection import chosen_metric
from ..generation.drawing import DrawingForCausalLM
from ..generation.drawing_request import DrawingRequest
from ..processing.messages import read_conversation, user_message
from ..processing.prompt_format import has_image_answer
from .arguments import fitted_arguments, needs_checkpointing
from .drawing_objectives import DrawingObjective, DrawingPreferences
from .drawing_rewards import DrawingRewards
from .objectives import Objective, Preferences
from .output import SUMMARY, RunFolder, is_finished
from .recipe import Recipe
from .rewards import Rewards
from .starting_point import StartingPoint

SAMPLE_COUNT = 3
FORMAT = 3  # of finetune.json
FORMAT_1_SETTINGS = {"objective": "sft", "pack": False, "rewards": [], "metrics": [], "max_new_tokens": None}
# Arguments that begin like this leave the weights as they are, so a resumed run may change them.
HARMLESS = (
    *("save_", "eval_", "logging_", "report_to", "disable_tqdm", "gradient_checkpointing"),
    *("dataloader_num_workers", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
)
VIDEO_SETTINGS = ("num_frames", "fps")  # recorded only where a model takes video

logger = logging.getLogger("mm_models.training")
logger.addFilter(lambda _: is_main_rank())


@dataclass(frozen=True)
class Plan:
    start: StartingPoint
    objective: Objective
    training: Dataset
    held_out: Dataset | None
    examples: list[Example]  # the held-out rows
    max_tokens: int  # of any row
    sample_prompts: list[Messages]
    draws: bool  # whether the drawing weights are needed
    first_fingerprint: str  # of the data, as format 1 has it
    summary: dict[str, Any]  # what finetune.json holds


def make_plan(start: StartingPoint, args: TrainingArguments, earlier: Mapping[str, Any]) -> Plan:
    """No weight is loaded. `earlier` is the summary of the run that is resumed, or empty."""
    recipe = start.recipe
    given = {name: getattr(recipe, name) for name in ("longest_edge", *VIDEO_SETTINGS)}
    kept = {name: earlier.get("settings", {}).get(name) for name, value in given.items() if value is None}
    processor = start.checkpoint.processor(**given | kept)
    skeleton = start.checkpoint.skeleton()
    start.weight_settings(skeleton, ["language"])  # misspelt parts and metrics are refused before the data is read
    metrics = recipe.chosen_metrics

    options = metrics.reading(recipe.data_options)
    if recipe.rewards:
        options = recipe.chosen_rewards.reading(recipe.data_options) | {"answers": "optional"}
    names = [data_name(recipe.data)]
    loaded = [read_data(recipe.data, **options)]
    if recipe.has_eval_data:
        source = recipe.data if recipe.eval_data is None else recipe.eval_data
        names.append(data_name(source))
        loaded.append(read_data(source, **options | {"split": recipe.eval_split, "evaluating": True}))

    objective = objective_for(recipe, loaded[0].rows, processor, skeleton)
    if isinstance(objective, DrawingObjective):
        objective.check_start(start)
    checked = [
        checked_rows(data.rows, name, processor, recipe.max_length, objective.check_example, options["task"])
        for name, data in zip(names, loaded, strict=True)
    ]
    if checked[0].has_tools and not processor.knows_tools:  # from now on it does
        objective.processor = processor = processor.changed({"auto_tool_choice": True})
    split_by = earlier["data"].get("split_by", "row") if earlier else "picture"
    subjects = [data.subjects if split_by == "picture" else [()] * len(data.rows) for data in loaded]
    trained, scored = split_rows(*subjects, count=recipe.held_out, seed=args.seed)
    training = checked[0].data.select(trained)
    held_out = checked[-1].data.select(scored) if scored else None
    examples = [] if held_out is None else [Example.of(row) for row in held_out]
    if not examples and (recipe.metrics or (recipe.max_new_tokens and not recipe.rewards)):
        raise InputError("`metrics` and `max_new_tokens` are for held-out rows. Pass `held_out` or `eval_data`.")
    if recipe.metrics:
        metrics.check_each_applies(examples, "the held-out set")
        for example in examples:
            metrics.check_row(example, processor)
    max_tokens = max(rows.max_tokens for rows in checked)
    logger.info(f"Rows: {len(training)} to train on, {len(examples)} held out. The longest has {max_tokens} tokens.")

    replicas = args.world_size // recipe.tensor_parallel
    if recipe.pack is None and earlier:
        objective.packs = earlier["settings"].get("pack", False)
    elif recipe.pack is None:
        objective.packs = objective.gains_by_packing(checked[0], replicas)
    checkpoints = needs_checkpointing(objective, skeleton, max_tokens, args.device)
    summary = {
        "format": FORMAT,
        **start.summary(),
        "data": {
            "source": names[0],
            "rows": len(training),
            "fingerprint": loaded[0].content_fingerprint,
            "held_out_source": names[-1] if examples else None,
            "held_out_rows": len(examples),
            "held_out_fingerprint": loaded[-1].content_fingerprint if examples else None,
            "split_by": split_by,
        },
        "settings": {
            "objective": objective.name,
            "rewards": list(map(metric_name, recipe.rewards)),
            "metrics": list(map(metric_name, recipe.metrics)),
            **start.weight_settings(skeleton, objective.usual_parts(skeleton, checked[0].draws)),
            **({"drawing": dict(recipe.drawing)} if recipe.drawing else {}),
            **{name: getattr(recipe, name) for name in ("dtype", "max_length", "max_new_tokens")},
            "pack": objective.packs,
            "longest_edge": processor.settings.longest_edge,
            **{name: value for name in VIDEO_SETTINGS if (value := getattr(processor.settings, name))},
            "processes": args.world_size,
            "tensor_parallel": recipe.tensor_parallel,
            "zero": recipe.zero,
            "arguments": fitted_arguments(objective, len(training), max_tokens, replicas, bool(examples), checkpoints),
        },
        "results": {},
    }
    trains_drawing = isinstance(objective, DrawingObjective)  # it has samples even if nothing is held out
    prompts = sample_prompts(
        recipe, examples or map(Example.of, training if trains_drawing else ()), processor, skeleton
    )
    if recipe.drawing and not (prompts or metrics.of_pictures or recipe.chosen_rewards.of_pictures):
        raise InputError("`size`, `guidance` and `image_guidance` are for drawings, and this run draws none.")
    if recipe.drawing or metrics.of_pictures:
        check_drawing(skeleton, processor, recipe.drawing, examples if metrics.of_pictures else ())
    draws = bool(prompts) or any(rows.draws for rows in checked)
    fingerprint = loaded[0].fingerprint
    return Plan(start, objective, training, held_out, examples, max_tokens, prompts, draws, fingerprint, summary)


def objective_for(recipe: Recipe, rows: Dataset, processor: Processor, skeleton: MultimodalForCausalLM) -> Objective:
    if recipe.chosen_rewards.of_pictures:
        return DrawingRewards(recipe, processor, skeleton)
    if recipe.rewards:
        return Rewards(recipe, processor)
    if "rejected" not in rows.column_names:
        return Objective(recipe, processor)
    if has_image_answer(read_conversation(rows[0]["rejected"])):
        return DrawingPreferences(recipe, processor, skeleton)
    return Preferences(recipe, processor)


def sample_prompts(
    recipe: Recipe, held_out: Iterable[Example], processor: Processor, skeleton: MultimodalForCausalLM
) -> list[Messages]:
    """The user's, and the first held-out ones that ask for a picture."""
    count = (0 if recipe.sample_prompts else SAMPLE_COUNT) if recipe.samples is None else recipe.samples
    drawable = list(islice((example.prompt for example in held_out if example.wants_image and example.prompt), count))
    if recipe.samples and not drawable:
        raise InputError("`samples` needs held-out rows with picture answers. Pass `sample_prompts` instead.")
    if not (prompts := [[user_message(text)] for text in recipe.sample_prompts] + drawable):
        return []
    if not isinstance(skeleton, DrawingForCausalLM):
        raise cannot_draw(processor.family)
    try:
        skeleton.require_autoencoder(decoding=True)
    except InputError as error:
        if recipe.sample_prompts or recipe.samples:
            raise
        logger.warning(f"There will be no samples. {error}")
        return []
    for prompt in prompts:
        DrawingRequest(prompt, settings=recipe.drawing).check(skeleton, processor)
    return prompts


def data_name(data: object) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "data in memory"


def metric_name(metric: Any) -> str:
    """Without its folder: a run may move with its files, and a card must not tell where they lie."""
    is_function = isinstance(metric, str) and ".py:" in metric  # whose file need not run again
    return Path(metric).name if is_function or str(metric).startswith("points:") else chosen_metric(metric).name


def check_same_run(earlier: Mapping[str, Any], plan: Plan, folder: RunFolder) -> None:
    """`earlier` is a summary of any format. Format 1 has no number."""
    now = json.loads(json.dumps(plan.summary, default=str))
    then, present = deciding(earlier), deciding(now)
    if earlier.get("format", 1) > FORMAT:
        raise InputError(f"The run in {folder.path} was made by a newer mm_models. Upgrade to resume it.")
    if "revisions" not in earlier:
        del then["the model's revisions"], present["the model's revisions"]
        check_not_newer(plan.start, folder)
    if "format" not in earlier:
        then = FORMAT_1_SETTINGS | then
        present["the data's fingerprint"] = plan.first_fingerprint
        for values, summary in ((then, earlier), (present, now)):
            # It recorded neither of these. Of the held-out rows it knew only the name.
            del values["the starting adapter"], values["the held-out rows' fingerprint"]
            values["held-out rows from"] = Path(summary["data"]["held_out_source"] or "").resolve().name
    for name in then | present:
        if then.get(name) != present.get(name) and not name.startswith(HARMLESS):
            raise InputError(
                f"The run in {folder.path} had {name} {then.get(name)!r}, not {present.get(name)!r}. Resume it with "
                "the same data and options, or choose another `output`."
            )


def deciding(summary: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the weights and the results. The data counts by its content, not by where it lies."""
    settings, data = dict(summary["settings"]), summary["data"]
    arguments = settings.pop("arguments")
    return {
        "base_model": summary["base_model"],
        "the starting adapter": summary.get("adapter"),
        "the model's revisions": summary.get("revisions"),
        **settings,
        "the data's rows": data["rows"],
        "the data's held_out_rows": data["held_out_rows"],
        "the data's fingerprint": data["fingerprint"],
        "the held-out rows' fingerprint": data.get("held_out_fingerprint"),
        **arguments,
    }


def check_not_newer(start: StartingPoint, folder: RunFolder) -> None:
    """Formats 1 and 2 name no commit. Their runs took the Hub's newest, so it cannot be one that was fetched later."""
    if start.recipe.revision or is_finished(folder.summary()):
        return
    begun = (folder.path / SUMMARY).stat().st_mtime
    for checkpoint in (start.checkpoint, start.base):
        file = "adapter_config.json" if checkpoint.is_adapter else "config.json"
        if checkpoint.commit and checkpoint.source.required_path(file).lstat().st_mtime > begun:
            raise InputError(
                f"{checkpoint.name} may have changed since the run in {folder.path} began. Pass the commit that it "
                "began with as `revision`, or 'main' if there has been no other."
            )
