"""Molmo: overlapping crops, and answers that point."""
