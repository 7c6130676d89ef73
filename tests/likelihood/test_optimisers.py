"""EM, mini-batch EM and Newton's method, from a poor start, on rows with each part and operator."""

from dataclasses import replace
from itertools import islice, pairwise

import pytest
import torch
from brute_force import FEATURES, Case

from mra_torch.assumptions.prior import PowerLawPrior
from mra_torch.data.rows import Rows
from mra_torch.likelihood import parameters
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import improvement, m_step, minibatch_em
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.optimisers import by_newton
from mra_torch.model import silent

CASES = [Case(10, frozenset([x])) for x in FEATURES] + [Case(10, frozenset(FEATURES), "ctf")]
CASES += [Case(9), Case(10, frozenset({"fractional", "student"}), "mask")]
each = pytest.mark.parametrize(
    "case", CASES, ids=lambda x: "-".join([*sorted(x.features), x.operator])
)


def setting(case, n):
    """The truth, rows from it, and a start with faint signals, wrong weights and thrice the noise."""
    truth = case.model()
    noise = replace(truth.noise, variance=3 * truth.noise.variance)
    start = replace(truth, signals=0.6 * truth.signals, weights=truth.weights.flip(0), noise=noise)
    return truth, case.batch(truth, n), start


def log_likelihood(model, batch):
    return float(statistics([batch], model).log_likelihood)


def em(model, batch):
    while True:
        stats = statistics([batch], model)
        updated = m_step(model, stats)
        yield float(stats.log_likelihood), improvement(model, updated, stats)
        model = updated


@each
def test_em_gains_what_it_promises_and_passes_the_truth(case):
    truth, batch, start = setting(case, 600)
    steps = list(islice(em(start, batch), 40))
    for (before, promised), (after, _) in pairwise(steps):
        assert after - before > ("student" not in case.features) * 0.9 * promised - 0.05
    assert steps[0][0] + 500 < log_likelihood(truth, batch) < steps[-1][0]


@each
def test_one_epoch_of_minibatch_em_gets_near_the_truth(case):
    truth, batch, start = setting(case, 6000)
    models = truth, minibatch_em(start, batch.split(200)), start
    best, online, first = (log_likelihood(model, batch) for model in models)
    assert best - online < 0.05 * (best - first)


def test_minibatch_em_that_forgets_nothing_is_one_m_step_if_rows_align_surely():
    truth, batch, _ = setting(Case(24), 1000)
    start = replace(truth, signals=0.9 * truth.signals)
    online, whole = (
        minibatch_em(start, batch.split(100), 1),
        m_step(start, statistics([batch], start)),
    )
    assert torch.allclose(online.signals, whole.signals, atol=1e-5)
    assert torch.allclose(online.noise.variance, whole.noise.variance, rtol=1e-4)


@each
def test_newton_converges_to_within_its_error_bars(case):
    truth, batch, start = setting(case, 3000)
    fit = by_newton(start, Rows(batch), 60, 0, silent)
    assert fit.converged
    assert float(fit.gradient @ (fit.covariance @ fit.gradient)) / 2 < 0.5
    if not truth.group.continuous:  # Otherwise the signals are free to slide.
        error = (fit.estimate.signals - truth.signals).abs().square()
        assert 0.4 < float((error / fit.variance)[:, truth.noise.dof > 0].mean()) < 2.5


def test_the_prior_enters_the_objective_and_its_gradient_as_a_normal_density():
    model, batch, _ = setting(Case(8), 50)
    variance = torch.rand(model.signals.shape).double() + 0.1
    flat = Fit.around(model, statistics([batch], model), batch, 0)
    fit = replace(flat, model=replace(model, prior=PowerLawPrior(variance)))
    parts = torch.view_as_real(model.signals).clone().requires_grad_()
    density = torch.distributions.Normal(0, (variance / model.noise.dof).sqrt()[..., None])
    expected = (density.log_prob(parts) - density.log_prob(torch.zeros(()))).sum()
    expected.backward()
    assert fit.objective - flat.objective == pytest.approx(expected.item())
    assert torch.allclose(parameters.split(fit.gradient - flat.gradient, model)[0], parts.grad)
