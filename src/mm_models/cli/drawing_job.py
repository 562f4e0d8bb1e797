"""What `draw` does once its options are a record: find what the record names, draw it, and save it."""

import inspect
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image

from ..core.ranks import is_main_rank
from ..errors import InputError
from ..generation.answers import MODEL_INPUTS
from ..generation.contact_sheet import contact_sheet
from ..generation.drawing import DrawingOutput
from ..generation.png_record import DrawingRecord, SourceImage, save_png
from ..hub.loading import Checkpoint
from ..parallel.sharding import sharded_model
from ..processing.images import read_picture
from ..processing.messages import user_message
from .options import Precision


@dataclass(frozen=True)
class DrawingJob:
    record: DrawingRecord
    images: Sequence[Image.Image]  # the record's sources

    @property
    def seeds(self) -> range:
        return range(self.record.seed, self.record.seed + self.record.count)

    def run(self, device: str | None, compile: bool, tensor_parallel: int) -> DrawingOutput:
        record, think = self.record, self.record.settings.get("think", False)
        checkpoint = Checkpoint.find(record.model)
        processor = checkpoint.processor()
        # The images of one prompt may share a random encoding of its sources, and then no seed repeats its image.
        prompts = record.count if self.images else 1
        conversations = [[user_message(record.prompt, self.images)]] * prompts
        inputs = processor.apply_chat_template(conversations, generation_mode="image", think=think, **MODEL_INPUTS)
        self.check(checkpoint)
        model = sharded_model(checkpoint, tensor_parallel, device, record.dtype, record.bits, draws=True)
        if record.vq_decoder:
            model.attach_vq_decoder(record.vq_decoder)
        return model.generate_images(
            **inputs,
            **record.settings,
            **({"processor": processor} if think else {}),
            num_images_per_prompt=record.count // prompts,
            generator=[torch.Generator().manual_seed(seed) for seed in self.seeds],
            progress_bar=is_main_rank(),
        )

    def check(self, checkpoint: Checkpoint) -> None:
        """Shows mistakes before the weights load."""
        record, family = self.record, checkpoint.family
        if foreign := record.settings.keys() - inspect.signature(family.model.generate_images).parameters.keys():
            raise InputError(f"{family.processor.family} has no {min(foreign).replace('_', ' ')} to set.")
        if record.vq_decoder and not hasattr(family.model, "attach_vq_decoder"):
            raise InputError(f"{family.processor.family} has its own decoder; --vq-decoder is for Chameleon.")
        if record.dtype not in (None, *Precision):
            raise InputError(f"There is no dtype {record.dtype!r}. Pass --dtype.")
        skeleton = checkpoint.skeleton()
        if record.vq_decoder:
            skeleton.attach_vq_decoder(record.vq_decoder)
        skeleton.require_autoencoder(decoding=True)
        if {"height", "width"} <= record.settings.keys():
            skeleton.check_size(record.settings["height"], record.settings["width"])

    def save(self, drawn: DrawingOutput, paths: Sequence[Path], sheet_path: Path) -> None:
        if not is_main_rank():
            return
        for thought in drawn.thoughts or []:
            print(thought, file=sys.stderr)
        for image, path, seed in zip(drawn.images, paths, self.seeds, strict=True):
            save_image(image, path, replace(self.record, seed=seed, count=1))
            print(f"{path} (seed {seed})")
        if self.record.count > 1:
            save_image(contact_sheet(drawn.images, [f"seed {seed}" for seed in self.seeds]), sheet_path, self.record)
            print(f"{sheet_path} (contact sheet)")


def save_image(image: Image.Image, path: Path, record: DrawingRecord) -> None:
    if path.suffix.lower() == ".png":
        save_png(image, path, record)
    else:
        image.save(path)


def local_path(name: str) -> str | None:
    """The absolute path, if the name is that of a file or a folder here."""
    path = os.path.expanduser(name)  # noqa: PTH111
    # Path.exists would raise for a name as long as a data: URL.
    return str(Path(path).resolve()) if os.path.exists(path) else None  # noqa: PTH110


def lasting_name(name: str) -> str:
    """From another directory, a relative path would be taken for a Hub name."""
    return local_path(name) or name


def read_sources(names: Sequence[str]) -> tuple[list[Image.Image], Sequence[SourceImage]]:
    """URLs are not recorded: they may hold a secret, and `--like` would not fetch them."""
    images = [read_picture(name) for name in names]
    return images, [SourceImage.of(image, local_path(name)) for image, name in zip(images, names, strict=True)]


def recorded_sources(record: DrawingRecord) -> list[Image.Image]:
    """Only local files that still hold the recorded pixels, so a stranger's PNG cannot choose one of the user's."""
    images = []
    for source in record.sources:
        if source.path is None or not os.path.isfile(source.path):  # noqa: PTH113
            raise InputError(f"This is an edit of {source.path or 'a picture'}, which is not here. Pass --image.")
        images.append(read_picture(Path(source.path)))
        if SourceImage.of(images[-1]).sha256 != source.sha256:
            raise InputError(f"{source.path} has changed since it was edited. To edit it as it is, pass --image.")
    return images


def recorded_vq_decoder(record: DrawingRecord) -> str | None:
    """Only a checkpoint of our families. A pickled file is opened when the user names it, not when a PNG does."""
    if record.vq_decoder is None:
        return None
    try:
        return Checkpoint.find(record.vq_decoder).name
    except (InputError, OSError) as error:
        raise InputError(f"This was drawn with --vq-decoder {record.vq_decoder}. Pass that option again.") from error
