"""Janus-Pro: SigLIP to understand, VQ codes to draw."""
