"""Finding, loading and saving checkpoints and adapters."""
