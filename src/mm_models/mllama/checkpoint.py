"""Llama 3.2 Vision's published tensor names. transformers has moved its modules since the files were written."""

from ..checkpoints.layout import CheckpointLayout, under

LAYOUT = CheckpointLayout(
    file_renames={
        "language_model.lm_head": "lm_head",
        "language_model.model": "model.language_model",
        "multi_modal_projector": "model.multi_modal_projector",
        "vision_model": "model.vision_model",
    },
    renames={
        "model.multi_modal_projector": "model.connector",
        **under("model.vision_model", {"transformer.layers": "layers", "global_transformer.layers": "global_layers"}),
    },
)
