"""Each part, and their combinations, against one brute-force likelihood."""

import itertools
from dataclasses import replace

import brute_force
import pytest
import torch
from brute_force import FEATURES, FOR_ROWS, Case
from hypothesis import given
from hypothesis import strategies as st

import mra_torch as mra
from mra_torch.assumptions.gain import NormalGain
from mra_torch.assumptions.outliers import SampleOutliers
from mra_torch.assumptions.shift_distribution import PSEUDOCOUNT, CoupledDistribution
from mra_torch.likelihood import parameters
from mra_torch.likelihood.e_step import Likelihood, statistics
from mra_torch.likelihood.information import fisher
from mra_torch.model import Batch, Mask

OPERATORS = ("identity", "ctf", "mask")
SUBSETS = [x for r in range(len(FEATURES) + 1) for x in itertools.combinations(FEATURES, r)]


def check(case):
    model = case.model()
    batch, likelihood = case.batch(model, 9), Likelihood(model, torch.float64)
    chunk = likelihood.project(batch)
    posterior, joint = (
        likelihood.e_step(likelihood.terms(chunk)),
        brute_force.log_joint(model, batch),
    )
    assert torch.allclose(posterior.log_likelihood, joint.logsumexp((1, 2)), rtol=0, atol=1e-9)
    assert torch.allclose(posterior.responsibilities.flatten(1), joint.flatten(1).softmax(1))

    free = parameters.free(model)
    step = torch.zeros(len(free), dtype=torch.float64, requires_grad=True)
    brute_force.log_likelihood(parameters.stepped(model, step), batch).sum().backward()
    summed = parameters.gradient(model, likelihood.summed([(chunk, posterior)]))
    scores = parameters.gradient(model, likelihood.by_row(batch)).sum(0)
    for found in (summed, scores):
        assert torch.allclose(found[free], step.grad[free], atol=1e-8)
    quick = statistics([batch[:4], batch[4:]], model).log_likelihood  # in float32, and in two parts
    assert float(quick) == pytest.approx(float(posterior.log_likelihood.sum()), abs=1e-3)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("d", [5, 6])
def test_every_combination_of_parts(d, operator):
    for features in SUBSETS:
        check(Case(d, frozenset(features), operator))


@pytest.mark.parametrize("operator", ["identity", "mask"])
@pytest.mark.parametrize("others", [(), ("fractional", "learned", "coloured"), FEATURES])
def test_every_combination_of_reflections_and_frames(others, operator):
    for chosen in itertools.product([False, True], repeat=len(FOR_ROWS)):
        check(Case(8, frozenset([*others, *itertools.compress(FOR_ROWS, chosen)]), operator))


@given(
    st.integers(2, 19),
    st.frozensets(st.sampled_from(FEATURES + FOR_ROWS)),
    st.sampled_from(OPERATORS),
    st.integers(1, 3),
)
def test_any_size(d, features, operator, channels):
    features -= set(FOR_ROWS) if operator == "ctf" else set()
    check(Case(d, features - ({"fractional"} if d < 5 else set()), operator, channels))


def test_a_mask_in_white_noise_is_the_density_of_the_samples_present_whatever_fills_the_gaps():
    case = Case(7, operator="mask")
    model = case.model()
    batch = case.batch(model, 10)
    rows, present = torch.fft.irfft(batch.coefficients, n=7, norm="ortho"), batch.operator.present
    noise = torch.distributions.Normal(brute_force.orbit(model), model.noise.variance[:, :1].sqrt())
    joint = (noise.log_prob(rows[:, None, None]) * present[:, None, None]).sum((3, 4))
    expected = (joint + brute_force.log_prior(model)).logsumexp((1, 2)).sum()
    filled = Batch(torch.fft.rfft(rows + 9 * ~present, norm="ortho"), Mask(present))
    assert float(statistics([filled], model).log_likelihood) == pytest.approx(float(expected))


def test_weighting_outliers_comes_close_to_their_exact_likelihood():
    case = Case(24, channels=1)
    model = replace(case.model(), outliers=SampleOutliers(0.05, 8.0))
    rows = torch.fft.irfft(case.batch(model, 50).coefficients, norm="ortho")
    rows += 10 * (torch.rand_like(rows) < 0.05)
    level = model.noise.variance[0, 0].sqrt()
    left = rows[:, None, None] - brute_force.orbit(model)
    core, tail = torch.distributions.Normal(0, level), torch.distributions.Cauchy(0, 8 * level)
    joint = (0.95 * core.log_prob(left).exp() + 0.05 * tail.log_prob(left).exp()).log().sum((3, 4))
    exact = (joint + brute_force.log_prior(model)).logsumexp((1, 2))
    likelihood = Likelihood(model, torch.float64)
    chunk = likelihood.project(Batch(torch.fft.rfft(rows, norm="ortho")))
    gaps = exact - likelihood.e_step(likelihood.terms(chunk)).log_likelihood
    assert gaps.min() > -0.1
    assert gaps.abs().median() < 0.01


def test_coupled_shift_probabilities_have_their_gradient():
    case = Case(6, frozenset({"fractional", "learned", "mirror"}))
    model = case.model()
    model = replace(
        model, shift_distribution=CoupledDistribution(model.shift_distribution.probabilities)
    )
    batch, step = case.batch(model, 20), parameters.free(model).double().zero_().requires_grad_()
    brute_force.log_likelihood(parameters.stepped(model, step), batch).sum().backward()
    found = parameters.gradient(model, statistics([batch], model))
    assert torch.allclose(
        *(parameters.split(x, model).shifts for x in (found, step.grad)), atol=1e-3
    )


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_other_parts_m_steps_follow_the_gradient(operator):
    case = Case(6, frozenset({"fractional", "learned", "gain"}), operator)
    model = case.model()
    batch = case.batch(model, 30)
    stats, spread = statistics([batch], model), torch.tensor(0.1).double().requires_grad_()
    shares = model.shift_distribution.probabilities.clone().requires_grad_()
    distribution = replace(model.shift_distribution, probabilities=shares)
    moving = replace(model, gain=NormalGain(spread), shift_distribution=distribution)
    brute_force.log_likelihood(moving, batch).sum().backward()
    counts = shares * shares.grad + PSEUDOCOUNT
    found = model.shift_distribution.updated(stats).probabilities
    assert torch.allclose(found, counts / counts.sum(1, True), atol=1e-5)
    expected = 0.1 + 2 * 0.1**2 * float(spread.grad) / 30
    assert model.gain.updated(stats).variance == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("features", "operator"), [((), "mask"), (FEATURES, "identity"), (FEATURES, "ctf")]
)
def test_the_information_is_the_covariance_of_the_scores_of_independent_rows(features, operator):
    case = Case(6, frozenset(features), operator, channels=1)
    model = case.model()
    batch, free = case.batch(model, 20_000), parameters.free(model)
    likelihood = Likelihood(model)
    scores = [parameters.gradient(model, likelihood.by_row(x)) for x in batch.split(2000)]
    expected = torch.cat(scores).double().square().mean(0)
    assert torch.allclose(
        fisher(model, 20_000, 400, 0, batch).diagonal[free], expected[free], rtol=0.15
    )


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("d", [21, 24])
@pytest.mark.parametrize("others", [(), FEATURES, FOR_ROWS])
def test_windows_on_a_fine_grid_hold_all_of_the_posterior(others, d, operator):
    others = ("learned",) if (operator, others) == ("ctf", FOR_ROWS) else others
    case = Case(d, frozenset(["fractional", *others]), operator)
    model = case.model()
    model = replace(model, signals=20 * model.signals).regridded()
    # The window cuts the tails of a row that is several times noisier or fainter than the rest.
    batch = replace(case, features=case.features - {"student", "gain"}).batch(model, 12)
    windows, whole = (Likelihood(model, torch.float64, whole=x) for x in (False, True))
    assert windows.project(batch).group.size < model.group.size / 10
    found, expected = (
        x.summed((y, x.e_step(x.terms(y))) for y in x.chunks([batch])) for x in (windows, whole)
    )
    for ours, theirs in zip(vars(found).values(), vars(expected).values(), strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    scores = (parameters.gradient(model, x.by_row(batch)) for x in (windows, whole))
    assert torch.allclose(*scores, rtol=1e-3, atol=1e-2)


def test_rows_that_show_few_samples_are_scored_on_the_whole_grid():
    rows = mra.simulate(torch.randn(2, 64), 600, 0.1, fractional=True).observations
    result, short = mra.recover(rows, 2), rows.clone()
    short[::2, 10:] = torch.nan
    whole, found = result.assign(rows), result.assign(short)
    assert torch.equal(found.labels, whole.labels)
    assert ((found.shifts - whole.shifts + 32) % 64 - 32).abs().max() < 0.5
