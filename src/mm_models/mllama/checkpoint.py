"""Llama 3.2 Vision's published tensor names."""

from ..checkpoints.layout import CheckpointLayout, under

LAYOUT = CheckpointLayout(
    {
        "language_model.lm_head": "lm_head",
        "language_model.model": "model.language_model",
        "multi_modal_projector": "model.connector",
        "vision_model": "model.vision_model",
        **under("model.vision_model", {"transformer.layers": "layers", "global_transformer.layers": "global_layers"}),
    }
)
