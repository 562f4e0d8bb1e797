"""Replays a step's kernels without Python between them."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from ..layers.step import map_tensors

WARM_UP_RUNS = 2
RECORDING = Lock()  # a process can capture only one graph at a time


class CudaGraph:
    """Records `function` for these arguments. Calls must bring tensors of the same shapes.

    It is run more than once on the first inputs, so what it writes must not depend on what it wrote before.
    """

    def __init__(self, function: Callable[..., Tensor], *arguments: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.given = tensors_in(arguments)
        own = map_tensors(arguments, Tensor.clone)
        self.inputs = tensors_in(own)
        self.input_bytes = sum(tensor.nbytes for tensor in self.inputs)
        with RECORDING, torch.cuda.device(self.inputs[0].device):
            # The libraries' first calls cannot be recorded, so they happen before, on another stream.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_RUNS):
                    # New objects around new tensors, or a plan that is remembered now would be missing from the graph.
                    function(*map_tensors(own, Tensor.detach))
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.output = function(*own)

    def __call__(self, *arguments: Any) -> Tensor:
        earlier, self.given = self.given, tensors_in(arguments)
        for recorded, old, new in zip(self.inputs, earlier, self.given, strict=True):
            if new is not old:  # such as the keys of a picture, which are large and stay the same
                recorded.copy_(new)
        self.graph.replay()
        return self.output.clone()  # the next replay overwrites it


def tensors_in(arguments: tuple[Any, ...]) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(arguments, note)
    return found
