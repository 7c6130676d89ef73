"""Models from the invariants alone: by Jennrich's algorithm, by CP and by the moment fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch.fft import rfft

from mra_torch.assumptions.options import Settings
from mra_torch.invariants.tables import count_invariants
from mra_torch.model import Model
from mra_torch.moments.fit import MomentFit, Solution
from mra_torch.moments.mean_invariants import MeanInvariants
from mra_torch.moments.search import ROUGH_STEPS, fit_moments

# Jennrich's answer is one of the moment fit's starts up to this size, where it costs a blink.
CHEAP_SAMPLES, CHEAP_PRODUCTS = 20, 1e8


def decomposition_order(num_classes: int) -> int:
    return 3 if num_classes == 1 else 5


def decomposable_classes(d: int) -> int:
    return (d + 1) // 2


def order_for_starts(null: Model, num_classes: int, count: int, order: int) -> int:
    """``order``, raised to what Jennrich's algorithm needs if that is cheap."""
    higher = max(order, decomposition_order(num_classes))
    products = count * count_invariants(null.d, null.channels, higher)
    return higher if _is_small(null, num_classes) and products <= CHEAP_PRODUCTS else order


def _is_small(null: Model, num_classes: int) -> bool:
    return null.d * null.channels <= CHEAP_SAMPLES and num_classes <= decomposable_classes(null.d)


def _with_weights(fit: MomentFit, model: Model) -> Solution:
    """``model`` with the weights and the means that fit the lower moments best."""
    free = torch.zeros_like(fit.ridge, dtype=torch.bool)
    signals, logits, _ = free.split(fit.problem.sizes)
    signals.view(fit.num_classes, -1)[:, : fit.data.table.channels] = True
    logits.fill_(True)
    return fit.polish(fit.start_at(model), 1e-9, free)


def decompositions(
    fit: MomentFit, data: MeanInvariants, like: Model, settings: Settings
) -> Iterator[Solution]:
    """Jennrich's answer and then CP's, for data with the noise of ``like``."""
    from mra_torch.decomposition.orbits import Decomposer  # tensorly is slow to import

    classes, variance = fit.num_classes, data.full(like.noise.variance)
    decomposer = Decomposer(data.table, data.centred, variance, data.count, classes, settings.seed)
    for name, decompose in (("jennrich", decomposer.by_jennrich), ("cp", decomposer.by_cp)):
        report = settings.stage(name)
        signals = rfft(decompose().nan_to_num(0, 0, 0), norm="ortho")
        signals[:, :, 0] = data.means
        weights = data.means.new_full((classes,), 1 / classes)
        solution = _with_weights(fit, replace(like, signals=signals, weights=weights))
        report(solution.model, -solution.cost / 2 / data.count)
        report(solution.model, None)
        yield solution


def by_moment_fit(
    data: MeanInvariants,
    num_classes: int,
    settings: Settings,
    will_do: Callable[[Model], bool] = lambda model: False,
) -> Solution:
    """The moment fit, with CP's answer among its starts if ``data`` allows and that is cheap."""
    lower, start = data.up_to(settings.options.order), settings.start
    starts = [] if start is None or len(start) != num_classes else [start]
    if _is_small(data.null, num_classes) and data.table.order >= decomposition_order(num_classes):
        fit = MomentFit(lower, num_classes, settings.variance)
        rough = fit.solve(settings.seed, range(1), steps=ROUGH_STEPS).model
        starts.append(list(decompositions(fit, data, rough, settings))[-1].model)
    report = settings.stage("moments")
    solution = fit_moments(lower, num_classes, settings, starts, report, will_do)
    report(solution.model, None)
    return solution
