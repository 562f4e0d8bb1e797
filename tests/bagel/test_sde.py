"""Flow-GRPO's noisy step, against figures computed from the paper's formulas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mm_models.bagel.latents import shifted
from mm_models.bagel.sde import Exploration, FlowLikelihood, NoisyStep, Transition

TIMES = shifted(torch.linspace(1, 0, 15), 3.0)


@pytest.mark.parametrize(("index", "wanted"), [(0, (8.2219, 1.3, 0.155)), (6, (2.6, 0.5814, 0.78875))])
def test_sigma_deviation_and_mean(index, wanted):
    step = NoisyStep.of(TIMES, index, 1.3)
    found = step.sigma, step.deviation, step.mean(torch.ones(()), torch.zeros(()))
    assert tuple(map(float, found)) == pytest.approx(wanted, abs=5e-5)


def test_noisy_steps_keep_the_flows_marginals():
    """For latents from N(0, 1) the velocity is known, and the variance at time t is t² + (1 - t)²."""
    times, generator = torch.linspace(0.8, 0.4, 201), torch.Generator().manual_seed(0)
    latents = torch.randn(20000, generator=generator) * 0.68**0.5
    exploration = Exploration(1.3, range(200), generator)
    for index, time in enumerate(times[:-1]):
        velocity = (2 * time - 1) / (time**2 + (1 - time) ** 2) * latents
        latents = exploration.take_step(times, index, latents, velocity)
    assert float(latents.var()) == pytest.approx(0.52, rel=0.04)


def test_the_likelihood_and_the_divergence_are_a_gaussians():
    step, (after, mean, other) = NoisyStep.of(TIMES, 3, 0.7), torch.randn(3, 2, 2, 4).double()
    ours, reference = (FlowLikelihood([Transition(step, after, after)], [own], 1) for own in (mean, other))
    first, second = (torch.distributions.Normal(own, step.deviation.double()) for own in (mean, other))
    log_ratio = (first.log_prob(after) - second.log_prob(after)).mean()
    assert float(ours.log_probs - reference.log_probs) == pytest.approx(float(log_ratio), rel=1e-5)
    assert float(ours.kl(reference)) == pytest.approx(float(torch.distributions.kl_divergence(first, second).mean()))


@given(st.integers(1, 50), st.integers(1, 50))
def test_the_window_moves_within_the_first_half_where_it_fits(steps, size):
    size = min(size, steps)
    windows = {Exploration.among(steps, size, 1.0, torch.Generator().manual_seed(seed)).window for seed in range(12)}
    assert all(len(window) == size and window.start >= 0 and window.stop <= max(steps // 2, size) for window in windows)
    assert (len(windows) > 1) == (size < steps // 2)
