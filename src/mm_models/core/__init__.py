"""The base config, model and processor, and how checkpoints, pictures and messages are read."""
