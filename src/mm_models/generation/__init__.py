"""Sampling that more than one family uses."""
