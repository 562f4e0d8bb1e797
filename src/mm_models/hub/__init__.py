"""Everything that faces transformers' registries and the Hub."""
