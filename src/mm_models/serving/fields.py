"""The fields of OpenAI's requests that are honoured. Any other is refused by name."""

import json
from collections.abc import Mapping
from typing import IO, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from .refusals import Refusal

MAX_CHOICES = 16
MAX_MESSAGES = 2048
MAX_FLOW_STEPS = 200

Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Positive = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31), AfterValidator(lambda k: max(k, 0))]  # vLLM's -1 is our 0: no limit
Penalty = Annotated[float, Field(ge=-2, le=2)]
Guidance = Annotated[float, Field(ge=0, le=100)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # Unsupported fields, with the values that ask for nothing. Many clients always send them.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that cannot change the answer, whatever their value.
    harmless: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if name not in cls.harmless}
        return {name: value for name, value in kept.items() if value not in (None, *cls.neutral.get(name, ()))}

    @classmethod
    def read(cls, given: Any, strict: bool = True) -> Self:
        """A form holds only strings, so it cannot be read strictly."""
        try:
            return cls.model_validate(given, strict=strict)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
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


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class Part(Fields):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def holds_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"A part of type {self.type} holds the field {self.type} and no other")
        return self


class ChatMessage(Fields):
    neutral = {"tool_calls": ([],), "annotations": ([],)}
    harmless = ("parsed",)  # OpenAI's client adds it to an answer, beside the same as text

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]

    @field_validator("content", mode="before")
    @classmethod
    def bare_text(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # every schema is enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type json_schema and the field json_schema go together")
        return self

    @property
    def enforced(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)

    include_usage: bool = False


class ModelRequest(Fields):
    harmless = (
        *("user", "safety_identifier", "metadata", "service_tier", "prediction", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "moderation"),
    )

    model: str | None = None
    n: Choices = 1
    think: bool = False

    def take_urls(self) -> dict[str, str]:
        """Its pictures by their fields. It forgets them, since a data: URL is as large as its file."""
        links = self.links()
        urls = {param: link.url for param, link in links.items()}
        for link in links.values():
            link.url = ""
        return urls

    def links(self) -> Mapping[str, "ImageUrl | ImageReference"]:
        return {}


class ChatRequest(ModelRequest):
    neutral = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "store": (False,),
        "modalities": (["text"],),
        "skip_special_tokens": (True, False),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def bare_stop(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        if self.stop and self.response_format.enforced is not None:
            raise Refusal("response_format decides where the answer ends. Leave out stop.", "stop")
        return self

    def links(self) -> Mapping[str, ImageUrl]:
        return {
            f"messages[{turn}].content[{place}].image_url": part.image_url
            for turn, message in enumerate(self.messages)
            for place, part in enumerate(message.content)
            if part.image_url
        }


class DrawingSettings(Fields):
    """These go to `generate_images` under their own names."""

    guidance_scale: Guidance | None = None
    image_guidance_scale: Guidance | None = None
    num_inference_steps: Annotated[int, Field(ge=1, le=MAX_FLOW_STEPS)] | None = None
    step_cache: bool = False
    temperature: Annotated[float, Field(ge=0.01, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: TopK | None = None


class ImageRequest(ModelRequest, DrawingSettings):
    neutral = {"quality": ("auto", "standard"), "background": ("auto", "opaque"), "stream": (False, "false")}

    prompt: Annotated[str, Field(min_length=1)]
    size: str = "auto"
    seed: Annotated[int, Field(ge=0, le=2**62)] | None = None
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"


class ImageReference(Fields):
    url: str = Field(alias="image_url")


class EditRequest(ImageRequest):
    images: Annotated[list[ImageReference], Field(min_length=1, fail_fast=True)]

    def links(self) -> Mapping[str, ImageReference]:
        return {f"images[{index}]": image for index, image in enumerate(self.images)}
