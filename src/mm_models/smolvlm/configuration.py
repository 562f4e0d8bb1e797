"""SmolVLM's config, which has transformers' `idefics3` keys, and its published tensor names."""

from ..checkpoints.layout import CheckpointLayout, siglip_renames
from ..core.config import DecoderConfig, MultimodalConfig, SiglipSection

LAYOUT = CheckpointLayout(
    {
        "model.text_model": "model.language_model",
        "model.connector.modality_projection.proj": "model.connector",
        **siglip_renames("model.vision_model"),
    }
)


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
