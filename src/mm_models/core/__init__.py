"""The base config and models."""
