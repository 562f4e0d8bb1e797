"""Fast paths that take plain tensors. Nothing here imports Triton before a kernel is asked for."""
