"""From pictures and messages to the tensors that a model takes."""
