"""Attention and the fused decoding step, in Triton."""
