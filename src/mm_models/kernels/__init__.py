"""Triton attention, and the native operations of a decoding step on a CPU."""
