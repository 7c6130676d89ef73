"""The number of classes that the BIC prefers."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS
from mra_torch.core.shifts import real_irfft
from mra_torch.data.rows import Rows
from mra_torch.likelihood.em import reachable
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains
from mra_torch.metrics.signals import rho
from mra_torch.selection.solver import Solver

T = TypeVar("T")

# The count goes on until this many in a row have failed to lower the criterion: one may be luck.
PATIENCE = 2
SAME_SHAPE = 10.0  # Tuned: `separations` under this end a count.
# A class that holds two signals shows a pattern in this share of the rows that the BIC would need.
PATTERN_SHARE = 1 / 5


def bic(log_likelihood: float, parameters: float, count: float) -> float:
    return parameters * math.log(count) - 2 * log_likelihood


def count_classes(
    fit: Callable[[int, T | None], tuple[T | None, float] | None], *walks: range
) -> tuple[T, dict[int, float]]:
    """The best of ``fit(K, the fit before)`` along ``walks``, and each K's criterion above the best.

    ``fit`` returns a fit and its criterion. It ends a walk with ``None``, or with a criterion alone
    that rules its K out. A further walk is made only if the very first K is still the best.
    """
    fits: dict[int, T] = {}
    criteria: dict[int, float] = {}
    best = first = walks[0].start
    for counts in walks:
        for count in counts if best == first else ():
            if (found := fit(count, fits.get(count - counts.step))) is None:
                break
            fitted, criteria[count] = found
            if fitted is None:
                break
            fits[count] = fitted
            best = min(fits, key=criteria.__getitem__)
            if abs(count - best) >= PATIENCE:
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


def _is_settled(solver: Solver, fit: Fit) -> bool:
    """Whether rows align and leave no pattern, so that only a rare class can be missing."""
    model, count = fit.estimate, int(max(TEST_ROWS, PATTERN_SHARE * fit.count))
    aligned = solver.method == "likelihood" and float(model.row_snr.min()) > ALIGNABLE_SNR
    return aligned and explains(model, solver.rows.sample[:count])


def _ruled_out(solver: Solver, fit: Fit, count: int) -> float | None:
    """The criterion of ``count`` above a settled fit's, if some rows show that it is far above."""
    some = Rows(solver.rows.sample[: int(max(4 * TEST_ROWS, PATTERN_SHARE * fit.count))])
    other = solver.starts.searches.beside(fit.estimate, count)
    gain = reachable(other, some) - reachable(fit.estimate, some)
    if count > fit.model.num_classes:
        return 2 * (_price(fit) - gain) if gain < min(chance(fit), _price(fit) / 2) else None
    loss = -gain * fit.count / some.count
    return 2 * (loss - _price(fit)) if -gain > 2 * _price(fit) else None


def _has_louder_copy(fit: Fit) -> bool:
    """Where noise levels vary so do gains, and a louder copy is not another signal."""
    return fit.model.scales_rows and bool(separations(fit, any_gain=True).min() < SAME_SHAPE)


def _first_fit(solver: Solver, most: int) -> Fit:
    """With the classes that a pilot shows plainly, or else with one."""
    rough = solver.method == "likelihood" and solver.settings.start is None
    start = solver.starts.searches.counted(most) if rough else None
    fit = solver.fit(1 if start is None else start.num_classes, start)
    while fit.model.num_classes > 1 and _has_louder_copy(fit):
        fit = solver.fit(fit.model.num_classes - 1, fit.estimate)
    return fit


def best_count(solver: Solver) -> tuple[Fit, dict[int, float]]:
    """The fit that the BIC prefers, and the criterion above it of each count that was tried."""
    most = max(1, min(solver.settings.options.max_classes, solver.rows.count // 4))
    first = _first_fit(solver, most)
    settled: dict[int, bool] = {}

    def criterion(fit: Fit) -> float:
        return bic(solver.log_likelihood(fit), fit.effective_parameters, fit.count)

    def scored(count: int, previous: Fit | None) -> tuple[Fit | None, float] | None:
        if previous is None:
            return first, criterion(first)
        if (before := previous.model.num_classes) not in settled:
            settled[before] = _is_settled(solver, previous)
        if settled[before] and (excess := _ruled_out(solver, previous, count)) is not None:
            return None, criterion(previous) + excess
        # Halfway to the log likelihood at which the BIC would prefer it, if rows align.
        hurdle = solver.log_likelihood(previous) + _price(previous) * (count - before - 0.5)
        aligned = previous.model.mean_snr > ALIGNABLE_SNR
        fit = solver.fit(count, previous.estimate, hurdle if aligned else -math.inf)
        if count > before and previous.model.scales_rows and _has_louder_copy(fit):
            return None
        return fit, criterion(fit)

    count = first.model.num_classes
    return count_classes(scored, range(count, most + 1), range(count - 1, 0, -1))
