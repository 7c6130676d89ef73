"""The methods that need only the invariants: ``jennrich``, ``cp`` and ``moments``."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch.fft import irfft, rfft

from mra_torch.estimation.job import Job
from mra_torch.estimation.mean_invariants import MeanInvariants
from mra_torch.estimation.model import Model, power
from mra_torch.estimation.moment_errors import conclude_moments
from mra_torch.estimation.moment_fit import MomentFit, Solution
from mra_torch.estimation.moment_search import (
    ROUGH_STEPS,
    fit_moments,
    identifiable_classes,
)
from mra_torch.estimation.outcome import Errors, Outcome
from mra_torch.invariants.tables import count_invariants
from mra_torch.metrics import match
from mra_torch.shifts import phases

# Jennrich's answer is one of the moment fit's starts up to this size, where it costs a blink.
CHEAP_SAMPLES, CHEAP_PRODUCTS = 20, 1e8


def decomposition_order(num_classes: int) -> int:
    return 3 if num_classes == 1 else 5


def decomposable_classes(d: int) -> int:
    return (d + 1) // 2


def order_for_starts(null: Model, num_classes: int, count: int, order: int) -> int:
    """``order``, raised to what Jennrich's algorithm needs if that is cheap."""
    higher = max(order, decomposition_order(num_classes))
    products = count * count_invariants(null.d, len(null.noise), higher)
    return higher if _is_small(null, num_classes) and products <= CHEAP_PRODUCTS else order


def _is_small(null: Model, num_classes: int) -> bool:
    return null.d * len(null.noise) <= CHEAP_SAMPLES and num_classes <= decomposable_classes(null.d)


def _with_weights(fit: MomentFit, model: Model) -> Solution:
    """``model`` with the weights and the means that fit the lower moments best."""
    free = torch.zeros_like(fit.ridge, dtype=torch.bool)
    signals, logits, _ = free.split(fit.problem.sizes)
    signals.view(fit.num_classes, -1)[:, : fit.data.table.channels] = True
    logits.fill_(True)
    return fit.polish(fit.start_at(model), 1e-9, free)


def decompositions(
    data: MeanInvariants, fit: MomentFit, like: Model, job: Job
) -> Iterator[Solution]:
    """Jennrich's answer and then CP's, for data with the noise of ``like``."""
    from mra_torch.decomposition.orbits import Decomposer  # tensorly is slow to import

    classes, noise = fit.num_classes, data.full(like.noise)
    decomposer = Decomposer(data.table, data.centred, noise, data.count, classes, job.seed)
    for name, decompose in (("jennrich", decomposer.by_jennrich), ("cp", decomposer.by_cp)):
        report = job.listener.stage(name)
        signals = rfft(decompose().nan_to_num(0, 0, 0), norm="ortho")
        signals[:, :, 0] = data.means
        weights = data.means.new_full((classes,), 1 / classes)
        solution = _with_weights(fit, like.but(signals=signals, weights=weights))
        report(solution.model, -solution.cost / 2 / data.count)
        job.listener.finish(solution.model)
        yield solution


def by_moment_fit(
    data: MeanInvariants,
    num_classes: int,
    job: Job,
    will_do: Callable[[Model], bool] = lambda model: False,
) -> Solution:
    """The moment fit, with the decompositions among its starts if ``data`` allows and they are cheap."""
    lower, options = data.up_to(job.options.order), job.options
    starts = [] if job.start is None or len(job.start) != num_classes else [job.start]
    if _is_small(data.null, num_classes) and data.table.order >= decomposition_order(num_classes):
        rough = MomentFit(lower, num_classes, job.noise).solve(
            job.seed, range(1), steps=ROUGH_STEPS
        )
        starts += [
            solution.model for solution in decompositions(data, rough.fit, rough.model, job)
        ][-1:]
    report = job.listener.stage("moments")
    solution = fit_moments(
        lower, num_classes, job.noise, options, job.seed, starts, report, will_do
    )
    job.listener.finish(solution.model)
    return solution


def conclude_fit(solution: Solution, job: Job) -> Outcome:
    return conclude_moments(solution.fit.polish(solution.unknowns[None], 1e-9), job.seed)


def by_decomposition(data: MeanInvariants, num_classes: int, job: Job, refined: bool) -> Outcome:
    """Jennrich's answer, or with ``refined`` CP's. The moment fit supplies σ and the error bars."""
    lower = data.up_to(3)
    lower = lower if 1.5 * num_classes <= identifiable_classes(lower.table) + 0.5 else data
    options = replace(job.options, shifts="whole", noise=job.options.noise.replace("auto", "white"))
    fit, like, reference = MomentFit(lower, num_classes, job.noise), data.null, None
    if job.noise is None or options.noise == "coloured":
        reference = fit_moments(lower, num_classes, None, options, job.seed)
        fit, like = reference.fit, reference.model
    else:
        like = like.but(noise=job.noise[:, None].expand_as(like.noise))
    found = decompositions(data, fit, like, job)
    solution = list(found)[-1] if refined else next(found)
    polished = fit.polish(solution.unknowns[None])
    reference = polished if reference is None or polished.cost < reference.cost else reference
    outcome = conclude_moments(reference, job.seed)
    assert outcome.errors is not None
    # The moment fit is the more accurate, so the distance to it is nearly all extra error.
    ours, theirs = (
        irfft(x.model.signals, n=data.table.d, norm="ortho") for x in (solution, reference)
    )
    paired = match(theirs, ours)
    distance = power(rfft(paired.aligned - ours, norm="ortho"))
    modes = outcome.errors.modes[paired.order] * phases(paired.shifts, data.table.d)[:, None, None]
    errors = Errors(modes, distance.mean(2, True).expand_as(distance))
    return replace(outcome, model=solution.model, errors=errors, converged=True)
