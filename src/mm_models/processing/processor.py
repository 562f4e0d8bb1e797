"""The base processor: transformers' interface around a family's `PromptFormat`."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Self

from transformers import AddedToken, BatchFeature, PreTrainedConfig, PreTrainedTokenizerFast, ProcessorMixin

from ..checkpoints.source import HUB_OPTIONS, Source
from ..errors import InputError, cannot_draw
from ..integrations.huggingface_hub import explaining_push
from ..integrations.transformers_processing import is_from_pipeline
from .batching import BatchOptions, flattened, stack_rows, without_harmless
from .image_batch import PreparedImage, Purpose, pack_images
from .images import ImageSource, read_picture
from .messages import as_list, checked_text, empty_places, is_empty_place, read_conversation, share_out, with_images
from .pieces import ImagePart, Piece, Text
from .prompt_format import FamilySettings, Request
from .prompt_writer import ChatTemplate, PromptWriter
from .settings import ImageProcessor, ProcessorFiles, read_own_settings
from .tokenizer_files import read_tokenizer, save_tokenizer
from .tools import tool_schemas
from .video_keywords import VideoKeywords, with_markers

# Passed to every processor by the Auto classes, by TRL and by programs written for transformers' processors.
IGNORED_WHEN_LOADING = ("trust_remote_code", "code_revision", "use_fast", "backend", "config")
IGNORED_MODEL_KEYWORDS = ("dtype", "torch_dtype", "device_map")
TOKENIZER_KEYWORDS = ("padding_side", "truncation_side", "chat_template", "model_max_length")
# Those that no prompt format uses, so that naming one cannot change a prompt.
TOKEN_KEYWORDS = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")


class MultimodalProcessor(PromptWriter[FamilySettings], ProcessorMixin):
    config_class: ClassVar[type[PreTrainedConfig]]
    settings_class: type[FamilySettings]
    needs_published_settings: ClassVar[bool] = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        files: ProcessorFiles | None = None,
        chat_template: ChatTemplate | None = None,
        **settings: Any,
    ) -> None:
        self.tokenizer = tokenizer
        self.files = files or ProcessorFiles()
        self.settings = self.settings_class.from_published(self.files.keys)
        self.settings = self.changed(settings).settings
        ProcessorMixin.__init__(self, tokenizer, chat_template=chat_template or tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        unmarked = [token.content for token in added if not token.special and self.is_control_token(token.content)]
        tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in unmarked], True)
        tokenizer.pad_token = tokenizer.pad_token or self.pad_token

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Self:
        """Keywords say where to look, as in transformers, or change a field of the family's settings."""
        source = Source.of(pretrained_model_name_or_path, keywords)
        if source.path("tokenizer.json") is None:
            source = source.base()
        tokenizer = keywords.pop("tokenizer", None) or read_tokenizer(source)
        for name in TOKENIZER_KEYWORDS:
            setattr(tokenizer, name, keywords.pop(name, getattr(tokenizer, name)))
        tokenizer.add_special_tokens({role: keywords.pop(role) for role in TOKEN_KEYWORDS if role in keywords})
        files = ProcessorFiles.read(source)
        saved = read_own_settings(source)
        if saved is None and cls.needs_published_settings and "image_mean" not in files.keys:
            source.required_path("preprocessor_config.json")  # says so, if it is absent or only out of reach
            raise OSError(f"preprocessor_config.json of {source.name} does not say how to prepare pictures.")
        ignored = (*HUB_OPTIONS, *IGNORED_WHEN_LOADING, *IGNORED_MODEL_KEYWORDS)
        changes = {key: value for key, value in keywords.items() if key not in ignored and not key.startswith("_")}
        if is_from_pipeline(keywords):  # it also passes on whatever was meant for the model
            changes = {key: value for key, value in changes.items() if key in cls.settings_class.names()}
        return cls(tokenizer, files, **((cls.model_settings(source) if saved is None else saved) | changes))

    @classmethod
    def model_settings(cls, source: Source) -> dict[str, Any]:
        """The settings that follow from the model."""
        if source.path("config.json") is None:
            return {}
        return {"context_length": cls.config_class.from_pretrained(source.name, **source.options).context_length}

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **hub: Any
    ) -> list[str]:
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        written = [
            *save_tokenizer(self.tokenizer, self.template_to_save(), folder),
            *self.files.write(folder, self.config_class.model_type, self.settings),
        ]
        if push_to_hub:
            self.push_to_hub(hub.pop("repo_id", folder.name), **hub)
        return list(map(str, written))

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        with explaining_push(repo_id):
            return super().push_to_hub(repo_id, **options)

    def to_dict(self) -> dict[str, Any]:
        return {
            "processor_class": type(self).__name__,
            **asdict(self.settings),
            "image_processor": self.image_processor.to_dict(),
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings})"

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "pixel_values", "image_sizes"]

    @property
    def image_processor(self) -> ImageProcessor:
        return ImageProcessor(self)

    @property
    def image_token_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(self.image_token)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A processor with other settings, sharing this one's tokenizer."""
        changes = without_harmless(changes)
        # transformers' callers pass None for these to mean the model's own.
        changes = {key: value for key, value in changes.items() if not (value is None and key in ("num_frames", "fps"))}
        if unknown := sorted(changes.keys() - self.settings.names()):
            known = ", ".join(sorted(self.settings.names()))
            raise TypeError(f"Unknown keyword {unknown[0]!r}. The settings of {self.family}'s processor are: {known}.")
        other = copy.copy(self)
        other.settings = self.settings.changed(changes)
        return other

    def read_keywords(self, keywords: Mapping[str, Any]) -> tuple[Self, BatchOptions]:
        """None asks for nothing, so any keyword may have that value."""
        given = {k: v for k, v in flattened(keywords).items() if v is not None or k in self.settings.names()}
        given = {k: v for k, v in given.items() if k not in ("add_special_tokens", *VideoKeywords._fields)}
        names = [field.name for field in fields(BatchOptions) if field.name in given]
        options = BatchOptions(**{name: given.pop(name) for name in names})
        return self.changed(given), options

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
        tools: Sequence[dict[str, Any] | Callable[..., Any]] | None = None,
        documents: Sequence[dict[str, str]] | None = None,
        *,
        images: Any = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        generation_mode: str | None = None,
        think: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        drop_conditioning: Random | None = None,
        **keywords: Any,
    ) -> Any:
        """Write one conversation, or a list of them, as the model's prompt. Other arguments are transformers'.

        Args:
            images: Pictures for the image parts that name none.
            generation_mode: "image" asks for a picture.
            think: Whether BAGEL reasons first.
            drop_conditioning: Decides which picture answers are trained without their prompt.
            **keywords: A tokenizer's padding and truncation, the processor's settings, and a template's variables.
                `videos` fills the video parts that name none.

        Returns:
            A string, ids with `tokenize`, or the model's inputs with `return_dict` too.

        Example:
            >>> processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        """
        readable = self.template_variables(chat_template, bool(tools)) - self.settings.names() - {"messages"}
        variables = {name: keywords.pop(name) for name in readable & keywords.keys()}
        if tools:
            variables["tools"] = tool_schemas(tools)
        if documents:
            variables["documents"] = documents
        processor, options = self.read_keywords(keywords)
        labelled = options.return_assistant_tokens_mask or drop_conditioning is not None
        draws = is_drawing(generation_mode)
        request = Request(
            add_generation_prompt, draws, think, continue_final_message, labelled, chat_template, variables
        )
        batched = isinstance(conversation, list | tuple) and any(
            isinstance(item, list | tuple) for item in conversation
        )
        conversations = [read_conversation(messages) for messages in (conversation if batched else [conversation])]
        if tokenize:
            shares = share_out(images, [empty_places(messages) for messages in conversations])
            conversations = list(map(with_images, conversations, shares))
        if tokenize or not processor.has_video_prompt:
            conversations = VideoKeywords.of(keywords).applied_to(conversations)
        else:
            conversations = list(map(with_markers, conversations))
        prompts = [processor.write(messages, request) for messages in conversations]
        if drop_conditioning is not None:
            prompts = [processor.drop_conditioning(pieces, drop_conditioning) for pieces in prompts]
        if not tokenize:
            texts = list(map(processor.spell, prompts))
            return texts if batched else texts[0]
        inputs = processor.collate(prompts, options)
        return inputs if return_dict else inputs["input_ids"]

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        *,
        generation_mode: str | None = None,
        **keywords: Any,
    ) -> BatchFeature:
        """The low-level call: control tokens in `text` are honoured, and each `image_token` takes a picture.

        For a model that was trained on video, each "<video>" takes one of the keyword `videos`.
        """
        processor, options = self.read_keywords(keywords)
        videos = VideoKeywords.of(keywords)
        if videos.videos and (text is None or not processor.has_video_prompt):
            raise InputError("`videos` needs a text, and a model that was trained on video. Use apply_chat_template.")
        if text is None:
            return processor.image_inputs(images, options)
        request = Request(draws=is_drawing(generation_mode))
        if request.draws and not self.can_draw:
            raise cannot_draw(self.family)
        parsed = [self.parse(checked_text(prompt, "the prompt")) for prompt in as_list(text)]
        shares = share_out(images, [sum(isinstance(piece, ImagePart) for piece in pieces) for pieces in parsed])
        if processor.has_video_prompt:
            parsed = videos.placed_in(parsed, samples=bool({"num_frames", "fps"} & flattened(keywords).keys()))
        prompts = []
        for pieces, sources in zip(parsed, map(iter, shares), strict=True):
            prompt: list[Piece] = []
            for piece in processor.with_frames(pieces):
                piece = Text(piece) if isinstance(piece, str) else piece
                is_image = is_empty_place(piece)
                prompt += self.input_images(ImagePart(next(sources)), request) if is_image else [piece]
            if flattened(keywords).get("add_special_tokens") is not False:
                prompt = processor.completed(processor.with_start(prompt), request)
            elif request.draws:
                prompt = processor.completed(prompt, request)
            prompts.append(prompt)
        return processor.collate(prompts, options)

    def image_inputs(self, images: Any, options: BatchOptions) -> BatchFeature:
        """`pixel_values` and `image_sizes` alone, with a row for each picture or list of pictures."""
        if not as_list(images):
            raise InputError(f"Pass text=, with one {self.image_token} for each picture, or use apply_chat_template.")
        prompts: list[list[Piece]] = [list(map(ImagePart, as_list(row))) for row in as_list(images)]
        inputs = self.collate(prompts, BatchOptions(return_tensors=options.return_tensors))
        return BatchFeature({name: inputs[name] for name in ImageProcessor.model_input_names})

    def collate(self, prompts: Sequence[list[Piece]], options: BatchOptions) -> BatchFeature:
        if not prompts:
            raise InputError("Got an empty batch.")
        rows = [self.fitted_row(pieces, index, options) for index, pieces in enumerate(prompts)]
        images = [
            PreparedImage(index, self.image_pixels(placed.image, placed.geometry), placed.geometry)
            for index, row in enumerate(rows)
            for placed in row.images
        ]
        inputs = stack_rows(rows, options, self.tokenizer.pad_token_id, self.tokenizer.padding_side)
        inputs |= pack_images(images, len(rows))
        if options.return_tensors == "np":
            inputs = {name: value.numpy() for name, value in inputs.items()}
        return BatchFeature(inputs)

    def prepare_images(self, images: ImageSource | Sequence[ImageSource]) -> BatchFeature:
        """The inputs of `model.encode_images`: each picture as it would be prepared as a training target."""
        if not self.can_draw:
            raise cannot_draw(self.family)
        pictures = []
        for row, image in enumerate(map(read_picture, as_list(images))):
            geometry = self.plan_image(image.size, Purpose.TARGET)
            pictures.append(PreparedImage(row, self.image_pixels(image, geometry), geometry))
        return BatchFeature(pack_images(pictures, len(pictures)))


def is_drawing(generation_mode: str | None) -> bool:
    if generation_mode not in (None, "text", "image"):
        raise InputError(f"generation_mode must be 'text' or 'image', not {generation_mode!r}.")
    return generation_mode == "image"
