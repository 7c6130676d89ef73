"""The number of classes that the BIC prefers."""

import math
from collections.abc import Callable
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
from mra_torch.model import Batch, Model, silent
from mra_torch.moments.fit import Solution
from mra_torch.selection.solver import Solver
from mra_torch.starts.band import resized

# The count goes on until this many in a row have failed to lower the criterion: one may be luck.
PATIENCE = 2
SAME_SHAPE = 10.0  # Tuned: `separations` under this end a count.
# A class that holds two signals shows a pattern in this share of the rows that the BIC would need.
PATTERN_SHARE = 1 / 5
# Each quick test shows more than this of a class's evidence. Above that SNR the invariants do not, if
# the class is rare, and a trial of so many passes is made. All tuned.
SEEN_SHARE, TRIAL_PASSES, HIDING_SNR = 1 / 3, 10, ALIGNABLE_SNR / 2
IN_THE_MOMENT_FIT = {"shifts", "noise", "baseline", "prior"}


def bic(log_likelihood: float, parameters: float, count: float) -> float:
    return parameters * math.log(count) - 2 * log_likelihood


class Trial[T](NamedTuple):
    fit: T | None  # None if a quick test has ruled this count out
    criterion: float


def count_classes[T](
    trial: Callable[[int, T | None], Trial[T] | None], *walks: range
) -> tuple[T, dict[int, float]]:
    """The best of ``trial(K, the fit before)`` along ``walks``, and each K's criterion above the best.

    A walk ends at a count that has no fit. A further one is made only if the very first K is best.
    """
    fits: dict[int, T] = {}
    criteria: dict[int, float] = {}
    best = first = walks[0].start
    for counts in walks:
        for count in counts:
            if (found := trial(count, fits.get(count - counts.step))) is not None:
                criteria[count] = found.criterion
            if found is None or found.fit is None:
                break
            fits[count] = found.fit
            best = min(fits, key=criteria.__getitem__)
            if abs(count - best) >= PATIENCE:
                break
        if best != first:
            break
    return fits[best], {count: criteria[count] - criteria[best] for count in sorted(criteria)}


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


def chance(fit: Fit) -> float:
    """The most that a spare class gains: about a nat for each of its parameters."""
    return 1.3 * fit.effective_parameters / fit.model.num_classes + 7


def _price(fit: Fit) -> float:
    """The nats that the BIC asks for a class."""
    return fit.effective_parameters / fit.model.num_classes * math.log(fit.count) / 2


def _by_pilot(solver: Solver, fit: Fit, count: int) -> float | None:
    """For rows that align. A missing class shows as a pattern, or if it is rare as stray rows."""
    model, rows, price = fit.estimate, int(PATTERN_SHARE * fit.count), _price(fit)
    sample, searches = solver.rows.sample, solver.starts.searches
    if not explains(model, sample[: max(TEST_ROWS, rows)]):
        return None
    if count < model.num_classes:
        some = Rows(sample[: 4 * TEST_ROWS])
        loss = reachable(model, some) - reachable(searches.with_one_fewer(model), some)
        return loss * fit.count / some.count - price if loss > 2 * price else None
    gain = max(_gain_from_strays(searches.with_strays(model), model, sample), 0)
    return price - gain if gain < SEEN_SHARE * price else None


def _gain_from_strays(grown: Model, model: Model, sample: Batch) -> float:
    """Beyond the half nat or so that each new parameter gains by chance."""
    ours, theirs = (statistics([sample], x).log_likelihood for x in (grown, model))
    return float(ours - theirs) - 0.6 * model.dimension * (len(grown) - len(model))


def _gain_in_a_trial(solver: Solver, fit: Fit, count: int) -> float:
    """The nats by which ``count`` classes beat ``fit``, a few Newton steps from their moment fit."""
    if (found := solver.starts.loosest(count)) is None:
        return math.inf
    model = resized(found.model, solver.null).with_group(fit.model.group)
    start = solver.assumptions.screened(replace(model, noise=fit.model.noise))
    trial = by_newton(start, solver.rows, TRIAL_PASSES, solver.settings.seed, silent)
    return solver.log_likelihood(trial) - solver.log_likelihood(fit)


def _by_moments(solver: Solver, fit: Fit, count: int) -> float | None:
    """For faint rows, of which the invariants know nearly as much as the likelihood."""
    plain = relaxed(fit.model) <= IN_THE_MOMENT_FIT
    if not plain or (own := solver.starts.loosest(fit.model.num_classes)) is None:
        return None
    price = _price(fit)
    if count > fit.model.num_classes:
        gain = max(own.misfit, 0)
        if gain < SEEN_SHARE * price and fit.model.mean_snr > HIDING_SNR:
            gain = max(_gain_in_a_trial(solver, fit, count), 0)
        return price - gain if gain < SEEN_SHARE * price else None
    # A poor minimum would pass for a loss, but no spare class stands so far apart.
    if separations(fit).min() < 2 * math.log(fit.count):
        return None
    loss = cast(Solution, solver.starts.loosest(count)).misfit - own.misfit
    return loss - price if loss > price + 3 * math.sqrt(2 * price) else None  # by three deviations


def _ruled_out(solver: Solver, fit: Fit, count: int) -> float | None:
    """About the nats by which the BIC prefers ``fit`` to ``count`` classes, if a quick test is sure."""
    if solver.method != "likelihood":
        return None
    aligned = float(fit.model.row_snr.min()) > ALIGNABLE_SNR
    return (_by_pilot if aligned else _by_moments)(solver, fit, count)


def _count_by_moments(solver: Solver, most: int) -> int:
    """The fewest classes that explain the invariants; one, if none do."""
    price, last = solver.starts.band.dimension * math.log(solver.rows.count) / 2, math.inf
    for count in range(1, most + 1):
        if (found := solver.starts.loosest(count)) is None or found.misfit > last - price:
            break
        if (last := found.misfit) < price:
            return count
    return 1


def _has_louder_copy(fit: Fit) -> bool:
    """Where noise levels vary so do gains, and a louder copy is not another signal."""
    return fit.model.scales_rows and bool(separations(fit, any_gain=True).min() < SAME_SHAPE)


def _first_fit(solver: Solver, most: int) -> Fit:
    """With the classes that a pilot or the invariants show plainly."""
    if solver.method != "likelihood" or solver.settings.start is not None or most == 1:
        return solver.fit(1)
    start = solver.starts.searches.counted(most)
    return solver.fit(
        _count_by_moments(solver, most) if start is None else start.num_classes, start
    )


def best_count(solver: Solver) -> tuple[Fit, dict[int, float]]:
    """The fit that the BIC prefers, and the criterion above it of each count that was tried."""
    most = max(1, min(solver.settings.options.max_classes, solver.rows.count // 4))
    first = _first_fit(solver, most)
    while first.model.num_classes > 1 and _has_louder_copy(first):
        most = first.model.num_classes - 1
        first = solver.fit(most, first.estimate)

    def criterion(fit: Fit) -> float:
        return bic(solver.log_likelihood(fit), fit.effective_parameters, fit.count)

    def scored(count: int, previous: Fit | None) -> Trial[Fit] | None:
        if previous is None:
            return Trial(first, criterion(first))
        if (nats := _ruled_out(solver, previous, count)) is not None:
            return Trial(None, criterion(previous) + 2 * nats)
        before = previous.model.num_classes
        # Halfway to the log likelihood at which the BIC would prefer it, if rows align.
        hurdle = solver.log_likelihood(previous) + _price(previous) * (count - before - 0.5)
        aligned = previous.model.mean_snr > ALIGNABLE_SNR
        fit = solver.fit(count, previous.estimate, hurdle if aligned else -math.inf)
        if count > before and previous.model.scales_rows and _has_louder_copy(fit):
            return None
        return Trial(fit, criterion(fit))

    count = first.model.num_classes
    return count_classes(scored, range(count, most + 1), range(count - 1, 0, -1))
