"""Tests of the textbook's assumptions against a fitted model, and the models that relax them."""

import math

import torch
from torch import Tensor

from mra_torch.estimation import parameters
from mra_torch.estimation.em import misfit
from mra_torch.estimation.fit import Fit
from mra_torch.estimation.grid import norms
from mra_torch.estimation.likelihood import Likelihood, Statistics, correlate, templates
from mra_torch.estimation.model import NOISE_FLOOR, Model
from mra_torch.estimation.survey import SIGNIFICANT

# Whole shifts are kept unless fractional ones gain this much.
FRACTIONAL_NATS = 8.0
# Variance of the rows' log noise power below which weighting them would gain under 2%.
LEAST_SPREAD = 0.04
TEST_ROWS, FEWEST_ROWS = 2000, 20
# Row means belong to the model while their variance is within this factor of the noise beside them.
BASELINE_FACTOR = 2.0


def residuals(rows: Tensor, model: Model) -> Tensor:
    """Each row's squared distance from the model, in units of the noise."""
    model = model.but(tail=math.inf)
    likelihood = Likelihood(model)
    powers = [misfit(model, likelihood.by_row(chunk))[1] for chunk in likelihood.chunks([rows])]
    return (torch.cat(powers) * model.precision).sum((1, 2))


def tail_of(rows: Tensor, model: Model, forced: bool = False) -> float:
    """Student's ν for the spread of the rows' noise levels; infinite if they are all alike."""
    values = residuals(rows[:TEST_ROWS], model)
    values = values.clamp_min(1e-3 * values.median() + 1e-30).log()
    expected = float(torch.special.polygamma(1, values.new_tensor(model.size / 2)))
    spread = float(values.var(correction=0)) - expected
    if not forced and (
        len(rows) < FEWEST_ROWS * len(model)
        or spread < LEAST_SPREAD + 10 * expected / math.sqrt(len(values))
    ):
        return math.inf
    # The first inverts trigamma(ν / 2). Below the second, each class would gain without bound by
    # fitting one row exactly.
    return max(2 / max(spread, 1e-3) + 1, 3 * len(model) * model.size / len(rows))


def with_class_means(rows: Tensor, model: Model) -> Model:
    """Fill in frequency 0 where it is left out: each class's mean, and the variance about it.

    Regressing on the posteriors is unbiased however uncertain they are. Classes keep a common
    mean unless the difference stands out from the baselines.
    """
    odds = Likelihood(model).class_odds(rows)
    p = odds / odds.sum(1, True)
    means = rows[:, :, 0].real.double()
    centre, gram = means.mean(0), p.T @ p
    ridge = 1e-9 * len(p) * torch.eye(len(model), dtype=p.dtype, device=p.device)
    fitted = torch.linalg.solve(gram + ridge, p.T @ (means - centre))
    total, explained = (means - centre).square().sum(0), (fitted * (gram @ fitted)).sum(0)
    significant = explained * len(p) > (total - explained) * (len(model) - 1) * 2
    fitted = fitted * significant
    variance = (total - p.sum(0) @ fitted.square()) / len(p)
    if float(p.amax(1).mean()) > 0.999:  # the same, without the difference of large numbers
        variance = (means - centre - p @ fitted).square().mean(0)
    signals, noise, out = model.signals.clone(), model.noise.clone(), model.degrees[:, 0] == 0
    signals[:, :, 0] = torch.where(out, centre + fitted, signals[:, :, 0])
    noise[:, 0] = torch.where(out, variance.clamp_min(NOISE_FLOOR), noise[:, 0])
    return model.but(signals=signals, noise=noise)


def with_mean_gain(rows: Tensor, model: Model) -> Model:
    """Scale each signal to its rows' plain average, if weighting them by noise has biased it.

    It has when a row's gain scales its signal along with its noise: quiet rows are then faint too.
    """
    likelihood = Likelihood(model)
    plain = templates(model, likelihood.grid).to(likelihood.templates.dtype)
    sizes, masses, excesses = norms(model, likelihood.grid).to(likelihood.dtype), [], []
    for chunk in likelihood.chunks([rows]):
        posterior = likelihood.posterior(chunk)
        p = posterior.odds / posterior.total[:, None, None]
        masses.append((p * sizes).sum(2))
        excesses.append((p * (correlate(chunk, plain, likelihood.grid) - sizes)).sum(2))
    mass, excess = torch.cat(masses).double(), torch.cat(excesses).double()
    significant = excess.sum(0).abs() > SIGNIFICANT * excess.norm(dim=0)
    gain = 1 + significant * excess.sum(0) / mass.sum(0).clamp_min(1e-300)
    return model.but(
        signals=torch.where(model.degrees > 0, model.signals * gain[:, None, None], model.signals)
    )


def colour_gain(model: Model, count: int) -> float:
    """At most the nats that ``model`` owes to the colour of its noise, over ``count`` rows."""
    return (
        count * float((model.degrees * (model.whitened(model.noise) / model.noise).log()).sum()) / 2
    )


def with_plausible_means(model: Model, varying: Tensor) -> Model:
    """Take frequency 0 back in on the ``varying`` channels where it is no noisier than the rest."""
    # Weighting rows lowers the noise that is fitted, but not the variance of their means.
    expected = model.noise[:, 1] * (1 if model.tail == math.inf else 1 + 4 / model.tail)
    ratio = model.noise[:, 0] / expected
    plausible = varying & (ratio < BASELINE_FACTOR) & (ratio > 1 / BASELINE_FACTOR)
    return with_means_used(model, plausible | (model.degrees[:, 0] > 0))


def with_means_used(model: Model, used: Tensor) -> Model:
    noise = model.noise.clone()
    noise[:, 0] = torch.where(used & (model.degrees[:, 0] == 0), noise[:, 1], noise[:, 0])
    return model.with_means(used).but(noise=noise)


def noise_tests(fit: Fit) -> tuple[bool, bool]:
    """Score tests on a fit with white noise: do the row means stand out, and does the rest?"""
    model = fit.model
    white = parameters.free(model.but(known_noise=False))
    coloured, means = parameters.free(model.but(known_noise=False, coloured=True)), white.clone()
    parameters.split(means, model)[3][:, 0] = parameters.split(coloured, model)[3][:, 0]
    base = fit.gain(white)
    by_means, by_colour = fit.gain(means) - base, fit.gain(coloured) - base
    freed = int(coloured.sum() - white.sum())
    return by_means > colour_nats(len(model.noise)), by_colour - by_means > colour_nats(freed)


def colour_nats(freed: int) -> float:
    """What ``freed`` more variances must gain. By chance they gain half a nat each."""
    return 1.2 * freed + 10


def snapped(model: Model, stats: Statistics) -> Model:
    """The nearest model with whole shifts: each class slid to where its rows' shifts are whole."""
    return model.shifted(stats.echo.angle() / (2 * math.pi)).with_whole_shifts()
