"""The pipelines that transformers 5 lacks: image-to-text, text-to-image and image-to-image."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from PIL import Image

from ..errors import InputError, cannot_draw
from ..generation.answers import CAPTION_PROMPT, MODEL_INPUTS, decode_answers, generate_options
from ..generation.sampling import row_generators
from ..generation.structured import require_whole
from ..integrations.transformers_auto import ProcessorPipeline
from ..processing.images import ImageSource
from ..processing.messages import as_list, user_message

Result = TypeVar("Result")
Options = dict[str, Any]


@dataclass(frozen=True)
class Query:
    text: str
    images: Sequence[ImageSource] = ()


class BatchingPipeline(ProcessorPipeline):
    """Its three stages work on whole batches, because only the processor can pad rows with different pictures."""

    def get_iterator(self, inputs: Iterable[Any], num_workers: int, batch_size: int, *stages: Options) -> Iterator[Any]:
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        remaining, (before, during, after) = iter(inputs), stages
        while batch := list(islice(remaining, batch_size)):
            yield from self.postprocess(self.forward(self.preprocess(batch, **before), **during), **after)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: Any) -> None:
        """transformers leaves the processor out."""
        super().save_pretrained(save_directory, **keywords)
        self.processor.save_pretrained(save_directory)

    def run_single(self, inputs: Any, *stages: Options) -> Any:
        return next(self.get_iterator([inputs], 0, 1, *stages))


class QueryPipeline(BatchingPipeline):
    """Keywords go to the processor if they are its settings, and otherwise to the model."""

    generation_mode = "text"
    prompt: str | None = None  # for the calls that give none

    def __init__(self, *arguments: Any, prompt: str | None = None, **keywords: Any) -> None:
        keywords.pop("local_files_only", None)  # `pipeline` has used it, but passes it on
        self.prompt = self.prompt if prompt is None else prompt
        super().__init__(*arguments, **keywords)

    def _sanitize_parameters(self, generate_kwargs: Options | None = None, **keywords: Any) -> tuple[Options, ...]:
        names = self.processor.settings.names() if hasattr(self.processor, "settings") else set()
        settings = {name: keywords.pop(name) for name in (names | {"think"}) & keywords.keys()}
        return settings, keywords | (generate_kwargs or {}), {}

    def preprocess(self, queries: list[Query], **settings: Any) -> Options:
        conversations = [[user_message(query.text, query.images)] for query in queries]
        mode = {"generation_mode": "image"} if self.generation_mode == "image" else {}
        return dict(self.processor.apply_chat_template(conversations, padding=True, **MODEL_INPUTS, **mode, **settings))

    def run(self, queries: Iterable[Query], given: Any, **keywords: Any) -> Any:
        """One result for one input, a list for a list, and an iterator for any other iterable."""
        if isinstance(given, list | tuple) and not given:
            return []
        results = super().__call__((query for query in queries), **keywords)
        if not is_many(given):
            return next(iter(results))
        return list(results) if isinstance(given, list | tuple) else results

    def about_images(self, images: Any, prompt: str | Sequence[str] | None, **keywords: Any) -> Any:
        prompt = self.prompt if prompt is None else prompt
        if prompt is None:
            raise InputError("Say what to do with the picture: pass prompt=.")
        pictures = images if is_many(images) else [images]
        if isinstance(prompt, str):
            return self.run((Query(prompt, [image]) for image in pictures), images, **keywords)
        if len(pictures := list(pictures)) != len(prompt):
            raise InputError(f"Got {len(prompt)} prompts for {len(pictures)} pictures.")
        return self.run(map(Query, prompt, ([image] for image in pictures)), images, **keywords)


class ImageToText(QueryPipeline):
    prompt = CAPTION_PROMPT

    def __call__(self, images: Any, prompt: str | Sequence[str] | None = None, **keywords: Any) -> Any:
        """[{"generated_text": ...}] for each picture."""
        return self.about_images(images, prompt, **keywords)

    def _forward(self, inputs: Options, **options: Any) -> Options:
        prompts = inputs["input_ids"]
        sequences = self.model.generate(**inputs, **generate_options(self.model, self.processor, prompts, options))
        return {"prompts": prompts, "sequences": sequences, "is_json": options.get("json_schema") is not None}

    def postprocess(self, outputs: Options) -> list[list[dict[str, str]]]:
        answers = decode_answers(self.processor, outputs["prompts"], outputs["sequences"])
        for answer in answers if outputs["is_json"] else []:
            require_whole(answer)
        return regroup([{"generated_text": answer} for answer in answers], len(outputs["prompts"]))


class DrawingPipeline(QueryPipeline):
    """Gives a PIL image for each prompt, or a list of them if `num_images_per_prompt` is above 1."""

    generation_mode = "image"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not getattr(self.processor, "can_draw", False):
            raise cannot_draw(type(self.model).__name__)

    def _sanitize_parameters(self, generate_kwargs: Options | None = None, **keywords: Any) -> tuple[Options, ...]:
        settings, options, _ = super()._sanitize_parameters(generate_kwargs, **keywords)
        if settings.get("think"):
            options |= {"think": True, "processor": self.processor}
        return settings, options, {}

    def get_iterator(self, inputs: Iterable[Any], num_workers: int, batch_size: int, *stages: Options) -> Iterator[Any]:
        before, options, after = stages
        if isinstance(options.get("generator"), Sequence):  # each batch takes its own from the list
            inputs = list(inputs)
            images = len(inputs) * options.get("num_images_per_prompt", 1)
            options = options | {"generator": iter(row_generators(options["generator"], images))}
        return super().get_iterator(inputs, num_workers, batch_size, before, options, after)

    def _forward(self, inputs: Options, **options: Any) -> Options:
        prompts = len(inputs["input_ids"])
        if isinstance(options.get("generator"), Iterator):
            options["generator"] = list(islice(options["generator"], prompts * options.get("num_images_per_prompt", 1)))
        drawn = self.model.generate_images(**inputs, **({"progress_bar": True} | options))
        return {"prompts": prompts, "images": drawn.images}

    def postprocess(self, outputs: Options) -> list[Image.Image | list[Image.Image]]:
        return [group[0] if len(group) == 1 else group for group in regroup(outputs["images"], outputs["prompts"])]


class TextToImage(DrawingPipeline):
    def __call__(self, prompts: str | Iterable[str], **keywords: Any) -> Any:
        return self.run(map(Query, prompts if is_many(prompts) else as_list(prompts)), prompts, **keywords)


class ImageToImage(DrawingPipeline):
    def __call__(self, images: Any, prompt: str | Sequence[str] | None = None, **keywords: Any) -> Any:
        return self.about_images(images, prompt, **keywords)


def is_many(given: Any) -> bool:
    """Whether this is a collection of inputs. Strings, bytes, records, files and arrays are single ones."""
    single = isinstance(given, str | bytes | bytearray | memoryview | Mapping) or hasattr(given, "read")
    if single or hasattr(given, "__array__"):
        return False
    return isinstance(given, Iterable) or hasattr(given, "__getitem__")


def regroup(results: list[Result], groups: int) -> list[list[Result]]:
    size = len(results) // groups
    return [results[start : start + size] for start in range(0, len(results), size)]
