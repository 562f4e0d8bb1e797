"""What the families that draw have in common."""

import itertools
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, ParamSpec, Protocol, Self, TypeAlias, TypeVar

import torch
from PIL import Image
from torch import Tensor
from transformers.utils.logging import tqdm

from ..core.causal_lm import MultimodalForCausalLM
from ..core.model import ImageTargets
from ..errors import ContextLengthError, InputError
from ..layers.loss import IGNORED, last_stretch
from ..processing.batching import pad_on_the_left
from ..processing.image_batch import unpack_images
from ..processing.pixels import to_image

Item = TypeVar("Item")
Options = ParamSpec("Options")
OnProgress = Callable[[int, int], None]  # is given the steps done and their total

MAX_IMAGES_PER_PROMPT = 1024  # they are drawn as one batch


@dataclass
class DrawingOutput:
    """The pictures of the first prompt come first, then those of the second."""

    images: list[Image.Image]
    tokens: Tensor | None = None  # (pictures, rows, columns) codebook indices
    latents: Tensor | None = None  # (pictures, patches, features), padded with zeros
    thoughts: list[str] | None = None
    seeds: list[int] | None = None  # with `best_of`, of the pictures that were kept
    scores: list[float] | None = None  # and the judge's probability of "yes" for each
    transitions: list[list[Any]] | None = None  # with `noise_level`, each picture's noisy steps


class InterleavedAnswer(list[dict[str, Any]]):
    """The parts of an assistant message. `finish_reason` is "stop" if the model ended it, and otherwise "length"."""

    finish_reason = "length"


class Likelihood(Protocol):
    """The distributions from which the random choices of some pictures came. Figures are (pictures, choices)."""

    @property
    def log_probs(self) -> Tensor:
        """Of what was chosen."""

    def kl(self, reference: Self) -> Tensor:
        """The divergence from the same under other weights."""


class Work(Protocol):
    """The long part of a drawing, which the engine shares out among its steps."""

    def run(self) -> Any:
        """All of it at once."""

    def likelihood(self, drawn: Sequence[DrawingOutput]) -> Likelihood:
        """That this work would give these outputs, of one picture each. It has gradients."""


class Flow(Work, Protocol):
    """Work that passes the decoder a fixed number of times, with all of a picture's tokens."""

    done: int
    total: int
    tokens: int  # of one pass, at most

    def advance(self, others: Sequence[Self], max_tokens: int) -> None:
        """One step of this flow and of the others, in passes of about `max_tokens` or of one picture."""


# Yields work and is sent its result, or yields None where others may take a turn.
DrawingSteps: TypeAlias = Generator[Work | None, Any, DrawingOutput]


def stepwise(steps: Callable[Options, DrawingSteps]) -> Callable[Options, DrawingOutput]:
    """Makes `generate_images` of a generator. The engine finds that as `generate_images.steps`."""

    @wraps(steps)
    def generate_images(*arguments: Options.args, **options: Options.kwargs) -> DrawingOutput:
        return run_steps(steps(*arguments, **options))

    vars(generate_images)["steps"] = steps
    return generate_images


def steps_of(model: Any, options: Mapping[str, Any]) -> DrawingSteps:
    """`model.generate_images(**options)` as steps."""
    if (steps := getattr(model.generate_images, "steps", None)) is None:
        return model.generate_images(**options)  # a family that cannot pause
    return (yield from steps(model, **options))


@torch.no_grad()
def run_steps(steps: DrawingSteps) -> DrawingOutput:
    """Without an engine."""
    result = None
    try:
        while True:
            work = steps.send(result)
            result = None if work is None else work.run()
    except StopIteration as end:
        return end.value


class DrawingForCausalLM(MultimodalForCausalLM):
    """A full model whose base model has an `autoencoder`."""

    output_modalities = ("text", "image")
    max_guidance_branches = 1  # the sequences that one picture adds to a decoding batch
    # For learning from rewards and preferences. These values suit codes.
    picture_parts: ClassVar[tuple[str, ...]] = ("language", "drawing")  # those that decide what is drawn
    exploration: ClassVar[dict[str, Any]] = {}  # the options of `generate_images` under GRPO
    clip_range: ClassVar[float] = 0.2
    dpo_beta: ClassVar[float] = 0.1

    @torch.no_grad()
    def encode_images(self, pixel_values: Tensor, image_sizes: Tensor) -> list[Tensor]:
        """Each picture of `processor.prepare_images` as a grid: codes (rows, columns), or latents with channels."""
        self.require_autoencoder(decoding=False)
        images = unpack_images(pixel_values.to(self.device), image_sizes)
        return [self.model.autoencoder.encode(image.pixels)[0] for image in images]

    @torch.no_grad()
    def decode_images(self, grids: Iterable[Tensor]) -> list[Image.Image]:
        self.require_autoencoder(decoding=True)
        # One at a time: the feature maps of a single large picture take gibibytes.
        return [to_image(self.model.autoencoder.decode(grid[None].to(self.device))[0]) for grid in grids]

    def picture_log_probs(self, batch: Mapping[str, Tensor], seeds: Sequence[int]) -> Tensor:  # (rows,)
        """Of each row's last picture answer, without guidance. Rows with one seed share whatever is random."""
        losses, _ = self.picture_losses(**batch)
        return -losses

    def picture_losses(self, labels: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        """For each row, the summed loss of its last picture answer, and that picture's number of slots."""
        output = self.model(**inputs, use_cache=False, return_dict=True)
        hidden, (slots, values) = output.last_hidden_state, output.image_targets
        in_last = last_stretch(slots & (labels != IGNORED))
        labels = labels.masked_fill(~in_last, IGNORED)
        rows = zip(hidden.split(1), labels.split(1), slots.split(1), values.split(slots.sum(1).tolist()), strict=True)
        losses = [self.loss(states, wanted, ImageTargets(*targets), 1) for states, wanted, *targets in rows]
        return torch.stack(losses), in_last.sum(1)

    def require_autoencoder(self, decoding: bool) -> None:
        """Raises if this checkpoint, as it was loaded, lacks the part."""

    def check_size(self, height: int, width: int) -> None:
        """Raises unless the model can draw at this size. It needs no weights."""
        raise NotImplementedError

    def picture_tokens(self, height: int | None = None, width: int | None = None) -> int:
        """How much of the context a drawing takes after its prompt."""
        return 0

    def drawing_prompt(
        self, ids: Tensor, mask: Tensor | None, pixel_values: Tensor | None = None, image_sizes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The checked prompt and its attention mask, on the model's device and padded on the left."""
        self.require_autoencoder(decoding=True)
        self.check_prompt(ids, mask, pixel_values, image_sizes)
        mask = torch.ones_like(ids) if mask is None else mask
        ids, mask = pad_on_the_left(ids.to(self.device), mask.to(self.device))
        return ids, mask.bool()

    def check_room(self, mask: Tensor, tokens: int) -> None:
        if (length := int(mask.sum(1).max())) + tokens > self.config.context_length:
            raise ContextLengthError(
                f"The prompt's {length} tokens and the picture's {tokens} exceed the model's context of "
                f"{self.config.context_length}."
            )


def check_options(counts: dict[str, int], scales: dict[str, float | None]) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {count!r}.")
        if name in ("num_images_per_prompt", "best_of") and count > MAX_IMAGES_PER_PROMPT:
            raise InputError(f"{name} is at most {MAX_IMAGES_PER_PROMPT}. For more, call again.")
    if counts.get("best_of", math.inf) < (kept := counts.get("num_images_per_prompt", 1)):
        raise InputError(f"`best_of` must be at least the {kept} pictures that are kept, not {counts['best_of']}.")
    for name, scale in scales.items():
        if scale is not None and not 0 <= scale < math.inf:
            raise InputError(f"{name} must be a finite number of at least 0, not {scale}.")


def check_seeds(seed: int, kept: int, best_of: int | None) -> None:
    """Of the pictures that are drawn from `seed` on, for `kept` to remain."""
    check_options({"num_images_per_prompt": kept} | ({} if best_of is None else {"best_of": best_of}), {})
    if not (isinstance(seed, int) and -(2**63) <= seed <= 2**64 - (best_of or kept)):
        raise InputError(f"`seed` must be a whole number of at most 64 bits, not {seed!r}.")


def summed_progress(on_progress: OnProgress | None, parts: int) -> OnProgress | None:
    """A listener to so many equal parts of a job, which counts their steps as the whole job's."""
    done = itertools.count(1)
    return on_progress and (lambda _, total: on_progress(next(done), total * parts))


def grid_shape(height: int, width: int, stride: int, largest: int | None = None) -> tuple[int, int]:
    """Rows and columns of a picture that is drawn in cells of `stride` pixels."""
    if any(side < stride or side % stride or side > (largest or side) for side in (height, width)):
        limit = f", up to {largest}" if largest else ""
        raise InputError(f"Cannot draw {width}x{height}: width and height must be multiples of {stride}{limit}.")
    return height // stride, width // stride


def warn_untrained(height: int, width: int, trained: str) -> None:
    warnings.warn(f"The model was trained at {trained}, so expect poor pictures at {width}x{height}.", stacklevel=4)


def with_progress(steps: Sequence[Item], show: bool) -> Iterable[Item]:
    return tqdm(steps, desc="Drawing", leave=False) if show else steps
