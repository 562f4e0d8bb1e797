"""Flow-GRPO's noisy steps (Liu et al., 2025): an SDE with the flow's marginals, so that a step has a likelihood."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..generation.sampling import normal


class NoisyStep(NamedTuple):
    time: Tensor
    duration: Tensor
    sigma: Tensor

    @classmethod
    def of(cls, times: Tensor, index: int, noise_level: float) -> Self:
        time = times[index]
        signal = 1 - times[max(index, 1)]  # at time 1 there is none, so the next time stands in
        return cls(time, time - times[index + 1], noise_level * (time / signal).sqrt())

    @property
    def deviation(self) -> Tensor:
        return self.sigma * self.duration.sqrt()

    def mean(self, latents: Tensor, velocity: Tensor) -> Tensor:
        """Euler's step, less the share of the predicted noise that the new noise replaces."""
        predicted_noise = latents + (1 - self.time) * velocity
        return latents - self.duration * (velocity + self.sigma**2 / (2 * self.time) * predicted_noise)


class Transition(NamedTuple):
    step: NoisyStep
    before: Tensor  # (rows, columns, features)
    after: Tensor


@dataclass
class Exploration:
    """The noisy steps of one picture."""

    noise_level: float
    window: range
    generator: torch.Generator | None
    transitions: list[Transition] = field(default_factory=list)

    @classmethod
    def among(cls, steps: int, size: int, noise_level: float, generator: torch.Generator | None) -> Self:
        """The window lies in the first half if it fits, since rounding swamps a likelihood at low noise."""
        device = "cpu" if generator is None else generator.device
        first = int(torch.randint(max(steps // 2 - size, 0) + 1, (), generator=generator, device=device))
        return cls(noise_level, range(first, first + size), generator)

    def take_step(self, times: Tensor, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        step = NoisyStep.of(times, index, self.noise_level)
        after = step.mean(latents, velocity) + step.deviation * normal(latents.shape, self.generator, latents.device)
        self.transitions.append(Transition(step, latents, after))
        return after


class FlowLikelihood(NamedTuple):
    """A Gaussian for each noisy step, one picture's after another. Figures are means over the latents, not sums."""

    transitions: list[Transition]
    means: list[Tensor]
    pictures: int

    @property
    def log_probs(self) -> Tensor:
        """Without the terms that no weight changes."""
        return -self.distances_to([transition.after for transition in self.transitions])

    def kl(self, reference: Self) -> Tensor:
        return self.distances_to(reference.means)

    def distances_to(self, points: list[Tensor]) -> Tensor:  # (pictures, noisy steps)
        distances = [
            (point - mean).square().mean() / (2 * transition.step.deviation**2)
            for transition, mean, point in zip(self.transitions, self.means, points, strict=True)
        ]
        return torch.stack(distances).view(self.pictures, -1)
