"""SmolVLM's published tensor names."""

from ..checkpoints.layout import CheckpointLayout, siglip_renames

LAYOUT = CheckpointLayout(
    {
        "model.text_model": "model.language_model",
        "model.connector.modality_projection.proj": "model.connector",
        **siglip_renames("model.vision_model"),
    }
)
