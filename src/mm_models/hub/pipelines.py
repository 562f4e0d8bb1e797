"""The pipelines that transformers 5 lacks: image-to-text, text-to-image and image-to-image.

They read options as the engine does, but run on `generate`: exports carry this code, and cannot carry the engine.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from ..core.text_generation import listed
from ..errors import InputError, cannot_draw
from ..generation.answers import ANSWER_TOKENS, CAPTION_PROMPT, MODEL_INPUTS, json_constraints, read_options
from ..generation.drawing_request import DrawingRequest
from ..generation.sampling import row_generators
from ..generation.structured import check_answer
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
            raise InputError(f"`batch_size` must be at least 1, not {batch_size}.")
        before, during, after = stages
        if during.get("seed") is not None:
            batch_size = 1  # the rows of a batch would share the seed's random numbers
        remaining = iter(inputs)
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
            raise InputError("Say what to do with the picture: pass `prompt`.")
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
        return generate_answers(self.model, self.processor, inputs, options)

    def postprocess(self, outputs: Options) -> list[list[dict[str, str]]]:
        return regroup([{"generated_text": text} for text in outputs["texts"]], len(outputs["input_ids"]))


def generate_answers(model: Any, processor: Any, inputs: Options, given: Options) -> Options:
    """The prompts' `input_ids`, the whole `sequences`, their answers' `texts`, and the `stop_strings` in force."""
    prompts = inputs["input_ids"]
    options = generate_options(model, processor, inputs, given)
    config = options.get("generation_config", model.generation_config)
    stop_strings = as_list(options.pop("stop_strings", config.stop_strings))

    def answers_in(sequences: Tensor) -> list[str]:
        return [processor.decode_answer(tokens) for tokens in sequences[:, prompts.shape[1] :].tolist()]

    def has_stopped(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        """transformers' own criterion would also match the end of the prompt, and the space that opens an answer."""
        stopped = [before_stop(answer, stop_strings) != answer for answer in answers_in(sequences)]
        return torch.tensor(stopped, device=sequences.device)

    if stop_strings:
        options |= {"stop_strings": None, "stopping_criteria": [*options.get("stopping_criteria", []), has_stopped]}
    with seeded(options.pop("seed", None), model.device):
        output = model.generate(**inputs, **options)
    sequences = getattr(output, "sequences", output)
    stop_tokens = set(listed(options.get("eos_token_id", config.eos_token_id or model.generation_config.eos_token_id)))
    if given.get("json_schema") is not None:  # a stop token may be one that prints, and would then trail the JSON
        ended = torch.isin(sequences[:, prompts.shape[1] :], sequences.new_tensor(list(stop_tokens))).cumsum(1) > 0
        whole = [row[: len(row) - count] for row, count in zip(sequences, ended.sum(1).tolist(), strict=True)]
        texts = [processor.decode_answer(row[prompts.shape[1] :]).strip() for row in whole]
        for text in texts:
            check_answer(text, given["json_schema"])
        return {"input_ids": prompts, "sequences": whole, "texts": texts, "stop_strings": []}
    texts = [before_stop(answer, stop_strings).strip() for answer in answers_in(sequences)]
    for text, tokens, stopped in zip(texts, sequences[:, prompts.shape[1] :], has_stopped(sequences), strict=True):
        if not (stopped or stop_tokens & set(tokens.tolist()) or given.get("stopping_criteria")):
            message = f"An answer was cut after {len(tokens)} tokens, at {text[-40:]!r}. Raise `max_new_tokens`."
            warnings.warn(message, stacklevel=2)
    return {"input_ids": prompts, "sequences": sequences, "texts": texts, "stop_strings": stop_strings}


def generate_options(model: Any, processor: Any, inputs: Options, given: Options) -> Options:
    """As `generate` takes them. Unless a length is given, a whole answer is allowed."""
    options = read_options(given)
    if constraints := json_constraints(model, processor, options):
        options["logits_processor"] = [*options.get("logits_processor", []), *constraints]
    options.pop("json_schema", None)
    if "max_new_tokens" in options or not options.keys() & {"max_length", "generation_config"}:
        limit = options.get("max_new_tokens", model.generation_config.max_new_tokens or ANSWER_TOKENS)
        options["max_new_tokens"] = min(limit, max(1, model.config.context_length - inputs["input_ids"].shape[1]))
    return options


def before_stop(answer: str, stop_strings: Sequence[str]) -> str:
    """The whitespace that opens an answer is never shown, so it stops nothing."""
    opening = len(answer) - len(answer.lstrip())
    found = [index for stop in stop_strings if (index := answer.find(stop, opening)) >= 0]
    return answer[: min(found)].rstrip() if found else answer


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """`generate` takes no generator, so the device's own is seeded for a while."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, enabled=seed is not None, device_type=device.type):
        if seed is not None:
            (torch.get_device_module(device) if devices else torch.default_generator).manual_seed(seed)
        yield


class DrawingPipeline(QueryPipeline):
    """Gives a PIL image for each prompt, or a list of them if `num_images_per_prompt` is above 1.

    With `best_of`, so many are drawn for each prompt, and those that the model judges best are given, the best first.
    """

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
        if options.get("seed") is not None or options.get("best_of") is not None:
            return self.draw_seeded(inputs, before, options)
        if isinstance(options.get("generator"), Sequence):  # each batch takes its own from the list
            inputs = list(inputs)
            images = len(inputs) * options.get("num_images_per_prompt", 1)
            options = options | {"generator": iter(row_generators(options["generator"], images))}
        return super().get_iterator(inputs, num_workers, batch_size, before, options, after)

    def draw_seeded(self, queries: Iterable[Query], settings: Options, options: Options) -> Iterator[Any]:
        """Picture i of each prompt has the seed `seed + i`, as on the engine."""
        if options.get("generator") is not None:
            other = "seed" if options.get("seed") is not None else "best_of"
            raise InputError(f"Pass `{other}` or `generator`, not both. `seed` gives each picture a generator.")
        processor = self.processor.changed({name: value for name, value in settings.items() if name != "think"})
        own = {"seed", "best_of", "generator", "num_images_per_prompt", "processor"}
        drawing = {"progress_bar": True} | {name: value for name, value in options.items() if name not in own}
        count = options.get("num_images_per_prompt", 1)
        for query in queries:
            # From torch's own generator, so that `torch.manual_seed` counts.
            seed = int(torch.randint(2**62, ())) if options.get("seed") is None else options["seed"]
            request = DrawingRequest(query.text, query.images, seed, count, drawing, options.get("best_of"))
            yield from self.postprocess({"prompts": 1, "images": request.run(self.model, processor).images})

    def _forward(self, inputs: Options, seed: None = None, best_of: None = None, **options: Any) -> Options:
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
