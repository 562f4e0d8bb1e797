"""Data sets as users keep them, read as conversations."""
