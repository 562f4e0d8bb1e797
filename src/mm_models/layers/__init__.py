"""The network parts that every family is built from."""
