"""Quick tests of whether one class more, or one fewer, would do better than a fit."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS
from mra_torch.assumptions.together import relaxed
from mra_torch.core.shifts import real_irfft
from mra_torch.data.rows import Rows
from mra_torch.likelihood.e_step import statistics
from mra_torch.likelihood.em import reachable
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.optimisers import by_newton
from mra_torch.likelihood.patterns import explains
from mra_torch.metrics.signals import rho
from mra_torch.model import Model, silent
from mra_torch.moments.fit import Solution
from mra_torch.selection.solver import Solver
from mra_torch.starts.band import resized

# A class that holds two signals shows a pattern in this share of the rows that the BIC would need.
PATTERN_SHARE = 1 / 5
SEEN_SHARE = 1 / 3  # Each quick test shows more than this of a class's evidence. Tuned.
# Above this SNR a rare class can hide from the invariants, so a trial of so many passes is made. Tuned.
HIDING_SNR, TRIAL_PASSES = ALIGNABLE_SNR / 2, 10
IN_THE_MOMENT_FIT = {"shifts", "noise", "baseline", "prior"}


def separations(fit: Fit, any_gain: bool = False) -> Tensor:
    """For each pair of classes, their squared distance over its sampling variance."""
    model, count = fit.estimate, fit.model.num_classes
    variants = model.reflections.variants(model.signals, model.d, model.row_length)
    signals = real_irfft(variants * model.noise.whitening, n=model.d, norm="ortho")
    signals = signals.unflatten(0, (len(model), -1))
    variances = (fit.variance * model.noise.precision).sum((1, 2))
    if any_gain:
        sizes = signals[:, 0].square().sum((1, 2)).clamp_min(1e-300)
        signals, variances = signals / sizes.sqrt()[:, None, None, None], variances / sizes
    distances = [
        rho(signals, x, fractional=True, channels=True).amin(1) for x in signals[:count, 0]
    ]
    ratios = torch.stack(distances).square() / (variances[:count, None] + variances)
    ratios.diagonal().fill_(math.inf)
    return ratios


def class_price(fit: Fit) -> float:
    """The nats that the BIC asks for a class."""
    return fit.effective_parameters / fit.model.num_classes * math.log(fit.count) / 2


class Hint(NamedTuple):
    """What a quick test says of a count beside a fit's; by default, nothing."""

    worse_by: float | None = None  # about so many nats in the BIC, if that is sure
    start: Model | None = None  # with a class that the fit lacks


def _for_one_more(gain: float, price: float, start: Model | None = None) -> Hint:
    return Hint(price - max(gain, 0)) if gain < SEEN_SHARE * price else Hint(start=start)


def _by_pilot(solver: Solver, fit: Fit, count: int) -> Hint:
    """For rows that align. A missing class shows as a pattern, or if it is rare as stray rows."""
    model, rows, price = fit.estimate, int(PATTERN_SHARE * fit.count), class_price(fit)
    sample, searches = solver.rows.sample, solver.starts.searches
    if not explains(model, sample[: max(TEST_ROWS, rows)]):
        return Hint()
    if count < model.num_classes:
        some = Rows(sample[: 4 * TEST_ROWS])
        loss = reachable(model, some) - reachable(searches.with_one_fewer(model), some)
        return Hint(loss * fit.count / some.count - price) if loss > 2 * price else Hint()
    grown = searches.with_strays(model)
    ours, theirs = (statistics([sample], x).log_likelihood for x in (grown, model))
    # The new class was fitted to some of these rows, and gains half a nat for each parameter by that.
    return _for_one_more(float(ours - theirs) - model.dimension / 2, price, grown)


def _by_trial(solver: Solver, fit: Fit, count: int) -> Hint:
    """By a few Newton steps from the moment fit."""
    if (found := solver.starts.loosest(count)) is None:
        return Hint()
    model = resized(found.model, solver.null).with_group(fit.model.group)
    start = solver.assumptions.screened(replace(model, noise=fit.model.noise))
    trial = by_newton(start, solver.rows, TRIAL_PASSES, solver.settings.seed, silent)
    gain = solver.log_likelihood(trial) - solver.log_likelihood(fit)
    return _for_one_more(gain, class_price(fit), trial.estimate)


def _by_moments(solver: Solver, fit: Fit, count: int) -> Hint:
    """For faint rows, of which the invariants know nearly as much as the likelihood."""
    plain = relaxed(fit.model) <= IN_THE_MOMENT_FIT
    if not plain or (own := solver.starts.loosest(fit.model.num_classes)) is None:
        return Hint()
    price = class_price(fit)
    if count > fit.model.num_classes:
        hint = _for_one_more(own.misfit, price)
        unsure = hint.worse_by is not None and fit.model.mean_snr > HIDING_SNR
        return _by_trial(solver, fit, count) if unsure else hint
    # A poor minimum would pass for a loss, but no spare class stands so far apart.
    if separations(fit).min() < 2 * math.log(fit.count):
        return Hint()
    excess = cast(Solution, solver.starts.loosest(count)).misfit - own.misfit - price
    return Hint(excess) if excess > 3 * math.sqrt(2 * price) else Hint()  # by three deviations


def quick_test(solver: Solver, fit: Fit, count: int) -> Hint:
    """Of a ``count`` that is one more or one less than that of ``fit``."""
    if solver.method != "likelihood":
        return Hint()
    aligned = float(fit.model.row_snr.min()) > ALIGNABLE_SNR
    return (_by_pilot if aligned else _by_moments)(solver, fit, count)
