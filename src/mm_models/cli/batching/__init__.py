"""The parts of `mm-models batch`. Unlike the command's own module, they import torch."""
