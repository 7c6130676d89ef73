"""How many classes the data support."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from mra_torch.assumptions.base import TEST_ROWS
from mra_torch.assumptions.together import relaxed
from mra_torch.core.shifts import real_irfft
from mra_torch.likelihood.fit import Fit
from mra_torch.likelihood.information import ALIGNABLE_SNR
from mra_torch.likelihood.patterns import explains
from mra_torch.metrics.signals import rho
from mra_torch.model import Model
from mra_torch.selection.solver import Solver
from mra_torch.starts.pilots import pilot_size
from mra_torch.uncertainty.outcome import WANTED_ERROR, Outcome, relative_error

T = TypeVar("T")

# The count goes on until this many in a row have failed to lower the criterion: one may be luck.
PATIENCE = 2
# Two classes may be one if their squared distance is under this multiple of their variance.
# Tuned: the first only prompts a refit without one of them, and the second ends a count.
SUSPECT, SAME_SHAPE = 30.0, 10.0
THOROUGH = 3  # Tuned: the factor on the rows and the patience of a search for a rare class.


def bic(log_likelihood: float, parameters: float, count: float) -> float:
    return parameters * math.log(count) - 2 * log_likelihood


def count_classes(
    fit: Callable[[int, T | None], tuple[T, float] | None], counts: range
) -> tuple[T, dict[int, float]]:
    """The best of ``fit(K, the fit before)`` for K in ``counts``, and each K's criterion above the best.

    ``fit`` returns a fit and its criterion, or ``None`` to end the count.
    """
    fits: dict[int, T] = {}
    criteria: dict[int, float] = {}
    for count in counts:
        if (found := fit(count, fits.get(count - counts.step))) is None:
            break
        fits[count], criteria[count] = found
        best = min(criteria, key=criteria.__getitem__)
        if abs(count - best) >= PATIENCE:
            break
    return fits[best], {count: criteria[count] - criteria[best] for count in sorted(criteria)}


def _separations(fit: Fit, any_gain: bool = False) -> Tensor:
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


def _suspect(fit: Fit) -> tuple[int, int] | None:
    """The class that is least surely distinct from another, and that other."""
    model, count, ratios = fit.model, fit.model.num_classes, _separations(fit)
    first, second = divmod(int(ratios.argmin()), len(model))
    # Halving a class along its rows' loudest noise parts long rows by much less.
    rows = fit.count * float(model.weights[first] + model.weights[second])
    if not float(ratios.min()) < min(SUSPECT, 4 * (1 + (rows / model.dimension) ** 0.5) ** 2):
        return None
    lighter = second < count and bool(model.weights[second] < model.weights[first])
    return (second, first) if lighter else (first, second)


def with_rare_classes(solver: Solver, fit: Fit) -> Fit:
    """Search again if a class seems idle, since it may be so only because a rare one was missed."""
    if _suspect(fit) is None or float(fit.model.row_snr.median()) < ALIGNABLE_SNR:
        return fit
    if fit.count <= pilot_size(fit.model, len(fit.model)):  # The search has seen every row.
        return fit
    start = solver.starts.searches.grown(fit.model.num_classes, [fit.estimate], THOROUGH)[0]
    start = solver.starts.searches.challenged(start)
    return max(fit, solver.refine(solver.assumptions.screened(start)), key=solver.log_likelihood)


def without_spares(solver: Solver, fit: Fit) -> Fit:
    """Drop classes that only fit the noise, provided that the rest are then well determined."""
    if _suspect(fit) is None or not explains(fit.model, solver.rows.sample[:TEST_ROWS]):
        return fit  # Where classes leave a pattern, more of them would do better, not fewer.
    best = fit
    while fit.model.num_classes > 1 and (pair := _suspect(fit)) is not None:
        model, (spare, heir) = fit.estimate, pair
        weights = model.weights.clone()
        weights[heir] += weights[spare]
        kept = [k for k in range(len(model)) if k != spare]
        smaller = solver.refine(replace(model, weights=weights).select(kept))
        loss = solver.log_likelihood(fit) - solver.log_likelihood(smaller)
        # A spare class gains about a nat for each of its parameters, and hides no other flaw.
        chance = 1.3 * fit.effective_parameters / fit.model.num_classes + 7
        if loss > chance or not relaxed(smaller.model) <= relaxed(model):
            break
        fit = smaller
        if relative_error(fit.model, fit.variance) < WANTED_ERROR:
            best = fit
    return best


def _with_unseen_split(outcome: Outcome, fit: Fit) -> Outcome:
    """A class that was called spare may yet be real, and too close to another to be seen.

    Two classes whose distance from their mean is s deviations gain ``n s⁴ / 4`` nats. A third of the
    largest s that stays unseen counts as error, which keeps the verdict's promise.
    """
    assert outcome.errors is not None
    model = outcome.model
    squares = (4 * fit.effective_parameters / len(model) / (fit.count * model.weights)).sqrt()
    variance = (
        (squares / 9 / model.dimension)[:, None, None]
        * model.noise.variance
        * model.noise.dof.sign()
    )
    return replace(outcome, errors=outcome.errors.widened(variance))


def _hurdle(solver: Solver, fit: Fit) -> float:
    """Halfway to the log likelihood at which the BIC prefers one more class, if rows align."""
    price = fit.effective_parameters / fit.model.num_classes * math.log(fit.count) / 2
    price *= solver.rows.copies
    aligned = fit.model.mean_snr > ALIGNABLE_SNR
    return solver.log_likelihood(fit) + price / 2 if aligned else -math.inf


def by_likelihood(solver: Solver, num_classes: int | None, rough: Model | None = None) -> Outcome:
    """Fit ``num_classes``, or with ``None`` the number that the BIC prefers.

    The search for a start begins at ``rough``.
    """
    options = solver.settings.options
    if num_classes is not None:
        fit = solver.fit(num_classes, rough)
        if solver.method == "likelihood":
            fit = with_rare_classes(solver, fit)
            fit = without_spares(solver, fit) if options.spare_classes == "auto" else fit
        outcome = solver.conclude(fit)
        return _with_unseen_split(outcome, fit) if fit.model.num_classes < num_classes else outcome

    copies = solver.rows.copies  # of each row, which are no further evidence

    def scored(count: int, previous: Fit | None) -> tuple[Fit, float] | None:
        if previous is None:
            fit = solver.fit(count)
        else:
            fit = solver.fit(count, previous.estimate, _hurdle(solver, previous))
        # Where noise levels vary so do gains, and a louder copy is not another signal.
        varying = previous is not None and previous.model.scales_rows and fit.model.scales_rows
        if varying and _separations(fit, any_gain=True).min() < SAME_SHAPE:
            return None
        return fit, bic(
            solver.log_likelihood(fit) / copies, fit.effective_parameters, fit.count / copies
        )

    most = max(1, min(options.max_classes, solver.rows.count // 4))
    fit, criteria = count_classes(scored, range(1, most + 1))
    return replace(solver.conclude(fit), criteria=criteria)
