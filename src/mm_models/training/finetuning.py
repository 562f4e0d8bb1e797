"""`finetune`. This module can be imported without the `train` extra."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.ranks import is_main_rank
from ..data.load import DataSource, load_conversations
from ..errors import require_extra
from ..hub.defaults import DEFAULT_MODEL
from ..hub.loading import ModelSource
from ..hub.push import check_push_options, push_to_hub
from .recipe import Recipe


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` returns. It can stand for its folder, as in `evaluate(data, model=run)`.

    Attributes:
        folder: Holds the adapter or model, its processor, its card and the reports.
        before: The figures of the held-out rows before training, by name. Empty if no rows were held out.
        after: The same after training.
        cut_answers: How many held-out answers reached their limit of tokens, "before" and "after".
        steps: The number of optimizer steps.
        url: The repository's address, if the result was pushed.
        summary: All that `finetune.json` holds.
    """

    folder: Path
    before: dict[str, float | None]
    after: dict[str, float | None]
    cut_answers: dict[str, int]
    steps: int
    url: str | None
    summary: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.folder)


def finetune(
    data: DataSource,
    output: str | os.PathLike[str],
    *,
    model: ModelSource = DEFAULT_MODEL,
    revision: str | None = None,
    rewards: Sequence[str | Callable[..., float]] | None = None,
    reward_weights: Sequence[float] | None = None,
    epochs: float | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    report_to: str | Sequence[str] | None = None,
    arguments: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    parts: Sequence[str] | None = None,
    rank: int | None = None,
    full: bool = False,
    bits: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    longest_edge: int | None = None,
    num_frames: int | None = None,
    fps: float | None = None,
    max_length: int | None = None,
    pack: bool | None = None,
    held_out: int | None = None,
    eval_data: DataSource = None,
    eval_split: str | None = None,
    metrics: Sequence[str | Callable[..., float]] | None = None,
    max_new_tokens: int | None = None,
    sample_prompts: Sequence[str] | None = None,
    samples: int | None = None,
    size: str | None = None,
    guidance: float | None = None,
    image_guidance: float | None = None,
    feature_cache: str | os.PathLike[str] | bool | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensor_parallel: int = 1,
    zero: int = 0,
    quote_rows: bool = False,
    push: str | None = None,
    private: bool | None = None,
    **data_options: Any,
) -> FinetuneResult:
    """Fine-tune a model, with LoRA unless `full` is set. Preference rows run DPO, and `rewards` run GRPO.

    Args:
        data: Whatever `load_conversations` takes: a path, a Hub name, a list of dicts, a DataFrame or a `Dataset`.
        output: A folder for the weights, the checkpoints and the reports.
        model: A Hub name, a folder, an adapter to train further, or a loaded `(model, processor)`, which is copied.
        revision: A branch, tag or commit of a Hub model. A resumed run keeps the commit that it began with.
        rewards: Names of metrics, or functions as `evaluate` takes them. Several are added up. Those that score
            pictures, such as `"judge"`, train drawing.
        reward_weights: One for each of the `rewards`. By default 1.
        epochs: By default 3, or enough for 30 steps.
        learning_rate: By default 3e-4, or 1e-3 below 100 steps, and 2e-5 with `full`. DPO and GRPO take less.
        batch_size: Rows at a time on each device. By default 4, or fewer for long rows, which then accumulate.
        report_to: Where `Trainer` logs its figures, such as `"tensorboard"`.
        arguments: Any `TrainingArguments`, as a dict or a YAML file. The five keywords above win over them.
        parts: Any of "language", "vision", "connector" and "drawing". By default the first, with the last if there
            are picture answers, and all with `full`.
        rank: Of the LoRA adapter. By default 16.
        full: Train the weights themselves, in float32, and save a whole model.
        bits: Keep the frozen weights in 4 or 8 bits (QLoRA).
        dtype: Of the loaded weights. By default bfloat16 on a GPU, and float32 on a CPU.
        device: By default the first GPU, or the CPU.
        longest_edge: Lowers pictures to this many pixels, for speed. It is saved with the result's processor.
        num_frames: As in `load`. It is saved too.
        fps: As in `load`. It is saved too.
        max_length: Cuts longer rows to this many tokens.
        pack: Lay a batch's rows end to end, without padding. By default where they differ in length.
        held_out: How many rows to evaluate on instead of training on them. By default a tenth, up to 100.
        eval_data: Evaluate on this data, and hold nothing out.
        eval_split: Evaluate on this split of `eval_data` or `data`, and hold nothing out.
        metrics: For the held-out rows, as in `evaluate`. By default the rewards, or what suits each row.
        max_new_tokens: Bounds each held-out answer, and each that GRPO samples.
        sample_prompts: Draw these before training and at each checkpoint.
        samples: How many held-out prompts to draw likewise. By default 3, or none with `sample_prompts`.
        size: Of all that the run draws, as `"WIDTHxHEIGHT"` or one number.
        guidance: The `guidance_scale` of all that it draws. By default the authors'.
        image_guidance: Likewise, the `image_guidance_scale`.
        feature_cache: A folder that keeps the frozen towers' features, True for one that lasts as long as the run, or
            False. By default True on a CPU, if pictures recur.
        resume: Go on from the last whole checkpoint in `output`, or begin if there is none.
        overwrite: Replace an earlier run in `output`.
        tensor_parallel: Split the model between this many of a launcher's processes.
        zero: DeepSpeed's ZeRO stage: 2 or 3, or 0 for none.
        quote_rows: Let the model card quote the data: one row, with the model's answer.
        push: Then upload the result to this Hub repository.
        private: A new repository is private unless this is False. Writing to a public one needs False too.
        **data_options: The keywords of `load_conversations`, such as `task`, `split` and `columns`.

    Returns:
        The folder, and the figures before and after.

    Example:
        ```python
        run = mm_models.finetune("train.jsonl", "my-adapter", epochs=3, longest_edge=512)
        print(run.before, run.after)
        ```
    """
    given = dict(locals())
    require_extra("train", "Fine-tuning", "datasets", "filelock", "matplotlib", "peft", "rapidfuzz", "scipy", "trl")
    from .run import run_finetuning

    inspect.signature(load_conversations).bind(data, **data_options)  # refuses a misspelt keyword
    recipe = Recipe.of(given)
    check_push_options(push, private)  # now, not after hours of training
    folder = Path(output).expanduser()
    summary = run_finetuning(recipe, folder, resume, overwrite)
    url = push_to_hub(folder, push, private=private) if push is not None and is_main_rank() else None
    before, after, cut = (summary["results"].get(name, {}) for name in ("before", "after", "cut_answers"))
    return FinetuneResult(folder, before, after, cut, summary["results"]["steps"], url, summary)
