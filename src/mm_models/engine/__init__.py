"""Continuous batching: many requests share each decoding step."""
