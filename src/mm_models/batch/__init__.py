"""Batch runs: an answer or a drawing for every row of some data."""
