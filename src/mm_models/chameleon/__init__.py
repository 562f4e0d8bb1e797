"""Chameleon and Anole: text and image codes in one vocabulary."""
