"""The number of classes that the BIC prefers."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.selection.neighbours import class_price, quick_test, separations
from mra_torch.selection.solver import Solver

# The count goes on until this many in a row have failed to lower the criterion: one may be luck.
PATIENCE = 2
SAME_SHAPE = 10.0  # Tuned: `separations` under this end a count.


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
        hint = quick_test(solver, previous, count)
        if hint.worse_by is not None:
            return Trial(None, criterion(previous) + 2 * hint.worse_by)
        before = previous.model.num_classes
        # Halfway to the log likelihood at which the BIC would prefer it, if rows align.
        hurdle = solver.log_likelihood(previous) + class_price(previous) * (count - before - 0.5)
        brief = previous.model.mean_snr > ALIGNABLE_SNR and hint.start is None
        start = previous.estimate if hint.start is None else hint.start
        fit = solver.fit(count, start, hurdle if brief else -math.inf)
        if count > before and previous.model.scales_rows and _has_louder_copy(fit):
            return None
        return Trial(fit, criterion(fit))

    count = first.model.num_classes
    return count_classes(scored, range(count, most + 1), range(count - 1, 0, -1))
