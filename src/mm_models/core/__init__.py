"""The base config and models, and what a family declares."""
