"""`draw`."""

import inspect
import secrets
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError
from ..hub.defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL
from .options import Bits, Compile, Device, Dtype, Overwrite, TensorParallel, Think, check_image_output

AUTHORS = "the authors'"


def draw(
    prompt: str,
    output: Annotated[Path, typer.Option(help="The picture or, with --count, the contact sheet.")],
    image: Annotated[list[str] | None, typer.Option(help="A picture to edit. May be repeated.")] = None,
    model: Annotated[str | None, typer.Option(show_default="Janus-Pro-1B, or BAGEL with --image")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**62, help="Each further picture takes the next one.")] = None,
    count: Annotated[int, typer.Option(min=1, max=256, help="Several are saved as OUTPUT-1, OUTPUT-2, ...")] = 1,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, or one number for a square.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, show_default=AUTHORS)] = None,
    image_guidance: Annotated[float | None, typer.Option(min=0, show_default=AUTHORS)] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of BAGEL's flow.", show_default=AUTHORS)] = None,
    think: Think = False,
    vq_decoder: Annotated[str | None, typer.Option(help="For Meta's Chameleon: vqgan.ckpt, or Anole.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
    tensor_parallel: TensorParallel = 1,
) -> None:
    """Draw a picture, or edit one."""
    import torch

    from ..core.ranks import is_main_rank
    from ..generation.answers import MODEL_INPUTS
    from ..generation.contact_sheet import contact_sheet
    from ..hub.loading import Checkpoint
    from ..parallel.commands import sharded_model
    from ..processing.images import read_picture
    from ..processing.messages import user_message

    paths = [output.with_stem(f"{output.stem}-{number}") for number in range(1, count + 1)] if count > 1 else [output]
    for path in (output, *paths):
        check_image_output(path, overwrite)
    message = user_message(prompt, map(read_picture, image or []))
    options = read_size(size) | {"guidance_scale": guidance, "image_guidance_scale": image_guidance}
    options = {name: value for name, value in (options | {"num_inference_steps": steps}).items() if value is not None}

    checkpoint = Checkpoint.find(model or (DEFAULT_EDITING_MODEL if image else DEFAULT_DRAWING_MODEL))
    processor, model_class = checkpoint.processor(), checkpoint.family.model
    inputs = processor.apply_chat_template([message], generation_mode="image", think=think, **MODEL_INPUTS)
    if foreign := options.keys() - inspect.signature(model_class.generate_images).parameters.keys():
        raise InputError(f"{processor.family} has no {min(foreign).replace('_', ' ')} to set.")
    if vq_decoder and not hasattr(model_class, "attach_vq_decoder"):
        raise InputError(f"{processor.family} has its own decoder; --vq-decoder is for Chameleon.")
    skeleton = checkpoint.skeleton()  # shows mistakes before the weights load
    if vq_decoder:
        skeleton.attach_vq_decoder(vq_decoder)
    skeleton.require_autoencoder(decoding=True)
    if size:
        skeleton.check_size(**read_size(size))
    loaded = sharded_model(checkpoint, tensor_parallel, device, dtype, bits, draws=True, compile=compile)
    if vq_decoder:
        loaded.attach_vq_decoder(vq_decoder)

    seed = secrets.randbelow(2**31) if seed is None else seed
    generators = [torch.Generator().manual_seed(seed + index) for index in range(count)]
    options |= {"think": True, "processor": processor} if think else {}
    drawn = loaded.generate_images(
        **inputs, num_images_per_prompt=count, generator=generators, progress_bar=is_main_rank(), **options
    )
    if not is_main_rank():
        return
    for thought in drawn.thoughts or []:
        print(thought, file=sys.stderr)
    for index, (picture, path) in enumerate(zip(drawn.images, paths, strict=True)):
        picture.save(path)
        print(f"{path} (seed {seed + index})")
    if count > 1:
        contact_sheet(drawn.images).save(output)
        print(f"{output} (contact sheet)")


def read_size(size: str | None) -> dict[str, Any]:
    if size is None:
        return {}
    sides = [side.strip() for side in size.lower().split("x")]
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise InputError(f"--size must look like 384x384 or 384, not {size!r}.")
    return {"width": int(sides[0]), "height": int(sides[-1])}
