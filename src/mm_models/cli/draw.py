"""`draw`."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError
from ..hub.defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL
from .options import Bits, Compile, Device, Dtype, Overwrite, TensorParallel, check_image_output

AUTHORS = "the authors'"


def draw(
    output: Annotated[Path, typer.Option(help="The picture or, with --count, the contact sheet.")],
    prompt: Annotated[str | None, typer.Argument(help="What to draw, or how to edit. --like supplies one.")] = None,
    like: Annotated[Path | None, typer.Option(help="Draw this PNG of ours again. Other options override it.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="A picture to edit. May be repeated.")] = None,
    model: Annotated[str | None, typer.Option(show_default="Janus-Pro-1B, or BAGEL with --image")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**62, help="Each further picture takes the next one.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=256, help="Several are saved as OUTPUT-1, OUTPUT-2, ...", show_default="1")
    ] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, or one number for a square.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, show_default=AUTHORS)] = None,
    image_guidance: Annotated[float | None, typer.Option(min=0, show_default=AUTHORS)] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of BAGEL's flow.", show_default=AUTHORS)] = None,
    step_cache: Annotated[
        bool | None, typer.Option(help="Extrapolate most of BAGEL's steps. This approximates.", show_default="off")
    ] = None,
    think: Annotated[bool | None, typer.Option(help="Let BAGEL think first.", show_default="off")] = None,
    vq_decoder: Annotated[str | None, typer.Option(help="For Meta's Chameleon: vqgan.ckpt, or Anole.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
    tensor_parallel: TensorParallel = 1,
) -> None:
    """Draw a picture, or edit one."""
    from ..generation.png_record import DrawingRecord, read_record
    from .drawing_job import DrawingJob, lasting_name, read_sources, recorded_sources, recorded_vq_decoder

    if like:
        earlier = read_record(like)
    elif prompt is None:
        raise InputError('Say what to draw, as in: draw "a pear" --output pear.png. Or pass --like.')
    else:
        default_model = DEFAULT_EDITING_MODEL if image else DEFAULT_DRAWING_MODEL
        earlier = DrawingRecord(default_model, prompt, seed=secrets.randbelow(2**31))

    count = count or earlier.count
    paths = [output.with_stem(f"{output.stem}-{number}") for number in range(1, count + 1)] if count > 1 else [output]
    for path in (output, *paths):
        check_image_output(path, overwrite)

    asked = {
        "guidance_scale": guidance,
        "image_guidance_scale": image_guidance,
        "num_inference_steps": steps,
        "step_cache": step_cache,
        "think": think,
    }
    settings = {**earlier.settings, **read_size(size), **given(asked)}
    for switch in ("step_cache", "think"):
        if settings.get(switch) is False:  # as every family has it
            del settings[switch]
    images, sources = read_sources(image) if image else (recorded_sources(earlier), earlier.sources)
    record = replace(
        earlier,
        model=lasting_name(model) if model else earlier.model,
        settings=settings,
        sources=sources,
        count=count,
        vq_decoder=lasting_name(vq_decoder) if vq_decoder else recorded_vq_decoder(earlier),
        **given({"prompt": prompt, "seed": seed}),
    )
    if dtype or bits is not None:  # together they are the precision, so that --dtype can undo a recorded --bits
        record = replace(record, dtype=dtype, bits=bits)
    if like:
        typer.echo(f"Drawing {record.prompt!r} with {record.model}", err=True)
    job = DrawingJob(record, images)
    job.save(job.run(device, compile, tensor_parallel), paths, sheet_path=output)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def read_size(size: str | None) -> dict[str, Any]:
    if size is None:
        return {}
    sides = [side.strip() for side in size.lower().split("x")]
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise InputError(f"--size must look like 384x384 or 384, not {size!r}.")
    return {"width": int(sides[0]), "height": int(sides[-1])}
