"""`finetune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import InputError
from ..hub.defaults import DEFAULT_MODEL
from . import options

PARTS_HELP = "Any of language, vision, connector and drawing, with commas."
USUAL_PARTS = "language, with drawing for picture answers; all with --full"
USUAL_RATES = "3e-4; short runs 1e-3; --full 2e-5; lower for DPO and GRPO"
USUAL_CACHE = "on a CPU, inside the output"


def finetune(
    data: options.Data,
    output: Annotated[Path, Option(help="A folder for the weights, the processor and the checkpoints.")],
    model: options.Model = DEFAULT_MODEL,
    revision: options.Revision = None,
    task: options.Task = None,
    reward: Annotated[list[str] | None, Option(help=f"Run GRPO with this reward: {options.METRIC_NAMES}")] = None,
    reward_weight: Annotated[list[float] | None, Option(help="One for each --reward.", show_default="1")] = None,
    epochs: Annotated[float | None, Option(show_default="3, or enough for 30 steps")] = None,
    learning_rate: Annotated[float | None, Option(show_default=USUAL_RATES)] = None,
    batch_size: Annotated[int | None, Option(min=1, show_default="4, fewer for long rows")] = None,
    report_to: Annotated[list[str] | None, Option(help="Log to tensorboard, wandb or another of Trainer's.")] = None,
    arguments: Annotated[Path | None, Option(help="A YAML file of TrainingArguments.")] = None,
    parts: Annotated[list[str] | None, Option(help=PARTS_HELP, show_default=USUAL_PARTS)] = None,
    rank: Annotated[int | None, Option(help="Of the LoRA adapter.", show_default="16")] = None,
    full: Annotated[bool, Option("--full", help="Train the weights themselves, not an adapter.")] = False,
    bits: Annotated[int | None, Option(help="Keep the frozen weights in 4 or 8 bits (QLoRA).")] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    longest_edge: options.LongestEdge = None,
    num_frames: options.NumFrames = None,
    fps: options.Fps = None,
    max_length: options.MaxLength = None,
    pack: Annotated[bool | None, Option(help="Lay rows end to end. By default where they differ in length.")] = None,
    held_out: Annotated[int | None, Option(help="Rows.", show_default="a tenth, up to 100")] = None,
    eval_data: Annotated[str | None, Option(help="Evaluate on this data set, and hold nothing out.")] = None,
    eval_split: Annotated[str | None, Option(help="Evaluate on this split, and hold nothing out.")] = None,
    metric: options.Metrics = None,
    max_new_tokens: options.AnswerTokens = None,
    sample_prompt: Annotated[list[str] | None, Option(help="Draw this at each checkpoint. May be repeated.")] = None,
    samples: Annotated[int | None, Option(help="Held-out prompts to draw.", show_default="3")] = None,
    size: options.Size = None,
    guidance: options.Guidance = None,
    image_guidance: options.Guidance = None,
    split: options.Split = None,
    image_root: options.ImageRoot = None,
    column: options.Columns = None,
    point_unit: options.PointUnit = None,
    encoding: options.Encoding = None,
    feature_cache: Annotated[Path | None, Option(help="Keep picture features here.", show_default=USUAL_CACHE)] = None,
    no_feature_cache: Annotated[bool, Option("--no-feature-cache", help="Keep no features on disk.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the last whole checkpoint.")] = False,
    overwrite: options.Overwrite = False,
    tensor_parallel: options.TensorParallel = 1,
    zero: Annotated[int, Option(help="DeepSpeed's ZeRO stage: 2 or 3, or 0 for none.")] = 0,
    quote_rows: Annotated[bool, Option("--quote-rows", help="Let the model card quote the data.")] = False,
    push: options.Push = None,
    private: options.Private = None,
) -> None:
    """Fine-tune a model on your own data, with LoRA unless you pass --full. Preference rows run DPO."""
    keywords = dict(locals())
    from ..training.finetuning import finetune

    if keywords.pop("no_feature_cache"):
        if feature_cache:
            raise InputError("Pass either --feature-cache or --no-feature-cache.")
        keywords["feature_cache"] = False
    keywords |= {f"{name}s": keywords.pop(name) for name in ("reward", "reward_weight", "metric", "sample_prompt")}
    keywords = options.data_keywords(keywords)
    run = finetune(**keywords)
    print(f"Saved to {run.folder}. Use it with --model {run.folder}")
    if run.after:
        print(f"Report: {run.folder / 'evaluation.html'}")
    if run.url:
        print(f"Pushed to {run.url}")
