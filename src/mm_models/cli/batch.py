"""`batch`."""

from functools import partial
from typing import Annotated

import typer

from ..errors import require_extra
from . import options

OUTPUT_HELP = "A .jsonl, .csv or .parquet file; just .txt, for a file beside each picture; or a folder to draw into."

drawing_option = partial(typer.Option, rich_help_panel="Drawing")
engine_option = partial(typer.Option, min=1, show_default="suits the device", rich_help_panel="Engine")
ray_option = partial(typer.Option, rich_help_panel="Several GPUs or machines")


def batch(
    input: Annotated[str, typer.Argument(help="A folder of pictures, a PDF, a data file, or a text file of prompts.")],
    output: Annotated[str, typer.Option(help=OUTPUT_HELP)],
    prompt: Annotated[str | None, typer.Option(help="Asked of each row's pictures.", show_default="the row's")] = None,
    json_schema: options.JsonSchema = None,
    choices: options.Choices = None,
    per: Annotated[str, typer.Option(metavar="page|document", help="What makes a row of a PDF or a TIFF.")] = "page",
    model: Annotated[str | None, typer.Option(show_default="SmolVLM; to draw, Janus-Pro-1B; to edit, BAGEL")] = None,
    revision: options.Revision = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is there already.")] = False,
    system: options.System = None,
    think: options.Think = False,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    seed: Annotated[int, typer.Option(help="The first row's. Each further row takes the next.")] = 0,
    longest_edge: options.LongestEdge = None,
    num_frames: options.NumFrames = None,
    fps: options.Fps = None,
    pictures: Annotated[bool, typer.Option("--pictures", help="Take a folder's pictures, not its data files.")] = False,
    split: options.Split = None,
    image_root: options.ImageRoot = None,
    column: options.Columns = None,
    encoding: options.Encoding = None,
    best_of: Annotated[int | None, drawing_option(min=1, help=options.BEST_OF_HELP)] = None,
    size: Annotated[str | None, drawing_option(help="WIDTHxHEIGHT, or one number for a square.")] = None,
    guidance: Annotated[float | None, drawing_option(min=0, show_default=options.AUTHORS)] = None,
    image_guidance: Annotated[float | None, drawing_option(min=0, show_default=options.AUTHORS)] = None,
    steps: Annotated[int | None, drawing_option(min=1, help="Of BAGEL's flow.", show_default=options.AUTHORS)] = None,
    step_cache: Annotated[bool, drawing_option("--step-cache", help="Extrapolate most of BAGEL's steps.")] = False,
    vq_decoder: Annotated[str | None, drawing_option(help="For Meta's Chameleon: vqgan.ckpt, or Anole.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
    max_batch_size: Annotated[int | None, engine_option("--max-batch-size", "--batch-size", help="Rows.")] = None,
    max_num_batched_tokens: Annotated[int | None, engine_option(help="Tokens in one step.")] = None,
    kv_memory: Annotated[int | None, engine_option(help="Bytes for the KV cache.")] = None,
    ray: Annotated[str | None, ray_option(metavar="ADDRESS", help="A running Ray cluster: HOST:PORT, or auto.")] = None,
    workers: Annotated[int | None, ray_option(min=1, show_default="one for each GPU, or else for each machine")] = None,
) -> None:
    """Answer or draw for every picture, page, document or row. After an interruption, the same command resumes."""
    keywords = options.data_keywords(locals())
    keywords["choices"] = options.listed_choices(choices)
    require_extra("batch", "mm-models batch", "datasets")
    from ..batch.api import run_batch

    result = run_batch(keywords.pop("input"), **keywords)
    counts = {"new": result.new, "kept from before": result.kept, "failed": result.failed}
    print(f"Wrote {result.output}: " + ", ".join(f"{count} {how}" for how, count in counts.items() if count) + ".")
    if result.cut:
        print(f"{result.cut} answer(s) are cut short. Run it again with a higher --max-new-tokens to redo only those.")
    if result.removed:
        print(f"The last {result.removed} row(s) are no longer in the input.")
