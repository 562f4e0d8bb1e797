"""TaylorSeer (Liu et al., 2025): the decoder's output changes smoothly along the flow, so most steps extrapolate it."""

import math

from torch import Tensor

WARM_UP_STEPS = 5  # all computed
INTERVAL = 3  # afterwards one step in so many is computed
HIGHEST_ORDER = 6


class TaylorSeries:
    """The last layer's output for one picture under one context, as a function of the step."""

    def __init__(self) -> None:
        self.step = self.last_computed = 0
        self.derivatives: list[Tensor] = []  # finite differences; the first is the output itself

    @property
    def must_compute(self) -> bool:
        return self.step < WARM_UP_STEPS or self.step - self.last_computed >= INTERVAL

    def record(self, output: Tensor) -> Tensor:
        earlier = self.derivatives[:HIGHEST_ORDER] if self.step >= WARM_UP_STEPS - 1 else []
        self.derivatives = [output.float()]
        for old in earlier:
            self.derivatives.append((self.derivatives[-1] - old) / (self.step - self.last_computed))
        self.last_computed, self.step = self.step, self.step + 1
        return output

    def extrapolate(self) -> Tensor:
        distance, self.step = self.step - self.last_computed, self.step + 1
        first, *rest = (term * distance**order / math.factorial(order) for order, term in enumerate(self.derivatives))
        return sum(rest, first)
