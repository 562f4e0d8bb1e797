"""OpenAI's requests for chat completions and for pictures."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from .fields import MAX_MESSAGES, MAX_TOOLS, ChatMessage, Fields, ImageUrl, Link, Names, links_in
from .refusals import Refusal

MAX_CHOICES = 16
MAX_FLOW_STEPS = 200
MAX_LABELS, MAX_LABEL_CHARACTERS = 1000, 32_000  # in `choices`; the characters are those of all together
# Beside `choices` nothing is generated, so no other field can be honoured.
BESIDE_CHOICES = {
    "model",
    "messages",
    "choices",
    "stream",
    "stream_options",
    "max_tokens",
    "max_completion_tokens",
    "seed",
}

Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Positive = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31), AfterValidator(lambda k: max(k, 0))]  # vLLM's -1 is our 0: no limit
Penalty = Annotated[float, Field(ge=-2, le=2)]
Guidance = Annotated[float, Field(ge=0, le=100)]


class Function(Fields):
    harmless: ClassVar[Names] = ("strict",)  # every schema is enforced

    name: str
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None


class OfferedTool(Fields):
    harmless = ("cache_control",)

    type: Literal["function"]
    function: Function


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
    neutral = {"continuous_usage_stats": (False,)}
    harmless = ("include_obfuscation",)

    include_usage: bool = False


class VideoSampling(Fields):
    num_frames: Positive | None = None
    fps: Annotated[float, Field(gt=0)] | None = None


class MediaOptions(Fields):
    video: VideoSampling = VideoSampling()


class ModelRequest(Fields):
    harmless: ClassVar[Names] = (
        *("user", "safety_identifier", "metadata", "service_tier", "prediction", "moderation", "storage_routing"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id", "keep_alive"),
    )

    model: str | None = None
    n: Choices = 1
    think: bool = False
    media_io_kwargs: MediaOptions = MediaOptions()  # vLLM's

    @property
    def places(self) -> int:
        """The answers or pictures that it has the engine make."""
        return self.n

    def take_urls(self) -> dict[str, str]:
        """Its pictures by their fields. It forgets them, since a data: URL is as large as its file."""
        links = self.links()
        urls = {param: link.url for param, link in links.items()}
        for link in links.values():
            link.url = ""
        return urls

    def links(self) -> Mapping[str, Link]:
        return {}


class AnswerRequest(ModelRequest):
    """What chat completions and responses share."""

    neutral = {"chat_template_kwargs": ({},), "use_beam_search": (False,), "best_of": (1,), "echo": (False,)}
    harmless: ClassVar[Names] = (
        *ModelRequest.harmless,
        "store",
        "skip_special_tokens",
        "spaces_between_special_tokens",
    )

    tool_choice: JsonValue = "auto"  # the engine reads it
    parallel_tool_calls: bool = True
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    ignore_eos: bool = False
    continue_final_message: bool = False
    stream: bool = False


class ChatRequest(AnswerRequest):
    neutral = AnswerRequest.neutral | {
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none", "auto"),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[OfferedTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)] = []
    logprobs: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    choices: Annotated[list[str], Field(min_length=2, max_length=MAX_LABELS, fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None  # vLLM's clients send it with `continue_final_message`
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
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message."
            raise Refusal(message, "add_generation_prompt")
        return self

    @model_validator(mode="after")
    def can_choose(self) -> Self:
        if self.choices is None:
            return self
        if sum(map(len, self.choices)) > MAX_LABEL_CHARACTERS:
            raise Refusal(f"choices may have {MAX_LABEL_CHARACTERS} characters in all.", "choices")
        for name, value in self.model_dump(exclude=BESIDE_CHOICES, exclude_defaults=True).items():
            if (name, value) not in (("temperature", 0), ("top_p", 1), ("add_generation_prompt", True)):
                raise Refusal(f"With choices nothing is generated. Leave out {name}.", name)
        return self

    def links(self) -> Mapping[str, ImageUrl]:
        return links_in({f"messages[{turn}].content": message.content for turn, message in enumerate(self.messages)})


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
    best_of: Choices | None = None
    size: str = "auto"
    seed: Annotated[int, Field(ge=0, le=2**62)] | None = None
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"

    @property
    def places(self) -> int:
        return self.best_of or self.n

    @model_validator(mode="after")
    def draws_enough(self) -> Self:
        if self.places < self.n:
            raise Refusal(f"best_of must be at least n, which is {self.n}.", "best_of")
        return self


class ImageReference(Link):
    url: str = Field(alias="image_url")


class EditRequest(ImageRequest):
    images: Annotated[list[ImageReference], Field(min_length=1, fail_fast=True)]

    def links(self) -> Mapping[str, ImageReference]:
        return {f"images[{index}]": image for index, image in enumerate(self.images)}
