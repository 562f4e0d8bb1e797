"""Data sets, collation, LoRA presets, the feature cache, fine-tuning and evaluation."""
