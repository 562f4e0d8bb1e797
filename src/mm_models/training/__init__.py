"""Data sets, collation and LoRA presets."""
