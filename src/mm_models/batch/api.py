"""`run_batch`: from its keywords to a job, its rows and a run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..data.options import ImageRoots
from ..data.rows import read_prompts
from ..data.sources import home_of
from ..engine.scoring import checked_choices, refuse_beside_choices
from ..errors import InputError
from ..generation.answers import ANSWER_TOKENS
from ..generation.drawing_request import drawing_settings
from ..generation.structured import plain_schema
from ..hub.defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL, DEFAULT_MODEL
from ..hub.loading import Checkpoint, ModelSource
from ..parallel.ray_data import joined_cluster
from ..processing.messages import as_list
from .ledger import open_ledger
from .outputs import Captions, Drawings, output_for
from .rows import rows_of
from .run import BatchResult, Run, model_identity
from .workers import AnswerJob, DrawJob, Worker, in_this_process

ROWS_PREVIEWED = 64  # to choose between the models that draw and edit


def run_batch(
    data: Any,
    output: str | os.PathLike[str],
    *,
    model: ModelSource | None = None,
    revision: str | None = None,
    prompt: str | None = None,
    system: str | None = None,
    json_schema: Any = None,
    choices: Sequence[str] | None = None,
    per: str = "page",
    overwrite: bool = False,
    think: bool = False,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    longest_edge: int | None = None,
    num_frames: int | None = None,
    fps: float | None = None,
    pictures: bool = False,
    split: str | None = None,
    image_root: ImageRoots | None = None,
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    best_of: int | None = None,
    size: str | None = None,
    guidance: float | None = None,
    image_guidance: float | None = None,
    steps: int | None = None,
    step_cache: bool = False,
    vq_decoder: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    bits: int | str | None = None,
    max_batch_size: int | None = None,
    max_num_batched_tokens: int | None = None,
    kv_memory: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
) -> BatchResult:
    """Answer or draw for every picture, page, document or row. After an interruption, the same call resumes.

    Args:
        data: What `load_conversations` takes, a picture or a folder of them, a PDF, or a text file of prompts.
        output: A `.jsonl`, `.csv` or `.parquet` file; `".txt"` for captions beside pictures; a folder to draw into.
        model: A name, a folder or a loaded `(model, processor)`. By default SmolVLM, to draw Janus-Pro, to edit BAGEL.
        revision: The model's branch, tag or commit on the Hub.
        prompt: Asked of each row's pictures, in place of the row's own prompt. The row's options follow it.
        system: A system message for every row.
        json_schema: A schema that every answer follows: a dict, a pydantic class, JSON text or its file. JSON Lines
            and Parquet then hold `answer` as an object, and CSV has a column for each field.
        choices: Answers of which each row gets the likeliest, with its `probability` in a further column.
        per: `"page"` makes a row of each page of a PDF or a TIFF, and `"document"` one row of all, up to 20.
        overwrite: Start again, and replace what is there. An unfinished run with the same settings still resumes.
        think: Let BAGEL think first.
        max_new_tokens: The limit of an answer. A rerun with a higher one redoes the rows that were cut.
        temperature: 0 is greedy. By default the checkpoint decides.
        seed: The first row's. Each further row takes the next, or with `best_of` the next so many.
        longest_edge: The most pixels along a picture's long side, as in `load`.
        num_frames: The most frames of a video, as in `load`.
        fps: The frames for each of its seconds, as in `load`.
        pictures: Take a folder's pictures, even if it holds data files.
        split: The split, or the sheet of a workbook, to read.
        image_root: Where relative picture paths start, as in `load_conversations`.
        columns: Our column names mapped to yours, such as `{"image": "photo"}`.
        encoding: Of text files that are not Unicode, such as `"cp1252"`.
        best_of: Draw so many for each row, and keep the one that the model judges best, with its `seed` and `score`.
        size: Of drawings, as `"WIDTHxHEIGHT"` or one number.
        guidance: The scale of classifier-free guidance.
        image_guidance: The scale of guidance by the picture that is edited.
        steps: Of BAGEL's flow.
        step_cache: Extrapolate most of those steps.
        vq_decoder: For Meta's Chameleon: `vqgan.ckpt`, or Anole.
        device: Where the model runs, as in `load`.
        dtype: The precision of its weights, as in `load`.
        bits: As in `load`.
        max_batch_size: The rows that the engine works on at a time.
        max_num_batched_tokens: The tokens in one step of the engine.
        kv_memory: The bytes of the engine's KV cache.
        ray: A running Ray cluster's `"HOST:PORT"`, or `"auto"`.
        workers: On that cluster. By default one for each GPU, or else for each machine.

    Returns:
        The output's path, and how many rows are new, kept, failed and cut. A row that fails stops no other.

    Example:
        ```python
        result = mm_models.run_batch("photos", "answers.csv", prompt="What is this?")
        ```
    """
    json_schema = plain_schema(json_schema)
    is_judged = best_of not in (None, 1)
    destination = output_for(os.fspath(output), data, json_schema, choices is not None, is_judged)
    draws = isinstance(destination, Drawings)
    captions = isinstance(destination, Captions)
    answering = given(json_schema=json_schema, max_new_tokens=max_new_tokens, temperature=temperature)
    if choices is not None:
        refuse_beside_choices(**answering, think=think)
        answering = {"choices": checked_choices(choices)}
        if draws or captions:
            raise InputError("`choices` needs a table as `output`: a .jsonl, .csv or .parquet file.")
    drawing = given(guidance_scale=guidance, image_guidance_scale=image_guidance, num_inference_steps=steps)
    loading = {"device": device, "dtype": dtype, "bits": bits}
    limits = {
        "max_batch_size": max_batch_size,
        "max_num_batched_tokens": max_num_batched_tokens,
        "kv_memory": kv_memory,
    }
    seeing = given(longest_edge=longest_edge, num_frames=num_frames, fps=fps)
    if draws:
        unfit = given(**answering, system=system, **seeing)
        refuse(unfit, f"is for answers, but {output} is a folder to draw into")
    else:
        unfit = given(size=size, guidance=guidance, image_guidance=image_guidance, steps=steps, step_cache=step_cache)
        unfit |= given(best_of=best_of, vq_decoder=vq_decoder)
        refuse(unfit, "is for drawing, which needs a folder as `output`")
    if not isinstance(model, str | os.PathLike | None):
        refuse(given(**loading, vq_decoder=vq_decoder, ray=ray), "needs a model's name or folder, not a loaded pair")
    if ray is None:
        refuse(given(workers=workers), "is for `ray`. One process answers `max_batch_size` rows at a time")
    elif device not in (None, "auto", "cpu"):
        raise InputError("Ray gives each worker its GPU. Leave `device` out, or pass cpu.")
    if per not in ("page", "document"):
        raise InputError(f"`per` must be page or document, not {per!r}.")
    if not 0 <= seed <= 2**62:
        raise InputError(f"`seed` must be from 0 to 2**62, not {seed}.")

    @cache
    def takes_videos() -> bool:
        if draws or model is None:
            return num_frames is not None
        return Checkpoint.find(model, revision).processor(**seeing).settings.num_frames is not None

    first_root = next(iter(as_list(image_root)), None)  # where paths start
    reading = {"split": split, "image_root": image_root, "columns": columns or None, "encoding": encoding}
    prompts = read_prompts(
        data,
        prompt,
        check_pictures=False,
        task="draw" if draws else None,
        only_pictures=pictures or captions,
        takes_videos=takes_videos,
        ignore=[] if captions else [destination.place],
        **reading,
    )
    rows = rows_of(prompts, home_of(data), system, per)
    preview = list(islice(rows, ROWS_PREVIEWED))
    if model is None:
        drawing_model = DEFAULT_EDITING_MODEL if any(row.pictures for row in preview) else DEFAULT_DRAWING_MODEL
        model = drawing_model if draws else DEFAULT_MODEL
    if isinstance(model, str | os.PathLike):
        model = lasting_name(model)
    vq_decoder = vq_decoder and lasting_name(vq_decoder)

    options = answering | {"think": think}
    if draws:
        options = drawing_settings(size and str(size), **drawing, step_cache=step_cache, think=think)
    settings = {
        "input": destination.name_for(data) if isinstance(data, str | os.PathLike) else "data in memory",
        **reading,
        "image_root": first_root and destination.name_for(first_root),
        **given(prompt=prompt, per=per, system=system, pictures=pictures, seed=seed, **seeing),
        **given(model=model_identity(model), dtype=dtype, bits=bits, vq_decoder=vq_decoder),
        **given(best_of=is_judged and best_of),
        **{name: value for name, value in options.items() if name != "max_new_tokens"},  # that one may be raised
    }
    with ExitStack() as stack:
        ledger = stack.enter_context(open_ledger(destination.ledger))
        run = Run(destination, ledger, overwrite, max_new_tokens or ANSWER_TOKENS)
        checkpoint = run.begin(settings, model, revision)
        job: AnswerJob | DrawJob
        if draws:
            job = DrawJob(checkpoint, loading, limits, seed, options, vq_decoder, best_of)
        else:
            must_be_whole = captions or "json_schema" in options
            job = AnswerJob(checkpoint, loading, limits, seed, options, seeing, must_be_whole)
        job.check()
        work = partial(in_this_process, job)
        if ray is not None:
            cluster = stack.enter_context(joined_cluster(ray, workers, use_gpus=device != "cpu"))
            block_size = job.batches_per_block * (max_batch_size or (64 if cluster.gpus else 8))
            work = partial(cluster.map, partial(Worker, job), block_size)
        return run.perform(chain(preview, rows), Path(first_root or home_of(data)).expanduser(), work)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def refuse(options: dict[str, Any], reason: str) -> None:
    if options:
        raise InputError(f"`{next(iter(options))}` {reason}.")


def lasting_name(name: str | os.PathLike[str]) -> str:
    """From another directory, a relative path would be taken for a Hub name."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else os.fspath(name)
