"""The native decoding step and matrix product, in C++."""
