"""The base processor: transformers' interface around a family's `PromptFormat`."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Self

from torch import Tensor
from transformers import AddedToken, BatchFeature, PreTrainedConfig, PreTrainedTokenizerFast, ProcessorMixin

from ..checkpoints.source import HUB_OPTIONS, Source
from ..errors import InputError, cannot_draw
from ..integrations.huggingface_hub import explaining_push
from .batching import BatchOptions, stack_rows
from .image_batch import PreparedImage, Purpose, pack_images
from .images import ImageSource, read_picture
from .messages import as_list, checked_text, empty_places, read_conversation, share_out, with_images
from .pieces import ImagePart, Piece, Row, Text, Token
from .processor_files import ProcessorFiles, read_own_settings, read_tokenizer
from .prompt_format import FamilySettings, PromptFormat, Request

# Passed to every processor by the Auto classes, by TRL and by programs written for transformers' processors.
IGNORED_WHEN_LOADING = ("trust_remote_code", "code_revision", "use_fast", "backend", "truncation_side", "config")
IGNORED_MODEL_KEYWORDS = ("dtype", "torch_dtype", "device_map")
# No tokenizer here comes near this mean, so longer texts are refused before they are tokenised.
MOST_CHARACTERS_PER_TOKEN = 64


class MultimodalProcessor(PromptFormat[FamilySettings], ProcessorMixin):
    config_class: ClassVar[type[PreTrainedConfig]]
    settings_class: type[FamilySettings]
    needs_published_settings: ClassVar[bool] = True

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, files: ProcessorFiles | None = None, **settings: Any
    ) -> None:
        ProcessorMixin.__init__(self, tokenizer, chat_template=tokenizer.chat_template)
        self.files = files or ProcessorFiles()
        self.settings = self.settings_class.from_published(self.files.keys)
        self.settings = self.changed(settings).settings
        added = tokenizer.added_tokens_decoder.values()
        unmarked = [token.content for token in added if not token.special and self.is_control_token(token.content)]
        tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in unmarked], True)
        tokenizer.pad_token = tokenizer.pad_token or self.pad_token

    def is_control_token(self, name: str) -> bool:
        named = (self.start_token, self.pad_token, self.image_token, *self.control_tokens)
        return name in named or re.fullmatch(self.reserved_tokens, name) is not None

    def decode_answer(self, ids: Sequence[int] | Tensor) -> str:
        """Generated ids as text, not stripped. Control tokens are left out; other special tokens, such as tags, stay."""
        backend = self.tokenizer.backend_tokenizer
        named = (self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token, self.tokenizer.unk_token)
        tokens = {token_id: backend.id_to_token(token_id) for token_id in map(int, ids)}
        hidden = {index for index, name in tokens.items() if not name or name in named or self.is_control_token(name)}
        return backend.decode([index for index in map(int, ids) if index not in hidden], skip_special_tokens=False)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Self:
        """Keywords say where to look, as in transformers, or change a field of the family's settings."""
        source = Source.of(pretrained_model_name_or_path, keywords)
        if source.path("tokenizer.json") is None:
            source = source.base()
        tokenizer = read_tokenizer(source)
        tokenizer.padding_side = keywords.pop("padding_side", tokenizer.padding_side)
        files = ProcessorFiles.read(source)
        saved = read_own_settings(source)
        if saved is None and cls.needs_published_settings and "image_mean" not in files.keys:
            raise OSError(f"{source.name} has no preprocessor_config.json, so how to prepare pictures is unknown.")
        ignored = (*HUB_OPTIONS, *IGNORED_WHEN_LOADING, *IGNORED_MODEL_KEYWORDS)
        changes = {key: value for key, value in keywords.items() if key not in ignored and not key.startswith("_")}
        if "_from_pipeline" in keywords:  # it also passes on whatever was meant for the model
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
        published = asdict(self.settings_class.from_published(self.files.keys))
        own = {name: value for name, value in asdict(self.settings).items() if value != published[name]}
        written = [
            *self.tokenizer.save_pretrained(folder),
            *self.files.write(folder, self.config_class.model_type, own),
        ]
        if push_to_hub:
            self.push_to_hub(hub.pop("repo_id", folder.name), **hub)
        return list(map(str, written))

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        with explaining_push(repo_id):
            return super().push_to_hub(repo_id, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings})"

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "pixel_values", "image_sizes"]

    @property
    def image_token_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(self.image_token)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A processor with other settings, sharing this one's tokenizer."""
        if unknown := sorted(changes.keys() - self.settings.names()):
            known = ", ".join(sorted(self.settings.names()))
            raise TypeError(f"Unknown keyword {unknown[0]!r}. The settings of {self.family}'s processor are: {known}.")
        other = copy.copy(self)
        other.settings = self.settings.changed(changes)
        return other

    def read_keywords(self, keywords: dict[str, Any]) -> tuple[Self, BatchOptions]:
        for nested in ("processor_kwargs", "text_kwargs", "images_kwargs"):
            keywords |= keywords.pop(nested, None) or {}
        keywords.pop("add_special_tokens", None)
        batching = {field.name: keywords.pop(field.name) for field in fields(BatchOptions) if field.name in keywords}
        return self.changed(keywords), BatchOptions(**batching)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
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
        """One conversation or a list of them, as a string, as ids, or with `return_dict` as the model's inputs.

        `images` fills the image parts that name no picture. `generation_mode="image"` asks for a picture. Other
        keywords are those of `BatchOptions` and of the family's settings.
        """
        # TRL passes these on every call.
        if chat_template not in (None, self.chat_template) or keywords.pop("tools", None):
            raise InputError(f"{self.family}'s prompt format is built in: chat_template and tools are not supported.")
        if add_generation_prompt and continue_final_message:
            raise InputError("Pass either add_generation_prompt or continue_final_message.")
        processor, options = self.read_keywords(keywords)
        request = Request(add_generation_prompt, is_drawing(generation_mode), think)
        batched = isinstance(conversation, list | tuple) and any(
            isinstance(item, list | tuple) for item in conversation
        )
        conversations = [read_conversation(messages) for messages in (conversation if batched else [conversation])]
        if tokenize:
            shares = share_out(images, [empty_places(messages) for messages in conversations])
            conversations = list(map(with_images, conversations, shares))
        prompts = [processor.write(messages, request) for messages in conversations]
        if continue_final_message:
            if not all(messages[-1].is_answer for messages in conversations):
                raise InputError("continue_final_message needs an assistant message at the end.")
            prompts = list(map(left_open, prompts))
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
        add_special_tokens: bool = True,
        generation_mode: str | None = None,
        **keywords: Any,
    ) -> BatchFeature:
        """The low-level call: control tokens in `text` are honoured, and each `image_token` takes a picture."""
        if text is None:
            raise InputError(f"Pass text=, with one {self.image_token} for each picture, or use apply_chat_template.")
        processor, options = self.read_keywords(keywords)
        request = Request(draws=is_drawing(generation_mode))
        parsed = [self.parse(checked_text(prompt, "the prompt")) for prompt in as_list(text)]
        shares = share_out(images, [sum(isinstance(piece, ImagePart) for piece in pieces) for pieces in parsed])
        prompts = []
        for pieces, sources in zip(parsed, map(iter, shares), strict=True):
            prompt: list[Piece] = []
            if add_special_tokens and self.start_token and pieces[:1] != [Token(self.start_token)]:
                prompt.append(Token(self.start_token))
            for piece in pieces:
                prompt += (
                    self.input_images(ImagePart(next(sources)), request) if isinstance(piece, ImagePart) else [piece]
                )
            prompts.append(prompt)
        return processor.collate(prompts, options)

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
        return BatchFeature(
            {name: value.numpy() for name, value in inputs.items()} if options.return_tensors == "np" else inputs
        )

    def fitted_row(self, pieces: list[Piece], index: int, options: BatchOptions) -> Row:
        limit = self.settings.context_length
        characters = sum(len(piece.text) for piece in pieces if isinstance(piece, Text))
        if limit and not options.cuts and characters > limit * MOST_CHARACTERS_PER_TOKEN:
            raise InputError(f"Row {index} has {characters} characters, but the model's context is {limit} tokens.")
        row = self.encode(pieces)
        if options.max_length is not None and options.cuts:
            row = row.truncated(options.max_length, index)
        if limit and len(row.ids) > limit:
            raise InputError(f"Row {index} has {len(row.ids)} tokens, but the model's context is {limit}.")
        return row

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


def left_open(pieces: list[Piece]) -> list[Piece]:
    """The prompt without the tokens that close its last answer."""
    closing = max(index for index, piece in enumerate(pieces) if isinstance(piece, Token) and piece.answer)
    return pieces[:closing]
