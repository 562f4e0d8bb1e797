"""SmolVLM's config: transformers' `idefics3` keys."""

from ..core.config import DecoderConfig, MultimodalConfig, SiglipSection


class SmolVLMVisionSection(SiglipSection):
    model_type = "idefics3_vision"


class MMSmolVLMConfig(MultimodalConfig):
    model_type = "idefics3"
    architecture = "Idefics3ForConditionalGeneration"
    sub_configs = {"text_config": DecoderConfig, "vision_config": SmolVLMVisionSection}
    token_names = {"image_token_id": "<image>", "eos_token_id": "<end_of_utterance>"}

    text_config: DecoderConfig = None  # type: ignore[assignment]
    vision_config: SmolVLMVisionSection = None  # type: ignore[assignment]
    image_token_id: int | None = None
    scale_factor: int = 2  # this many patches a side merge into one token
