"""Replays a step's kernels without Python between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layers.step import map_tensors

WARM_UP_RUNS = 2


class CudaGraph:
    """Records `function` at the first call. Later calls must bring tensors of the same shapes.

    It is run more than once on the first inputs, so what it writes must not depend on what it wrote before.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.graph = function, torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []

    def __call__(self, *arguments: Any) -> Tensor:
        if self.inputs:
            recorded = iter(self.inputs)
            map_tensors(arguments, lambda tensor: next(recorded).copy_(tensor))
        else:
            self.record(map_tensors(arguments, self.keep))
        self.graph.replay()
        return self.output.clone()  # the next replay overwrites it

    def keep(self, tensor: Tensor) -> Tensor:
        self.inputs.append(tensor.clone())
        return self.inputs[-1]

    def record(self, arguments: tuple[Any, ...]) -> None:
        with torch.cuda.device(self.inputs[0].device):
            # Compiling and the libraries' first calls cannot be recorded, so they happen before, on another stream.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_RUNS):
                    self.function(*arguments)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.graph, stream=stream):
                self.output = self.function(*arguments)
