"""OpenAI's messages, and how any field is read: it is honoured, or cannot matter, or is refused by name."""

import json
from collections.abc import Mapping, Sequence
from typing import IO, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from .refusals import Refusal

MAX_MESSAGES = 2048
MAX_TOOLS = 512

Names = tuple[str, ...]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # Unsupported fields, with the values that ask for nothing. Many clients always send them.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that cannot change the answer, whatever their value.
    harmless: ClassVar[Names] = ()

    @model_validator(mode="before")
    @classmethod
    def without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if name in cls.model_fields or name not in cls.harmless}
        return {name: value for name, value in kept.items() if value not in (None, *cls.neutral.get(name, ()))}

    @classmethod
    def read(cls, given: Any, strict: bool = True) -> Self:
        """A form holds only strings, so it cannot be read strictly."""
        try:
            return cls.model_validate(given, strict=strict)
        except ValidationError as invalid:
            # An object of an unknown type has many faults, of which that is the cause.
            first, *_ = faults = invalid.errors()
            fault = next((it for it in faults if it["loc"] == (*first["loc"][:-1], "type")), first)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
        if fault["type"] == "extra_forbidden":
            raise Refusal(f"This server does not support {param}.", param, code="unsupported_parameter")
        cause = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
        raise Refusal(f"{param or 'The body'}: {cause.removeprefix('Value error, ')}.", param or None)

    @classmethod
    def read_json(cls, body: IO[bytes]) -> Self:
        try:
            given = json.load(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not valid JSON: {error}.") from None
        return cls.read(given)


class Link(Fields):
    """A file of the request. It stands for one picture or, if it proves to be a document, for each page."""

    url: str
    pictures: int = 1

    @field_validator("pictures")
    @classmethod
    def is_not_the_clients(cls, _: int) -> int:
        raise ValueError("The server counts a file's pictures itself")


class ImageUrl(Link):
    detail: Literal["auto", "low", "high", "original"] = "auto"


class File(ImageUrl):
    harmless = ("filename",)

    url: str = Field(alias="file_data")

    @model_validator(mode="before")
    @classmethod
    def is_sent_along(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("file_id"):
            raise ValueError("This server stores no files. Send the content as file_data, in place of file_id")
        return given

    @field_validator("url")
    @classmethod
    def bare_base64(cls, given: str) -> str:
        return given if ":" in given[:8] else f"data:;base64,{given}"


class VideoUrl(ImageUrl):
    detail: Literal["auto"] = "auto"


class Part(Fields):
    harmless: ClassVar[Names] = ("cache_control", "prompt_cache_breakpoint")

    type: Literal["text", "image_url", "file", "video_url"]
    text: str | None = None
    image_url: ImageUrl | None = None
    file: File | None = None
    video_url: VideoUrl | None = None

    @property
    def link(self) -> ImageUrl | None:
        return self.image_url or self.file or self.video_url

    @model_validator(mode="before")
    @classmethod
    def refusal_as_text(cls, given: Any) -> Any:
        is_refusal = isinstance(given, dict) and given.get("type") == "refusal"
        return {"type": "text", "text": given.get("refusal")} if is_refusal else given

    @field_validator("image_url", "video_url", mode="before")
    @classmethod
    def bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def holds_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"A part of type {self.type} holds the field {self.type} and no other")
        return self


class CalledFunction(Fields):
    harmless = ("parsed_arguments",)  # OpenAI's client adds it, beside the same as text

    name: str
    arguments: str = ""


class Call(Fields):
    harmless = ("index",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Fields):
    # Clients add these to an answer, and send it back.
    harmless = ("parsed", "annotations", "provider_specific_fields", "cache_control")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    name: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[Call], Field(max_length=MAX_MESSAGES, fail_fast=True, default_factory=list)]
    function_call: CalledFunction | None = None  # the older form of one call
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def bare_text(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def says_something(self) -> Self:
        if self.role in ("system", "developer", "user") and not self.content:
            raise ValueError(f"A {self.role} message needs content")
        return self


def links_in(contents: Mapping[str, Sequence[Part]]) -> dict[str, ImageUrl]:
    return {
        f"{param}[{place}].{part.type}": part.link
        for param, parts in contents.items()
        for place, part in enumerate(parts)
        if part.link
    }
