"""`draw`."""

from pathlib import Path
from typing import Annotated

import typer

from . import options


def draw(
    output: Annotated[Path, typer.Option(help="The picture or, with --count, the contact sheet.")],
    prompt: Annotated[str | None, typer.Argument(help="What to draw, or how to edit. --like supplies one.")] = None,
    like: Annotated[Path | None, typer.Option(help="Draw this PNG of ours again. Other options override it.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="A picture to edit. May be repeated.")] = None,
    model: Annotated[str | None, typer.Option(show_default="Janus-Pro-1B, or BAGEL with --image")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**62, help="Each further picture takes the next one.")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=256, help="Several are saved as OUTPUT-1, -2, ...")] = None,
    best_of: Annotated[int | None, typer.Option(min=1, max=256, help=options.BEST_OF_HELP)] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, or one number for a square.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, show_default=options.AUTHORS)] = None,
    image_guidance: Annotated[float | None, typer.Option(min=0, show_default=options.AUTHORS)] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of BAGEL's flow.", show_default=options.AUTHORS)] = None,
    step_cache: Annotated[bool | None, typer.Option(help="Extrapolate most of BAGEL's steps. It approximates.")] = None,
    think: Annotated[bool | None, typer.Option(help="Let BAGEL think first.", show_default="off")] = None,
    vq_decoder: options.VqDecoder = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
    tensor_parallel: options.TensorParallel = 1,
) -> None:
    """Draw a picture, or edit one."""
    from ..core.ranks import is_main_rank
    from ..generation.contact_sheet import contact_sheet
    from ..generation.png_record import check_image_output, save_picture
    from ..hub.drawing import draw_recorded, plan_drawing

    settings = {"size": size, "guidance_scale": guidance, "image_guidance_scale": image_guidance}
    settings |= {"num_inference_steps": steps, "step_cache": step_cache, "think": think}
    loading = {"model": model, "revision": revision, "dtype": dtype, "bits": bits, "vq_decoder": vq_decoder}
    request, record = plan_drawing(like, prompt, image, seed, count, best_of, settings, **loading)
    numbered = [output.with_stem(f"{output.stem}-{index + 1}") for index in range(record.count)]
    paths = numbered if record.count > 1 else [output]
    for path in (output, *paths):
        check_image_output(path, overwrite)
    if like:
        typer.echo(f"Drawing {record.prompt!r} with {record.model}", err=True)

    pictures, record = draw_recorded(request, record, device, tensor_parallel)
    if not is_main_rank():
        return
    labels = [f"seed {it.seed}" + ("" if it.score is None else f", score {it.score:.4f}") for it in pictures]
    for picture, path, label in zip(pictures, paths, labels, strict=True):
        if picture.thought is not None:
            typer.echo(picture.thought, err=True)
        save_picture(picture.image, path, record.of_picture(picture.seed))
        print(f"{path} ({label})")
    if record.count > 1:
        save_picture(contact_sheet([picture.image for picture in pictures], labels), output, record)
        print(f"{output} (contact sheet)")
