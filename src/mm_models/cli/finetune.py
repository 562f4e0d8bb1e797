"""`finetune`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..errors import require_extra
from ..hub.defaults import DEFAULT_MODEL
from .data_options import Columns, Data, Encoding, ImageRoot, MaxLength, PointUnit, Split, Task, reading_options
from .evaluate import METRIC_NAMES, AnswerTokens, Metrics
from .options import Device, Dtype, LongestEdge, Model, Overwrite, Private, Push, TensorParallel

PARTS_HELP = "Any of language, vision, connector and drawing, with commas."
USUAL_PARTS = "language, with drawing for picture answers; all with --full"
USUAL_RATES = "3e-4; short runs 1e-3; --full 2e-5; lower for DPO and GRPO"
USUAL_CACHE = "on a CPU, inside the output"


def finetune(
    data: Data,
    output: Annotated[Path, typer.Option(help="A folder for the weights, the processor and the checkpoints.")],
    model: Model = DEFAULT_MODEL,
    task: Task = None,
    reward: Annotated[list[str] | None, typer.Option(help=f"Run GRPO with this reward: {METRIC_NAMES}")] = None,
    epochs: Annotated[float | None, typer.Option(show_default="3, or enough for 30 steps")] = None,
    learning_rate: Annotated[float | None, typer.Option(show_default=USUAL_RATES)] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="4, fewer for long rows")] = None,
    arguments: Annotated[Path | None, typer.Option(help="A YAML file of TrainingArguments.")] = None,
    parts: Annotated[list[str] | None, typer.Option(help=PARTS_HELP, show_default=USUAL_PARTS)] = None,
    rank: Annotated[int | None, typer.Option(min=1, help="Of the LoRA adapter.", show_default="16")] = None,
    full: Annotated[bool, typer.Option("--full", help="Train the weights themselves, not an adapter.")] = False,
    bits: Annotated[int | None, typer.Option(help="Keep the frozen weights in 4 or 8 bits (QLoRA).")] = None,
    dtype: Dtype = None,
    device: Device = None,
    longest_edge: LongestEdge = None,
    max_length: MaxLength = None,
    pack: Annotated[bool, typer.Option("--pack", help="Lay a batch's rows end to end, without padding.")] = False,
    held_out: Annotated[int | None, typer.Option(min=0, help="Rows.", show_default="a tenth, up to 100")] = None,
    eval_data: Annotated[str | None, typer.Option(help="Evaluate on this data set, and hold nothing out.")] = None,
    eval_split: Annotated[str | None, typer.Option(help="Evaluate on this split, and hold nothing out.")] = None,
    metric: Metrics = None,
    max_new_tokens: AnswerTokens = None,
    sample_prompt: Annotated[
        list[str] | None, typer.Option(help="Draw this at each checkpoint. May be repeated.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=0, help="Held-out prompts to draw.", show_default="3, or 0 with --sample-prompt")
    ] = None,
    split: Split = None,
    image_root: ImageRoot = None,
    column: Columns = None,
    point_unit: PointUnit = None,
    encoding: Encoding = None,
    feature_cache: Annotated[
        Path | None, typer.Option(help="Keep picture features here, also for later runs.", show_default=USUAL_CACHE)
    ] = None,
    no_feature_cache: Annotated[bool, typer.Option("--no-feature-cache", help="Keep no features on disk.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last whole checkpoint.")] = False,
    overwrite: Overwrite = False,
    tensor_parallel: TensorParallel = 1,
    zero: Annotated[int, typer.Option(help="DeepSpeed's ZeRO stage: 2 or 3, or 0 for none.")] = 0,
    push: Push = None,
    private: Private = None,
) -> None:
    """Fine-tune a model on your own data, with LoRA unless you pass --full. Preference rows run DPO."""
    require_extra("train", "Fine-tuning", "datasets", "filelock", "matplotlib", "peft", "rapidfuzz", "scipy")
    from ..core.ranks import is_main_rank
    from ..hub.push import check_push, push_to_hub
    from ..training.argument_files import read_arguments
    from ..training.finetuning import run_finetuning
    from ..training.recipe import Recipe

    flags = {"num_train_epochs": epochs, "learning_rate": learning_rate, "per_device_train_batch_size": batch_size}
    given = read_arguments(arguments) if arguments else {}
    if epochs is not None:
        given.pop("max_steps", None)  # or the file would win
    recipe = Recipe(
        model=model,
        data=data,
        reading=reading_options(task, split, image_root, column, point_unit, encoding),
        eval_data=eval_data,
        eval_split=eval_split,
        held_out=held_out,
        metrics=metric or [],
        rewards=reward or [],
        max_new_tokens=max_new_tokens,
        sample_prompts=sample_prompt or [],
        samples=samples,
        full=full,
        parts=[part.strip() for listed in parts or [] for part in listed.split(",")] or None,
        rank=rank,
        bits=bits,
        dtype=dtype and dtype.value,
        device=None if device == "auto" else device,
        longest_edge=longest_edge,
        max_length=max_length,
        pack=pack,
        feature_cache=feature_cache,
        no_feature_cache=no_feature_cache,
        tensor_parallel=tensor_parallel,
        zero=zero,
        arguments=given | {name: value for name, value in flags.items() if value is not None},
    )
    if push is not None:
        check_push(push, private=private)  # now, not after hours of training
    run_finetuning(recipe, output, resume, overwrite, say=partial(print, flush=True))
    if push is not None and is_main_rank():
        print(f"Pushed to {push_to_hub(output, push, private=private)}")
