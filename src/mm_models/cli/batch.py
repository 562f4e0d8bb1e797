"""`batch`."""

from functools import partial
from itertools import chain, islice
from typing import Annotated, Any

import typer

from ..errors import InputError, require_extra
from ..hub.defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL, DEFAULT_MODEL
from .ask import System, Temperature
from .data_options import Columns, Encoding, ImageRoot, Split, reading_options
from .draw import AUTHORS
from .options import Bits, Compile, Device, Dtype, JsonSchema, LongestEdge, MaxNewTokens, Think

OUTPUT_HELP = "A .jsonl, .csv or .parquet file; just .txt, for a file beside each picture; or a folder to draw into."
ROWS_PREVIEWED = 64  # to choose between the models that draw and edit

drawing_option = partial(typer.Option, rich_help_panel="Drawing")
ray_option = partial(typer.Option, rich_help_panel="Several GPUs or machines")


def batch(
    input: Annotated[str, typer.Argument(help="A folder of pictures, a PDF, a data file, or a text file of prompts.")],
    output: Annotated[str, typer.Option(help=OUTPUT_HELP)],
    prompt: Annotated[
        str | None, typer.Option(help="Asked of each row's pictures.", show_default="the row's, or for a caption")
    ] = None,
    json_schema: JsonSchema = None,
    model: Annotated[str | None, typer.Option(show_default="SmolVLM; to draw, Janus-Pro-1B; to edit, BAGEL")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is there already.")] = False,
    system: System = None,
    think: Think = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="The first row's. Each further row takes the next.")] = 0,
    longest_edge: LongestEdge = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=1024, show_default="8, or 1 drawing")] = None,
    pictures: Annotated[bool, typer.Option("--pictures", help="Take a folder's pictures, not its data files.")] = False,
    split: Split = None,
    image_root: ImageRoot = None,
    column: Columns = None,
    encoding: Encoding = None,
    size: Annotated[str | None, drawing_option(help="WIDTHxHEIGHT, or one number for a square.")] = None,
    guidance: Annotated[float | None, drawing_option(min=0, show_default=AUTHORS)] = None,
    image_guidance: Annotated[float | None, drawing_option(min=0, show_default=AUTHORS)] = None,
    steps: Annotated[int | None, drawing_option(min=1, help="Of BAGEL's flow.", show_default=AUTHORS)] = None,
    step_cache: Annotated[bool, drawing_option("--step-cache", help="Extrapolate most of BAGEL's steps.")] = False,
    vq_decoder: Annotated[str | None, drawing_option(help="For Meta's Chameleon: vqgan.ckpt, or Anole.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
    ray: Annotated[str | None, ray_option(metavar="ADDRESS", help="A running Ray cluster: HOST:PORT, or auto.")] = None,
    workers: Annotated[int | None, ray_option(min=1, show_default="one for each GPU, or else for each machine")] = None,
) -> None:
    """Answer or draw for every picture, page or row. After an interruption, the same command goes on."""
    require_extra("batch", "mm-models batch", "datasets")
    if workers and ray is None:
        raise InputError("--workers is for --ray. One process answers --batch-size rows at a time.")
    if ray is not None and device not in (None, "auto", "cpu"):
        raise InputError("Ray gives each worker its GPU. Leave --device out, or pass cpu.")
    from ..batch.answers import AnswerJob
    from ..batch.drawings import DrawJob
    from ..batch.jobs import Job, Loading, in_this_process
    from ..batch.outputs import Captions, Drawings, output_for
    from ..batch.rows_v1 import rows_of
    from ..batch.run import Run
    from ..data.prompts import read_prompts
    from ..data.sources import home_of
    from ..generation.drawing_request import drawing_settings
    from ..generation.png_record import DrawingRecord
    from ..parallel.ray_data import joined_cluster
    from .answering import answer_options
    from .drawing_job import lasting_name
    from .main import flags_of

    destination = output_for(output, input, overwrite)
    draws = isinstance(destination, Drawings)
    if draws:
        unfit: dict[str, Any] = {"json_schema": json_schema, "system": system, "max_new_tokens": max_new_tokens}
        unfit |= {"temperature": temperature, "longest_edge": longest_edge}
        refuse_any(unfit, f"is for answers, but {output} is a folder to draw into")
    else:
        unfit = {"size": size, "guidance": guidance, "image_guidance": image_guidance, "steps": steps}
        unfit |= {"step_cache": step_cache or None, "vq_decoder": vq_decoder}
        refuse_any(unfit, "is for drawing, which needs a folder as --output")

    reading = reading_options(None, split, image_root, column, None, encoding)
    reading |= {"task": "draw" if draws else None, "only_pictures": pictures or isinstance(destination, Captions)}
    prompts = read_prompts(
        input, prompt, check_pictures=False, ignore=[destination.place], documents=(".pdf",), **reading
    )
    rows = rows_of(prompts, home_of(input), system)
    preview = list(islice(rows, ROWS_PREVIEWED))

    drawing_model = DEFAULT_EDITING_MODEL if any(row.pictures for row in preview) else DEFAULT_DRAWING_MODEL
    loading = Loading(lasting_name(model or (drawing_model if draws else DEFAULT_MODEL)), device, dtype, bits, compile)
    job: Job
    if draws:
        settings = {"guidance_scale": guidance, "image_guidance_scale": image_guidance, "num_inference_steps": steps}
        settings |= {"step_cache": step_cache or None, "think": think or None}
        record = DrawingRecord(
            loading.model,
            "",
            seed,
            drawing_settings(size, **settings),
            dtype=dtype,
            bits=bits,
            vq_decoder=vq_decoder and lasting_name(vq_decoder),
        )
        job = DrawJob(loading, batch_size or 1, record)
    else:
        options = answer_options(max_new_tokens, temperature, json_schema) | {"think": think}
        job = AnswerJob(loading, batch_size or 8, seed, longest_edge, options)
    job.check()

    asked = {
        "input": destination.name_for(input),
        "prompt": prompt,
        "system": system,
        "pictures": pictures,
        "split": split,
        "columns": column,
        "encoding": encoding,
        "image_root": image_root and destination.name_for(str(image_root)),
    }
    run = Run(destination, asked | job.settings(), flags_of("batch"), overwrite)
    if ray is not None:
        with joined_cluster(ray, workers, use_gpus=device != "cpu") as cluster:
            run.perform(chain(preview, rows), partial(cluster.map, job.start, job.rows_per_block))
    else:
        run.perform(chain(preview, rows), partial(in_this_process, job))


def refuse_any(options: dict[str, Any], reason: str) -> None:
    if names := [name for name, value in options.items() if value is not None]:
        raise InputError(f"`{names[0]}` {reason}.")
