"""The models that commands and pipelines take when none is named."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_DRAWING_MODEL = "deepseek-ai/Janus-Pro-1B"
DEFAULT_EDITING_MODEL = "ByteDance-Seed/BAGEL-7B-MoT"
DEFAULT_POINTING_MODEL = "allenai/Molmo-7B-D-0924"
