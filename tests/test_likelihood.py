"""The likelihood pass against brute force and autograd."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mra_torch.estimation import parameters
from mra_torch.estimation.em import maximise
from mra_torch.estimation.likelihood import Likelihood, statistics
from mra_torch.estimation.model import Model

import mra_torch as mra
from mra_torch.core.shifts import degrees_of_freedom, phases


def setting(d, fractional, tail):
    torch.manual_seed(d)
    signals = torch.randn(2, 2, d, dtype=torch.float64)
    rows = mra.simulate(signals, 40, 1.0, fractional=fractional).observations
    noise = torch.tensor([[1.3], [0.8]], dtype=torch.float64).expand(2, d // 2 + 1)
    degrees, weights = (
        degrees_of_freedom(d, rows.device).expand(2, -1),
        torch.tensor([0.6, 0.4]).double(),
    )
    model = Model(
        d,
        torch.fft.rfft(signals, norm="ortho"),
        weights,
        noise,
        degrees,
        3 * d if fractional else None,
        tail=tail,
    )
    return rows, model.shifted(torch.tensor([0.3, 0.1]) * fractional)


def brute_force(rows, model):
    points = model.points or model.d
    turned = (
        model.signals[:, None]
        * phases(torch.arange(points).double() * model.d / points, model.d)[:, None]
    )
    centres, variance = torch.fft.irfft(turned, n=model.d, norm="ortho"), model.noise[:, :1]
    distance, size = ((rows[:, None, None] - centres).square() / variance).sum((3, 4)), 2 * model.d
    density = -distance / 2 - size / 2 * math.log(2 * math.pi)
    if (tail := model.tail) < math.inf:
        constant = (
            math.lgamma((tail + size) / 2)
            - math.lgamma(tail / 2)
            - size / 2 * math.log(tail * math.pi)
        )
        density = constant - (tail + size) / 2 * (distance / tail).log1p()
    joint = density - model.d / 2 * variance.log().sum() + (model.weights / points).log()[:, None]
    return joint.logsumexp((1, 2)).sum()


cases = given(st.sampled_from([4, 5, 8, 17]), st.booleans(), st.sampled_from([math.inf, 5.0]))


@cases
def test_likelihood_and_gradient_match_brute_force(d, fractional, tail):
    rows, model = setting(d, fractional, tail)
    coefficients = torch.fft.rfft(rows, norm="ortho")
    stats, free = statistics([coefficients], model), parameters.free(model)
    step = torch.zeros(len(free), dtype=torch.float64, requires_grad=True)
    expected = brute_force(rows, parameters.stepped(model, step))
    expected.backward()
    assert float(stats.log_likelihood) == pytest.approx(expected.item(), rel=1e-5)
    assert torch.allclose(parameters.gradient(model, stats)[free], step.grad[free], atol=2e-3)
    scores = parameters.gradient(model, Likelihood(model).by_row(coefficients.to(torch.complex64)))
    assert torch.allclose(scores.sum(0).double()[free], step.grad[free], atol=2e-3)


@cases
def test_em_raises_the_likelihood(d, fractional, tail):
    rows, model = setting(d, fractional, tail)
    coefficients, values = torch.fft.rfft(rows, norm="ortho"), []
    model = model.but(signals=model.signals / 2)
    for _ in range(4):
        stats = statistics([coefficients], model)
        values.append(float(stats.log_likelihood))
        model = maximise(model, stats)
    assert values == sorted(values)
