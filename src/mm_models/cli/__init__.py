"""The `mm-models` command."""
