"""SmolVLM's configs, which have transformers' `idefics3` and `smolvlm` keys, and its published tensor names."""

import os
from typing import Any

from ..checkpoints.layout import CheckpointLayout, siglip_renames
from ..checkpoints.source import Source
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

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
        """The model knows this class alone, so it reads SmolVLM2's type too."""
        stated = Source.of(pretrained_model_name_or_path, keywords).model_type()
        if stated == MMSmolVLM2Config.model_type and cls.model_type != stated:
            return MMSmolVLM2Config.from_pretrained(pretrained_model_name_or_path, **keywords)
        return super().from_pretrained(pretrained_model_name_or_path, **keywords)


class SmolVLM2VisionSection(SiglipSection):
    model_type = "smolvlm_vision"


class MMSmolVLM2Config(MMSmolVLMConfig):
    """The same arithmetic under other names. The published `pad_token_id` lies outside the vocabulary."""

    model_type = "smolvlm"
    architecture = "SmolVLMForConditionalGeneration"
    sub_configs = {"text_config": DecoderConfig, "vision_config": SmolVLM2VisionSection}
    token_names = MMSmolVLMConfig.token_names | {"pad_token_id": "<|im_end|>"}
